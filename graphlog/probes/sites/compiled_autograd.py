"""Compiled autograd pastes an AOT backward graph into its own graph, and renames each node as it
does so.
"""

from __future__ import annotations

from typing import Any

from graphlog.probes import torch_api
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import input_names, node_fields
from graphlog.recording import dispatcher

# The compiler, its uses of each AOT graph, and its nodes' names.
_Before = tuple[Any, dict[int, int], set[str]]


def _before(compiler: Any, *args: object, **kwargs: object) -> _Before:
    return (
        compiler,
        dict(compiler.aot_id_counter),
        {node.name for node in compiler.fx_tracer.graph.nodes},
    )


def _after(before: _Before, result: object) -> None:
    compiler, uses, old_names = before
    graph = graphs.of_graph(compiler.fx_tracer.graph)
    for aot_id, count in compiler.aot_id_counter.items():
        if count == (reuse := uses.get(aot_id, 0)):
            continue
        prefix = torch_api.aot_node_prefix(aot_id, reuse)
        events = [
            node_fields(node, graph.fields)
            | {
                "event": "node.renamed",
                "inputs": input_names(node),
                "old_name": node.name.removeprefix(prefix),
            }
            | {"aot_id": aot_id, "reuse": reuse}
            for node in compiler.fx_tracer.graph.nodes
            if node.name.startswith(prefix) and node.name not in old_names
        ]
        dispatcher.emit(events, graph.span)


PATCHES = (
    Patch(
        "torch._dynamo.compiled_autograd",
        "AutogradCompilerInstance.proxy_call_aot_backward",
        _before,
        _after,
    ),
)
