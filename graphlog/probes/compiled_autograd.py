"""Compiled autograd pastes an AOT backward graph into its own, and renames each node as it does."""

from __future__ import annotations

from typing import Any

from graphlog import hub
from graphlog.probes import graphs
from graphlog.probes.patching import Patch
from graphlog.probes.places import about

Before = tuple[Any, dict[int, int], set[str]]


def _before(compiler: Any, *args: object, **kwargs: object) -> Before:
    return compiler, dict(compiler.aot_id_counter), {node.name for node in compiler.fx_tracer.graph.nodes}


def _after(before: Before, result: object) -> None:
    compiler, uses, old_names = before
    graph = graphs.of_graph(compiler.fx_tracer.graph)
    for aot_id, count in compiler.aot_id_counter.items():
        if count == (reuse := uses.get(aot_id, 0)):
            continue
        prefix = f"aot{aot_id}_{reuse}_" if reuse else f"aot{aot_id}_"
        events = []
        for node in compiler.fx_tracer.graph.nodes:
            if node.name.startswith(prefix) and node.name not in old_names:
                event = about(node, "node.renamed", graph.fields)
                event["inputs"] = [each.name for each in node.all_input_nodes]
                events.append(event | {"old_name": node.name.removeprefix(prefix), "aot_id": aot_id, "reuse": reuse})
        hub.emit(events, graph.span)


PATCHES = (
    Patch("torch._dynamo.compiled_autograd", "AutogradCompilerInstance.proxy_call_aot_backward", _before, _after),
)
