"""Follows the context of a trace for `owners`: the interpreted node, labels, modules, checkpoints and backwards."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType
from typing import Any

import torch

from graphlog.encoding import quoted
from graphlog.probes import graphs, state
from graphlog.probes.backward import Backward, Running, roots_of, running
from graphlog.probes.engine import counter
from graphlog.probes.evidence import Owner
from graphlog.probes.graphs import Traced
from graphlog.probes.owners import current_graph, inherited, owner_now, running_in, settle
from graphlog.probes.patching import Patch, hide_from_dynamo, shielded
from graphlog.probes.timeline import Source, Tracing

_thread = graphs.thread
# Targets that run none of the user's code, which a custom op may.
_OP_TYPES = frozenset({str, BuiltinFunctionType})
_OP_MODULES = frozenset({"torch.nn.functional", "torch._ops.aten", "torch._ops.prims"})


def _active() -> tuple[Traced, Tracing] | None:
    graph = current_graph()
    return (graph, graph.tracing) if graph and graph.tracing else None


def _enter_source(node: Any, *args: object, **kwargs: object) -> tuple[Traced, Tracing] | None:
    graph = traces[-1] if (traces := _thread.traces) else current_graph()
    if graph is None or (tracing := graph.tracing) is None:
        return None
    if not traces or counter() != tracing.home.upto:
        settle(graph, tracing)
    origin = graphs.known.get(id(node.graph)) or graphs.of_graph(node.graph)
    evidence = inherited(graph, node) if origin.evidence else None
    under = running_in(graph) if running else None
    if type(target := node.target) in _OP_TYPES:
        is_one_op = node.op != "call_module"
    else:
        is_one_op = getattr(target, "__module__", None) in _OP_MODULES
    is_plain = is_one_op and not (evidence or under or graph.parent or not node.meta.get("nn_module_stack"))
    part = f',"origin_graph":"{origin.id}","origin_node":{quoted(node.name)}'
    tracing.source = Source(node, part, tracing.source, is_plain, is_one_op, evidence, under)
    return graph, tracing


def _leave_source(active: tuple[Traced, Tracing], error: None) -> None:
    graph, tracing = active
    try:
        settle(graph, tracing)
    finally:
        tracing.source = tracing.source and tracing.source.outer


def _labels_change(graph: Traced, tracing: Tracing) -> None:
    settle(graph, tracing)
    if tracing.source:
        tracing.source.owner = None


def _enter_labels(annotation_dict: Any) -> state.Block:
    active = _active()
    if active:
        _labels_change(*active)
    return state.open_block(annotation_dict, active and running_in(active[0]))


def _leave_labels(block: state.Block, error: None) -> None:
    try:
        if active := _active():
            _labels_change(*active)
    finally:
        state.close_block(block)


def _enter_module(tracer: Any, module: Any, *args: object, **kwargs: object) -> tuple[Tracing, str] | None:
    """Plain make_fx keeps no module stack, so we keep one. Paths start at the outermost module called."""
    if isinstance(module, torch.fx.GraphModule) or not (active := _active()):
        return None
    tracing = active[1]
    if id(module) not in tracing.module_names:
        if tracing.modules:
            return None  # not a submodule: its work counts as its caller's
        _name_modules(module, tracing.module_names)
    path = key = tracing.module_names[id(module)]
    while key in tracing.modules:
        key += "@"
    tracing.modules[key] = (path, type(module))
    return tracing, key


def _name_modules(root: Any, names: dict[int, str]) -> None:
    """A second, unrelated outermost module gets a name such as `Linear#2`, so that paths do not collide."""
    paths = {id(child): path for path, child in root.named_modules()}
    if names and paths.keys().isdisjoint(names):
        roots = {name.partition(".")[0] for name in names.values() if "#" in name}
        prefix = f"{type(root).__name__}#{len(roots) + 2}"
        paths = {key: f"{prefix}.{path}".rstrip(".") for key, path in paths.items()}
    names.update(paths)


def _leave_module(token: tuple[Tracing, str], error: BaseException | None) -> None:
    del token[0].modules[token[1]]


def _made_here(made: object, *args: object, **kwargs: object) -> Owner | None:
    if not (active := _active()):
        return None
    settle(*active)
    owners = active[1].timelines.by_object
    owners.pop(id(made), None)
    if owner := owner_now(*active):
        owners[id(made)] = owner
    return owner


def _function_applied(ctx: object) -> None:
    if (owner := _made_here(ctx)) and (active := _active()):
        active[1].applying = (id(sys._getframe(2)), owner)


def _start_recompute(hook: object, frame_ref: Any, *args: object, **kwargs: object) -> None:
    if active := _active():
        active[1].recomputing.append(active[1].timelines.by_object.get(id(frame_ref())))


def _end_recompute(*args: object) -> None:
    if (active := _active()) and active[1].recomputing:
        active[1].recomputing.pop()


def _start_backward(
    outputs: Any, grads: object = None, retain: object = None, create_graph: bool = False, *args: object, **more: object
) -> Backward | None:
    if not (active := _active()):
        return None
    roots = roots_of(outputs)  # may rebuild a stale view's grad_fn, as the engine is about to
    settle(*active)
    return Backward(active[0], roots, _settle_here if create_graph else None)


def _settle_active() -> None:
    if active := _active():
        settle(*active)


def _settle_here(*grads: object) -> None:
    """Around each autograd node of a backward that makes more, since its thread may trace no op between them."""
    shielded("the autograd engine", _settle_active)


def _backward_failed(backward: Backward, error: BaseException) -> None:
    backward.end(None)


def _node_copied(call: tuple[Any, ...], copy: Any) -> None:
    """scan and while_loop partition and copy their backward graphs in the middle of the trace."""
    node = call[1]
    if (origin := graphs.known.get(id(node.graph))) and (evidence := origin.evidence.get(node.name)):
        graphs.of_graph(copy.graph).evidence[copy.name] = evidence


hide_from_dynamo(Running.finish)
hide_from_dynamo(_settle_here)

_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
_CHECKPOINT = "torch.utils.checkpoint"
ANNOTATE = Patch("torch.fx.traceback", "annotate", _enter_labels, finish=_leave_labels, context=True, decorator=True)
# Eager code passes through several of these, so they are in place only while a trace runs.
WHILE_TRACING = (
    Patch("torch.fx.traceback", "set_current_meta", _enter_source, finish=_leave_source, context=True),
    Patch("torch.autograd", "_engine_run_backward", _start_backward, Backward.end, _backward_failed),
    Patch("torch.autograd.function", "BackwardCFunction.__init__", _function_applied),
    Patch(_CHECKPOINT, "_CheckpointFrame.__init__", _made_here),
    Patch(_CHECKPOINT, "_recomputation_hook.__init__", _start_recompute),
    Patch(_CHECKPOINT, "_recomputation_hook.__exit__", _end_recompute),
    Patch(_PROXY_TENSOR, "PythonKeyTracer.call_module", _enter_module, finish=_leave_module),
    Patch("torch.fx.graph", "Graph.node_copy", after=_node_copied),
)
