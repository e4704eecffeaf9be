"""Finds the true owner of each node made during a backward. docs/ownership.md explains the method."""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.labels import is_users, same, users_labels
from graphlog.probes import graphs, state
from graphlog.probes.backward import Backward, Running, current_autograd_node, roots_of, running
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch, hide_from_dynamo
from graphlog.probes.places import caller
from graphlog.probes.timeline import Source, Tracing, counter

_thread = graphs.thread
_NOTHING: dict[Any, Any] = {}


def current_graph() -> Traced | None:
    """The graph being traced. A CUDA backward runs on autograd's own threads, which began no trace."""
    if traces := _thread.traces:
        return traces[-1]
    entry = running.get(current_autograd_node()) if running else None
    return entry.graph if entry else None


def running_in(graph: Traced) -> Running | None:
    """A subgraph traced within a backward does not belong, as a whole, to the autograd node that traces it."""
    entry = running.get(current_autograd_node()) if running else None
    return entry if entry and entry.graph is graph else None


def _inherited(graph: Traced, node: Any) -> Evidence | None:
    """A retrace of a backward is still that backward, unless AOTAutograd takes it for a new forward."""
    origin = graphs.known.get(node.graph) if isinstance(node, torch.fx.Node) else None
    if origin is None or not origin.evidence or graph.purpose in ("joint", "inference"):
        return None
    return origin.evidence.get(node.name)


def _forward_place(tracing: Tracing, runs: Any) -> Owner:
    context = meta = fx_traceback.current_meta
    custom = context.get("custom")
    if isinstance(runs, torch.fx.Node):
        meta = runs.meta
        if not tracing.source and type(meta.get("custom")) is dict:
            custom = (custom or {}) | meta["custom"]  # generated code, which PyTorch runs without its labels
    stack = meta.get("nn_module_stack") or dict(tracing.tracer.module_stack)
    owner = Owner(custom, stack or dict(tracing.modules), meta.get("source_fn_stack"), meta.get("stack_trace"))
    if not meta.get("nn_module_stack"):
        owner.modules_from = "tracer" if stack else "us"
    return owner.at(runs)


def owner_now(graph: Traced, tracing: Tracing) -> Owner | None:
    """The owner of an autograd node made at this moment, which may be in the middle of a backward."""
    entry, source = running_in(graph) if running else None, tracing.source
    if entry and entry.role == "backward" and not (source and source.under is entry):
        written = state.labels_written_under(entry)
        if entry.reruns:
            return _recomputed(tracing, None, entry.owner, written)
        return entry.owner and entry.owner.with_labels(written)
    if source and source.owner:
        return source.owner
    runs = source.node if source else caller("trace")
    if evidence := source.evidence if source else _inherited(graph, runs):
        return evidence.owner and evidence.owner.with_labels(evidence.written)
    owner = _forward_place(tracing, runs)
    if runs is None and not owner.place:
        return None  # AOTAutograd's own work, such as taking aliased inputs out of their common base
    if source and not tracing.tracer.module_stack and not tracing.modules:
        source.owner = owner  # until the labels change
    return owner


def settle(graph: Traced, tracing: Tracing) -> None:
    """Gives the autograd nodes made since the last call to the context that is about to end."""
    timeline = tracing.home if get_ident() == graph.thread else tracing.timeline()
    if counter() != timeline.upto:
        timeline.close_stretch(owner_now(graph, tracing), None if tracing.source else tracing.previous_op)


def observe(graph: Traced, tracing: Tracing, node: Any, entry: Running | None) -> Evidence | None:
    """Takes note of a new node. Returns its evidence, or None for a forward node."""
    source, replayed = tracing.source, fx_traceback.current_replay_node
    if counter() != tracing.home.upto or get_ident() != graph.thread:
        settle(graph, tracing)
    if not tracing.applying and replayed is None:  # the two common cases, in as few steps as can be
        if entry is None:
            if source and not (source.evidence or source.under or graph.parent):
                return None
        elif entry.plain and not (
            entry.done or entry.is_leaf or source or tracing.recomputing or "custom" in node.meta
        ):
            graph.evidence[node.name] = entry.plain
            return entry.plain

    runs = None
    if source is None:
        runs = None if entry else caller("trace")
        tracing.previous_op = None if entry else _forward_place(tracing, runs)
    elif source.under is entry:
        runs = source.node
    if tracing.applying:
        (frame_id, function), tracing.applying = tracing.applying, None
        if _is_on_stack(frame_id):
            graph.inside[node.name] = function

    evidence = None
    if replayed is not None:
        # Functionalization rebuilds a tensor when it is next read. The work is still that of its maker.
        evidence = graphs.of_graph(replayed.graph).evidence.get(replayed.name)
        if evidence is None and entry:
            evidence = Evidence(entry.role, Owner.of_meta(replayed.meta), _NOTHING, [], entry.fields)
    elif runs:
        evidence = source.evidence if source else _inherited(graph, runs)
    if evidence is None and entry:
        evidence = _from_engine(tracing, node, entry)
    elif evidence is None and graph.parent and isinstance(runs, torch.fx.Node) and node.op == "call_function":
        # The backward of cond and its kin traces the branch's forward once more.
        outer = running.get(current_autograd_node())
        if outer and outer.role == "backward":
            owner = _forward_place(tracing, runs)
            evidence = Evidence("recompute", owner, _NOTHING, _others(node, owner, _NOTHING), outer.fields)
    if evidence:
        graph.evidence[node.name] = evidence
    return evidence


