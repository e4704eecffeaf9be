"""The start and end of each trace, and the patches that are in place only in between."""

from __future__ import annotations

import os
import threading
import traceback
from typing import Any

from graphlog import spans
from graphlog.probes import context, dispatch, graphs, owners, state
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch, PatchSet, catch_up
from graphlog.probes.places import OWN_DIR
from graphlog.probes.timeline import Tracing


class Window:
    """Patches that are on while anyone is inside, so that a training step runs none of our code."""

    def __init__(self, *patches: Patch) -> None:
        self.patches = PatchSet(patches)
        self._inside: set[object] = set()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def enter(self, visitor: object) -> None:
        with self._lock:
            self._inside.add(visitor)
            self.patches.apply()

    def leave(self, visitor: object) -> None:
        with self._lock:
            if self._inside == {visitor}:
                self.patches.undo()
            self._inside.discard(visitor)


while_tracing = Window(*context.WHILE_TRACING, dispatch.FUNCTIONAL)
without_functionalization = Window(dispatch.PLAIN)
while_compiling = Window(context.ANNOTATE)
_Token = tuple[Traced, spans.Span | None]


def _start(tracer: Any, *args: object, **kwargs: object) -> _Token:
    catch_up()
    parent = owners.current_graph()
    graph = Traced(graphs.purpose_of(tracer, parent), parent)
    if parent and parent.tracing:
        owners.settle(parent, parent.tracing)
    graph.tracing = Tracing(tracer, parent.tracing if parent else None)
    token = graph, spans.current.span
    try:
        graph.start()
        if parent is None:
            state.root_trace_starts(graph)
        graphs.thread.traces.append(graph)
        spans.current.span = graph.span
        while_compiling.enter(graph)
        while_tracing.enter(graph)
        if not dispatch.is_functional():
            without_functionalization.enter(graph)
    except BaseException as error:  # such as Ctrl-C, after which later traces must not count as nested in this one
        _end(token, error)
        raise
    return token


def _end(token: _Token, error: BaseException | None) -> None:
    graph, spans.current.span = token
    tracing, graph.tracing = graph.tracing, None
    try:
        _leave(graph)
    except BaseException:
        _leave(graph)
        raise
    if graph.parent and tracing:
        owners.settle(graph, tracing)
    graph.finish(error, tracing.tracer.root if tracing and not error and graph.purpose == "make_fx" else None)


def _leave(graph: Traced) -> None:
    """Takes back what `_start` has done, however far that, or an earlier call of this, has come."""
    if graph in graphs.thread.traces:
        graphs.thread.traces.remove(graph)
    for window in (while_compiling, while_tracing, without_functionalization):
        window.leave(graph)
    if graph in state.root_traces:
        state.root_trace_ends(graph)


def _without_our_frames(frames: traceback.StackSummary, call: object) -> traceback.StackSummary:
    """A tracer that records stack traces would otherwise put our wrappers into `node.stack_trace`."""
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(OWN_DIR)])


PATCHES = (
    Patch("torch.fx._symbolic_trace", "Tracer.trace", _start, finish=_end),
    Patch("torch.fx.proxy", "TracerBase._filter_traceback_frames", adjust=_without_our_frames),
)
