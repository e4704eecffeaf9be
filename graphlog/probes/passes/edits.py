"""Notes, as a graph is edited, where each new node comes from and what it replaces. It emits nothing."""

from __future__ import annotations

import sys
import weakref
from types import FrameType
from typing import Any

import torch

from graphlog.probes import graphs
from graphlog.probes.passes import scopes, shadows
from graphlog.probes.passes.shadows import COMPUTING, Birth, Shadow
from graphlog.probes.patching import Patch
from graphlog.probes.places import OWN_DIR, TORCH_DIR, caller
from graphlog.values import clean_text

_TRACER = torch.fx.proxy.__file__
_PLUMBING = (OWN_DIR, *(f"{TORCH_DIR}fx/{name}.py" for name in ("graph", "proxy", "node", "interpreter")))
_HELPERS = frozenset(
    {"tracked_create_node", "graph_call_function", "replace_with_graph", "replace_by_example", "run_node"}
)


def _created(call: tuple[Any, ...], node: Any) -> None:
    if node.op not in COMPUTING:
        return
    graph, traces = call[0], graphs.thread.traces
    tracing = traces[-1].tracing if traces else None
    if tracing and traces[-1].purpose == "pattern":
        return
    shadow = shadows.of_graph(graph)
    birth = Birth(node)
    if (earlier := shadow.births.get(id(node))) and earlier.traced:
        shadow.stillborn.append(earlier)  # it was erased and freed, and this node has its address
    shadow.births[id(node)] = birth
    frame = sys._getframe(2)
    traced = graphs.known.get(id(graph))
    if tracing and getattr(tracing.tracer, "graph", None) is graph:
        traced = traces[-1]
        if len(shadow.births) == 1:
            scopes.note_trace(graph, traced)
        if (origin := _what_runs(tracing)) is not None:
            birth.origin = weakref.ref(origin)
    if traced and not traced.quiet and not shadow.traced and _is_tracers(frame):
        birth.traced = True
    elif scopes.thread.open and shadow.traced:
        birth.made_by = _maker(frame)
        _note_surroundings(graph, shadow, birth)
    elif scopes.thread.open and frame.f_code.co_name != "node_copy":  # the partitioner makes many copies
        birth.made_by = _maker(frame)


def _is_tracers(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_filename.startswith(OWN_DIR):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == _TRACER


def _what_runs(tracing: Any) -> Any:
    """The node being retraced. A subgraph that is called, not interpreted, runs as the code that FX generated."""
    source = tracing.source.node if tracing.source else None
    if source is None:
        if torch._C._current_autograd_node() is not None:
            return None
    elif source.op != "call_module" and not isinstance(source.target, torch._ops.HigherOrderOperator):
        return source
    generated = caller("run_node" if source is not None else "trace")
    return generated if isinstance(generated, torch.fx.Node) else source


def _maker(frame: FrameType | None) -> str | None:
    while frame and (frame.f_code.co_filename.startswith(_PLUMBING) or frame.f_code.co_name in _HELPERS):
        frame = frame.f_back
    if frame is None:
        return None
    file = frame.f_code.co_filename
    file = "torch/" + file.removeprefix(TORCH_DIR) if file.startswith(TORCH_DIR) else file
    return clean_text(f"{frame.f_code.co_name} at {file}:{frame.f_lineno}")


def _note_surroundings(graph: Any, shadow: Shadow, birth: Birth) -> None:
    if shadow.wiring is None:  # no node can have been rewired to a new one yet
        shadow.wiring = {id(node): tuple(map(id, node._input_nodes)) for node in graph.nodes}
    if (at := getattr(graph._insert, "__self__", None)) is not None:
        neighbour = shadow.birth(at)
        birth.anchor = neighbour.anchor if neighbour else shadow.record(at)


def _copied(call: tuple[Any, ...], copy: Any) -> None:
    shadow = shadows.known.get(call[0])
    if not shadow or len(call) < 2 or not (birth := shadow.birth(copy)):
        return
    original = call[1]
    birth.copy_of = shadows.in_log(original)
    if (theirs := shadows.known.get(original.graph)) and (earlier := theirs.birth(original)):
        birth.replaced, birth.made_by = earlier.replaced, earlier.made_by


def _replacing(old: Any, replace_with: Any = None, *args: object, **kwargs: object) -> None:
    shadow = shadows.known.get(old.graph)
    if not shadow or not isinstance(replace_with, torch.fx.Node) or replace_with is old:
        return
    record = shadows.in_log(old)
    if record:
        shadow.successors[record] = weakref.ref(replace_with), replace_with in old._input_nodes
    earlier = shadow.birth(old)
    stood_for = earlier.replaced if earlier else ()
    for other in stood_for:
        shadow.successors[other] = weakref.ref(replace_with), False
    if birth := shadow.birth(replace_with):
        birth.replaced = tuple(dict.fromkeys((*birth.replaced, *([record] if record else ()), *stood_for)))


def _deep_copied(call: tuple[Any, ...], copy: Any) -> None:
    if (original := shadows.known.get(call[0])) and (original := original if original.traced else original.twin):
        shadows.of_graph(copy).twin = original


PATCHES = (
    Patch("torch.fx.graph", "Graph.create_node", after=_created),
    Patch("torch.fx.graph", "Graph.node_copy", after=_copied),
    Patch("torch.fx.graph", "Graph.__deepcopy__", after=_deep_copied),
    Patch("torch.fx.node", "Node.replace_all_uses_with", _replacing),
)