def _from_engine(tracing: Tracing, node: Any, entry: Running) -> Evidence:
    source = tracing.source if tracing.source and tracing.source.under is entry else None
    if entry.done or (entry.is_leaf and not source and not caller("_engine_run_backward")):
        return Evidence("accumulation", None, _NOTHING, [], entry.fields)
    has = node.meta.get("custom")
    recomputes = tracing.recomputing or entry.reruns
    if not has and not recomputes:
        entry.plain = entry.plain or Evidence(entry.role, entry.owner, _NOTHING, [], entry.fields)
        return entry.plain

    role, owner, written = entry.role, entry.owner, state.labels_written_under(entry)
    if recomputes:
        call = tracing.recomputing[-1] if tracing.recomputing else entry.owner
        role, owner, written = "recompute", _recomputed(tracing, source, call, written), _NOTHING
    elif source:  # Dynamo traced this backward() or hook at its call, so the call's labels are mixed with its own
        owners = owner.custom if owner else _NOTHING
        written = {k: v for k, v in users_labels(has).items() if k not in owners or not same(v, owners[k])}
    if has and same(has.get("phase"), "backward"):
        written = written | {"phase": "backward"}  # set around a backward call; PyTorch's remat pass looks for it
    return Evidence(role, owner, written, _others(node, owner, written), entry.fields)


def _others(node: Any, owner: Owner | None, written: dict[Any, Any]) -> list[Any]:
    """The keys of labels that were around the backward as a whole."""
    owners = owner.custom if owner else _NOTHING
    return [key for key in node.meta.get("custom") or () if is_users(key) and key not in written and key not in owners]


def _recomputed(tracing: Tracing, source: Source | None, call: Owner | None, written: dict[Any, Any]) -> Owner | None:
    """checkpoint() runs forward code again, but without the labels and modules that were around its call."""
    here = _forward_place(tracing, source and source.node)
    if source or call is None:
        return here if source else None
    owner = Owner(call.custom | written, here.module_stack or call.module_stack, call.source_fn_stack, None)
    owner.modules_from = here.modules_from
    owner.place = call.place | owner.place if not here.module_stack else owner.place
    return owner.at(caller("_engine_run_backward"))


def _is_on_stack(frame_id: int) -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and not (id(frame) == frame_id and frame.f_code.co_name == "apply"):
        frame = frame.f_back
    return frame is not None


def _active() -> tuple[Traced, Tracing] | None:
    graph = current_graph()
    return (graph, graph.tracing) if graph and graph.tracing else None


def _enter_source(node: Any, *args: object, **kwargs: object) -> tuple[Traced, Tracing] | None:
    graph = current_graph()
    if graph is None or (tracing := graph.tracing) is None:
        return None
    settle(graph, tracing)
    origin = graphs.of_graph(node.graph)
    evidence = _inherited(graph, node) if origin.evidence else None
    tracing.source = Source(node, origin.id, evidence, running_in(graph) if running else None, tracing.source)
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
    owners = active[1].timeline().by_object
    owners.pop(id(made), None)
    if owner := owner_now(*active):
        owners[id(made)] = owner
    return owner


def _function_applied(ctx: object) -> None:
    if (owner := _made_here(ctx)) and (active := _active()):
        active[1].applying = (id(sys._getframe(2)), owner)


def _start_recompute(hook: object, frame_ref: Any, *args: object, **kwargs: object) -> None:
    if active := _active():
        active[1].recomputing.append(active[1].timeline().by_object.get(id(frame_ref())))


def _end_recompute(*args: object) -> None:
    if (active := _active()) and active[1].recomputing:
        active[1].recomputing.pop()


def _start_backward(outputs: Any, *args: object, **kwargs: object) -> Backward | None:
    if not (active := _active()):
        return None
    roots = roots_of(outputs)  # may rebuild a stale view's grad_fn, as the engine is about to
    settle(*active)
    return Backward(active[0], roots)


def _end_backward(backward: Backward, error: BaseException | None) -> None:
    backward.end()


def _node_copied(call: tuple[Any, ...], copy: Any) -> None:
    """scan and while_loop partition and copy their backward graphs in the middle of the trace."""
    node = call[1]
    if (origin := graphs.known.get(node.graph)) and (evidence := origin.evidence.get(node.name)):
        graphs.of_graph(copy.graph).evidence[copy.name] = evidence


def foreign_source(graph: Traced) -> str | None:
    """The name of another thread whose Interpreter has replaced the one global `current_meta` under us."""
    for other in state.root_traces:
        if other.thread not in (graph.thread, get_ident()) and other.tracing and other.tracing.source:
            origin = fx_traceback.current_meta.get("from_node")
            if origin and origin[0].graph_id == id(other.tracing.source.node.graph):
                return state.thread_name(other.thread)
    return None


hide_from_dynamo(Running.finish)

_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
_CHECKPOINT = "torch.utils.checkpoint"
ANNOTATE = Patch("torch.fx.traceback", "annotate", _enter_labels, finish=_leave_labels, context=True)
# Eager code passes through several of these, so they are in place only while a trace runs.
WHILE_TRACING = (
    Patch("torch.fx.traceback", "set_current_meta", _enter_source, finish=_leave_source, context=True),
    Patch("torch.autograd", "_engine_run_backward", _start_backward, finish=_end_backward),
    Patch("torch.autograd.function", "BackwardCFunction.__init__", _function_applied),
    Patch(_CHECKPOINT, "_CheckpointFrame.__init__", _made_here),
    Patch(_CHECKPOINT, "_recomputation_hook.__init__", _start_recompute),
    Patch(_CHECKPOINT, "_recomputation_hook.__exit__", _end_recompute),
    Patch(_PROXY_TENSOR, "PythonKeyTracer.call_module", _enter_module, finish=_leave_module),
    Patch("torch.fx.graph", "Graph.node_copy", after=_node_copied),
)
