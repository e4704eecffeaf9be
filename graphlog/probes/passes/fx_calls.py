"""The calls in the Python code that FX generates, which is what runs under `aot_eager` and after
`make_fx`.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from graphlog.format.attributions import COMPUTING
from graphlog.format.events import Call, Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.passes import runs, snapshots
from graphlog.probes.passes.flops import flops_of
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.state import state
from graphlog.recording import dispatcher, spans

_PURPOSES_THAT_RUN = ("forward", "backward", "inference", "make_fx", "rebuilt")
# The modules of getitem, and of arithmetic on sizes.
_NO_OPERATORS = ("_operator", "math", "builtins", "torch")
_last_logged: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()


def _recompiled(call: tuple[Any, ...], code: object) -> None:
    module = call[0]
    if any(timer == "inductor_compile" for timer, _ in state.thread.phases):
        return  # Inductor writes the code that runs
    fields = _fields_of(module.graph) or _fields_of_original(module.graph)
    if fields and fields["purpose"] in _PURPOSES_THAT_RUN:
        _log(module, fields)


def _log(module: Any, fields: Event) -> None:
    calls = list(_calls(module, fields))
    if _last_logged.get(module.graph) != calls:
        _last_logged[module.graph] = calls
        event = fields | {"event": "code.generated", "generated_by": "fx", "graph_calls": calls}
        dispatcher.emit([event], spans.current.span, "passes")


def _fields_of(graph: Any) -> Event | None:
    """The fields that name the graph.

    The backward that runs is a deep copy, which keeps the names of the nodes.
    """
    snapshot = snapshots.known.get(graph)
    known = (snapshot and snapshot.state) or graphs.known(graph)
    while not known and snapshot and (snapshot := snapshot.deep_copy_of):
        known = snapshot.state
    return known.fields if known else None


def _fields_of_original(graph: Any) -> Event | None:
    """A copy of a `make_fx` graph has no id until a pass returns it, so its calls name the nodes of
    the original.
    """
    if runs.under_way.stack and runs.under_way.stack[-1].stage != "user":
        return None
    first = next((node for node in graph.nodes if node.op in COMPUTING), None)
    original = snapshots.as_logged(first) if first is not None else None
    return (
        {"graph": original.graph, "purpose": "make_fx"}
        if original and "make_fx" in original.graph
        else None
    )


def _calls(module: Any, fields: Event) -> Iterator[Call]:
    is_copy = _fields_of(module.graph) is None
    for node in module.graph.nodes:
        if node.op not in COMPUTING or (call := _call(node, module, fields)) is None:
            continue
        original = snapshots.as_logged(node) if is_copy else node
        is_known = original is not None and (not is_copy or original.graph == fields["graph"])
        call["nodes"] = [original.name] if original is not None and is_known else []
        yield call | flops_of([node])


def _call(node: Any, module: Any, fields: Event) -> Call | None:
    """None for a node that calls no operator."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload):
        # aten::sym_size, for one, may bypass the profiler.
        is_dispatched = torch._C._dispatch_has_kernel(target.name())
        is_size = target.namespace == "aten" and target._opname.startswith("sym_")
        return (
            {"operator": sanitize_text(target._schema.name)}
            if is_dispatched and not is_size
            else None
        )
    if getattr(target, "__module__", None) in _NO_OPERATORS and not isinstance(
        node.meta.get("val"), torch.Tensor
    ):
        return None
    if getattr(target, "__name__", None) == "getitem":
        return None
    if (
        target is getattr(torch.ops.higher_order, "invoke_subgraph", None)
        and node.args[0].op == "get_attr"
    ):
        inner = getattr(module, node.args[0].target)
        if inner_fields := _fields_of(inner.graph):
            _log(inner, inner_fields | {"subgraph": sanitize_text(node.args[0].target)})
            return {"subgraph": inner_fields["graph"]}
    return {}


PATCHES = (Patch("torch.fx.graph_module", "GraphModule.recompile", after=_recompiled),)
