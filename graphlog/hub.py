"""The one route from probes and loggers to every recording that is on."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from graphlog.notices import warn
from graphlog.pens import NO_PEN, Pen

if TYPE_CHECKING:
    from graphlog.encoding import Draft, Part
    from graphlog.events import Event
    from graphlog.recording import Recording
    from graphlog.spans import Span

recordings: tuple[Recording, ...] = ()
enabled: set[str] = set()  # changed in place: loggers hold on to it
# The way for `annotation`'s lines about nodes, which come by the thousand. It leads straight to a lone recording.
emit_node: Callable[[str, str | None, Part, Span], Pen]


def add(recording: Recording) -> None:
    global recordings
    recordings = (*recordings, recording)
    refresh()


def remove(recording: Recording) -> None:
    global recordings
    recordings = tuple(other for other in recordings if other is not recording)
    refresh()


def refresh() -> None:
    global emit_node
    emit_node = _emit_node  # first, so that a thread which is tracing gets no new pen for the one that is ended below
    wanted = {name for recording in recordings for name in recording.select_artifacts()}
    enabled.update(wanted)
    enabled.intersection_update(wanted)
    if len(recordings) == 1 and "annotation" in wanted:
        emit_node = recordings[0].take_node


def _emit_node(name: str, module: str | None, fields: Part, span: Span) -> Pen:
    emit_drafts([(name, module, fields)], span)
    return NO_PEN


def emit_drafts(drafts: Sequence[Draft], span: Span) -> None:
    for recording in recordings:
        if "annotation" in recording.artifacts:
            recording.take(drafts, span)


def emit(events: Sequence[Event], span: Span | None, artifact: str = "annotation") -> None:
    """Hands over events that hold clean values only. They belong under `span`; None is the run itself."""
    for recording in recordings:
        recording.emit(events, artifact, span)


def start(event: Event, span: Span, artifact: str = "annotation") -> None:
    for recording in recordings:
        recording.emit((event,), artifact, span, "open")


def finish(event: Event, span: Span, artifact: str = "annotation") -> None:
    for recording in recordings:
        recording.emit((event,), artifact, span, "close")


def report_fault(where: str, message: str) -> None:
    """Says once, on stderr and in the log, that `where` failed, and counts each time."""
    warn(message, key=where)
    for recording in recordings:
        recording.count_fault(where, message)


def in_compile(event: Event) -> Event:
    """Adds the id of the compile that this thread is in, if any."""
    guards = sys.modules.get("torch._guards")
    if guards and (compile_id := guards.CompileContext.current_compile_id()) is not None:
        event["compile_id"] = str(compile_id)
    return event


refresh()
