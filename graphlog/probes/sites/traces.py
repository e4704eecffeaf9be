"""The start and the end of each trace, and the patches that are in place only in between."""

from __future__ import annotations

import traceback
from typing import Any

from graphlog.probes.ownership.backward import current_trace
from graphlog.probes.ownership.owners import assign_pending_owners
from graphlog.probes.patching.patch import Patch
from graphlog.probes.patching.patch_set import ScopedPatches, attach_to_unnoticed_imports
from graphlog.probes.repair.corrections import repair_inference
from graphlog.probes.sites import context, dispatch, dynamo_graph, rereads
from graphlog.probes.tracing import graphs, leaks
from graphlog.probes.tracing.places import OWN_DIR
from graphlog.probes.tracing.state import TraceState, state
from graphlog.recording import spans

while_compiling = ScopedPatches(context.ANNOTATE)
while_tracing = ScopedPatches(*context.WHILE_TRACING, dispatch.FUNCTIONAL_MODE)
without_functionalization = ScopedPatches(dispatch.PROXY_MODE)
_Token = tuple[TraceState, spans.Span | None]  # the trace, and the span that was current before it


def _start(tracer: Any, *args: object, **kwargs: object) -> _Token:
    attach_to_unnoticed_imports()
    if outer := current_trace():
        assign_pending_owners(outer)
    else:
        rereads.read_recent("next_trace")
    parent = outer.graph if outer else None
    graph = graphs.new_state(graphs.purpose_of(tracer, parent), parent)
    graph.trace = trace = TraceState(graph, tracer, outer)
    token = trace, spans.current.span
    try:
        graphs.start(graph)
        if outer is None:
            leaks.outermost_trace_starts(trace)
        state.thread.traces.append(trace)
        spans.current.span = graph.span
        while_compiling.enter(trace)
        while_tracing.enter(trace)
        if not dispatch.functionalization_is_on():
            without_functionalization.enter(trace)
    # Such as Ctrl-C, after which later traces must not count as nested in this one.
    except BaseException as error:
        _end(token, error)
        raise
    return token


def _end(token: _Token, error: BaseException | None) -> None:
    trace, spans.current.span = token
    graph = trace.graph
    graph.trace = None
    try:
        _undo_start(trace)
    except BaseException:  # such as Ctrl-C again
        _undo_start(trace)
        raise
    if graph.parent:
        assign_pending_owners(trace)
    graphs.finish(
        graph, error, trace.tracer.root if graph.purpose == "make_fx" and not error else None
    )
    if graph.purpose == "inference" and state.is_repairing and not error:
        repair_inference(trace.tracer.graph, trace.tracer.root)
    if graph.purpose in ("make_fx", "export") and not error:
        held = graphs.with_subgraphs(trace.tracer.root) if graph.purpose == "make_fx" else ()
        rereads.follow_trace(
            [("", trace.tracer.graph), *(each for each in held if each[0])], graph.purpose
        )


def _undo_start(trace: TraceState) -> None:
    """Safe to call however far `_start`, or an earlier call of this function, has come."""
    if trace in state.thread.traces:
        state.thread.traces.remove(trace)
    for patches in (while_compiling, while_tracing, without_functionalization):
        patches.leave(trace)
    if not while_tracing.is_applied:
        context.unwrap_engine()
    if trace in state.outermost_traces:
        leaks.outermost_trace_ends(trace)


def _backend_starts(
    output_graph: object, graph_module: Any, *args: object, **kwargs: object
) -> object:
    dynamo_graph.read_again(graph_module)
    while_compiling.enter(token := object())  # AOTAutograd runs the graph once before it traces it
    return token


def _backend_ends(token: object, error: BaseException | None) -> None:
    while_compiling.leave(token)
    rereads.backend_returned()


def _without_our_frames(frames: traceback.StackSummary, call: object) -> traceback.StackSummary:
    """A tracer that records stack traces would otherwise put our wrappers into
    `node.stack_trace`.
    """
    return traceback.StackSummary.from_list(
        [frame for frame in frames if not frame.filename.startswith(OWN_DIR)]
    )


PATCHES = (
    Patch("torch.fx._symbolic_trace", "Tracer.trace", _start, finish=_end),
    Patch("torch.fx.proxy", "TracerBase._filter_traceback_frames", adjust=_without_our_frames),
    Patch(
        "torch._dynamo.output_graph",
        "OutputGraph.call_user_compiler",
        _backend_starts,
        finish=_backend_ends,
    ),
    *rereads.PATCHES,
)
