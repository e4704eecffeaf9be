"""The one route from probes and loggers to every recording that is on."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphlog.runtime.stderr import warn

if TYPE_CHECKING:  # a logger that is off imports this module, and must not pay for the others
    from graphlog.format.events import Event
    from graphlog.recording.recorder import Recording
    from graphlog.recording.spans import Span

# Both are changed in place, because loggers and probes hold on to them.
recordings: list[Recording] = []
enabled: set[str] = set()  # the artifacts that any recording wants


def add(recording: Recording) -> None:
    recordings.append(recording)
    refresh()


def remove(recording: Recording) -> None:
    recordings.remove(recording)
    refresh()


def refresh() -> None:
    """Works out again which artifacts are on, after a recording or an artifact has come or gone."""
    wanted = {name for recording in tuple(recordings) for name in recording.select_artifacts()}
    enabled.update(wanted)
    enabled.intersection_update(wanted)


def emit(events: Sequence[Event], span: Span | None, artifact: str = "annotation") -> None:
    """Records events under `span`, where None is the run itself.

    Their values must be sanitized already.
    """
    for recording in tuple(recordings):
        recording.emit(events, artifact, span)


def start(event: Event, span: Span) -> None:
    """Records the event that opens `span`."""
    for recording in tuple(recordings):
        recording.emit((event,), "annotation", span, "open")


def finish(event: Event, span: Span) -> None:
    """Records the event that closes `span`."""
    for recording in tuple(recordings):
        recording.emit((event,), "annotation", span, "close")


def report_fault(where: str, message: str) -> None:
    """Counts a failure of `where`. The first one is also reported on stderr and in the log."""
    warn(message, key=where)
    for recording in tuple(recordings):
        recording.count_fault(where, message)


def with_compile_id(event: Event) -> Event:
    """Adds the id of the compile that this thread is in, if any."""
    guards = sys.modules.get("torch._guards")
    if guards and (compile_id := guards.CompileContext.current_compile_id()) is not None:
        event["compile_id"] = str(compile_id)
    return event
