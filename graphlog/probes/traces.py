"""The start and end of each trace, and the patches that are in place only in between."""

from __future__ import annotations

import os
import threading
import traceback
from typing import Any

from graphlog import spans
from graphlog.probes import context, dispatch, graphs, owners, state
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch, PatchSet
from graphlog.probes.places import OWN_DIR
from graphlog.probes.timeline import Tracing


class Window:
    """Patches that are on while anyone is inside, so that a training step runs none of our code."""

    def __init__(self, *patches: Patch) -> None:
        self.patches = PatchSet(patches)
        self._inside = 0
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def enter(self) -> None:
        with self._lock:
            self._inside += 1
            self.patches.apply()

    def leave(self) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self.patches.undo()


while_tracing = Window(*context.WHILE_TRACING, dispatch.FUNCTIONAL)
without_functionalization = Window(dispatch.PLAIN)
while_compiling = Window(context.ANNOTATE)
_Token = tuple[Traced, spans.Span | None, list[Window]]


def _start(tracer: Any, *args: object, **kwargs: object) -> _Token:
    parent = owners.current_graph()
    graph = Traced(graphs.purpose_of(tracer, parent), parent)
    if parent and parent.tracing:
        owners.settle(parent, parent.tracing)
    graph.tracing = Tracing(tracer, parent.tracing if parent else None)
    graph.start()
    if parent is None:
        state.root_trace_starts(graph)
    graphs.thread.traces.append(graph)
    outer, spans.current.span = spans.current.span, graph.span
    windows = [while_compiling, while_tracing, *([] if dispatch.is_functional() else [without_functionalization])]
    for window in windows:
        window.enter()
    return graph, outer, windows


def _end(token: _Token, error: BaseException | None) -> None:
    graph, spans.current.span, windows = token
    tracing, graph.tracing = graph.tracing, None
    graphs.thread.traces.remove(graph)
    for window in windows:
        window.leave()
    if graph.parent is None:
        state.root_trace_ends(graph)
    elif tracing:
        owners.settle(graph, tracing)
    graph.finish(error, tracing.tracer.root if tracing and not error and graph.purpose == "make_fx" else None)


def _without_our_frames(frames: traceback.StackSummary, call: object) -> traceback.StackSummary:
    """A tracer that records stack traces would otherwise put our wrappers into `node.stack_trace`."""
    return traceback.StackSummary.from_list([frame for frame in frames if not frame.filename.startswith(OWN_DIR)])


PATCHES = (
    Patch("torch.fx._symbolic_trace", "Tracer.trace", _start, finish=_end),
    Patch("torch.fx.proxy", "TracerBase._filter_traceback_frames", adjust=_without_our_frames),
)
