"""Notes, as a graph is edited, where each new node comes from and what it replaces.

It emits nothing.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from graphlog.format.attributions import COMPUTING
from graphlog.format.graph_purposes import TORCH_INTERNAL, is_pattern
from graphlog.format.sanitize import sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.passes import runs, snapshots
from graphlog.probes.passes.snapshots import GraphSnapshot, NodeOrigin
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.frames import callers, calling_code, running_code
from graphlog.probes.tracing.places import OWN_DIR
from graphlog.probes.tracing.state import TraceState, state


def _created(call: tuple[Any, ...], node: Any) -> None:
    fx_graph, trace = call[0], state.thread.traces[-1] if state.thread.traces else None
    if node.op not in COMPUTING or (trace and is_pattern(trace.graph.purpose)):
        return
    snapshot = snapshots.of_graph(fx_graph)
    if (earlier := snapshot.origins.get(id(node))) and earlier.was_traced:
        # It was erased and freed, and this node has its address.
        snapshot.erased_early.append(earlier)
    origin = snapshot.origins[id(node)] = NodeOrigin(node)
    graph = graphs.known(fx_graph)
    if trace and getattr(trace.tracer, "graph", None) is fx_graph:
        graph = trace.graph
        if len(snapshot.origins) == 1:
            runs.note_trace(fx_graph, graph)
        if (source := _node_being_retraced(trace)) is not None:
            origin.traced_from = weakref.ref(source)
    caller = calling_code()
    is_new_and_logged = graph and graph.purpose not in TORCH_INTERNAL and not snapshot.state
    if is_new_and_logged and caller.co_filename == torch_api.TRACER_FILE:
        origin.was_traced = True
    elif runs.under_way.stack and snapshot.state:
        origin.made_by = _made_by()
        _note_surroundings(fx_graph, snapshot, origin)
    # The partitioner makes many copies.
    elif runs.under_way.stack and caller.co_name != torch_api.NODE_COPY_FRAME:
        origin.made_by = _made_by()


def _node_being_retraced(trace: TraceState) -> Any:
    """A subgraph that is called, and not interpreted, runs as the code that FX generated for it."""
    node = trace.interpreted.node if trace.interpreted else None
    if node is None:
        if torch_api.current_autograd_node() is not None:
            return None
    elif node.op != "call_module" and not isinstance(node.target, torch._ops.HigherOrderOperator):
        return node
    code = running_code(torch_api.TRACE_FRAME if node is None else torch_api.INTERPRETER_FRAME)
    return code if isinstance(code, torch.fx.Node) else node


def _made_by() -> str | None:
    """The function, file and line of the pass that is making a node."""
    for frame in callers():
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if (
            not file.startswith((OWN_DIR, *torch_api.GRAPH_EDITING_FILES))
            and name not in torch_api.GRAPH_EDITING_FRAMES
        ):
            if file.startswith(torch_api.TORCH_DIR):
                file = "torch/" + file.removeprefix(torch_api.TORCH_DIR)
            return sanitize_text(f"{name} at {file}:{frame.f_lineno}")
    return None


def _note_surroundings(graph: Any, snapshot: GraphSnapshot, origin: NodeOrigin) -> None:
    # This is the first new node, so no node has a new one as its input yet.
    if snapshot.inputs_before is None:
        snapshot.inputs_before = {
            id(node): tuple(map(id, node._input_nodes)) for node in graph.nodes
        }
    if (at := getattr(graph._insert, "__self__", None)) is not None:
        neighbour = snapshot.origin(at)
        origin.inserted_at = neighbour.inserted_at if neighbour else snapshot.of(at)


def _copied(call: tuple[Any, ...], copy: Any) -> None:
    snapshot = snapshots.known.get(call[0])
    if not snapshot or len(call) < 2 or not (origin := snapshot.origin(copy)):
        return
    original = call[1]
    origin.copy_of = snapshots.as_logged(original)
    if (theirs := snapshots.known.get(original.graph)) and (earlier := theirs.origin(original)):
        origin.replaced, origin.made_by = earlier.replaced, earlier.made_by


def _replacing(old: Any, replace_with: Any = None, *args: object, **kwargs: object) -> None:
    snapshot = snapshots.known.get(old.graph)
    if not snapshot or not isinstance(replace_with, torch.fx.Node) or replace_with is old:
        return
    logged = snapshots.as_logged(old)
    if logged:
        snapshot.successors[logged] = weakref.ref(replace_with), replace_with in old._input_nodes
    earlier = snapshot.origin(old)
    stood_for = earlier.replaced if earlier else ()
    for other in stood_for:
        snapshot.successors[other] = weakref.ref(replace_with), False
    if origin := snapshot.origin(replace_with):
        origin.replaced = tuple(
            dict.fromkeys((*origin.replaced, *([logged] if logged else ()), *stood_for))
        )


def _deep_copied(call: tuple[Any, ...], copy: Any) -> None:
    copied = snapshots.known.get(call[0])
    if copied and (original := copied if copied.state else copied.deep_copy_of):
        snapshots.of_graph(copy).deep_copy_of = original


PATCHES = (
    Patch("torch.fx.graph", "Graph.create_node", after=_created),
    Patch("torch.fx.graph", "Graph.node_copy", after=_copied),
    Patch("torch.fx.graph", "Graph.__deepcopy__", after=_deep_copied),
    Patch("torch.fx.node", "Node.replace_all_uses_with", _replacing),
)
