"""One recording: it filters events, adds the fields that every event has, and hands them to its
exporters.
"""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from graphlog import registry
from graphlog.format.events import FORMAT_VERSION, Event
from graphlog.format.sanitize import sanitize_text
from graphlog.format.span_ids import trace_id_of
from graphlog.recording import parent_span
from graphlog.recording.exporter import Factory, RunInfo
from graphlog.recording.exporter_runner import ExporterRunner, start_runner
from graphlog.recording.filters import event_filter
from graphlog.recording.run_started import run_started
from graphlog.recording.spans import Span, SpanIds
from graphlog.runtime import launchers
from graphlog.runtime.deadlines import CLOSE_SECONDS, LOCK_SECONDS
from graphlog.runtime.stderr import warn
from graphlog.settings import Settings

_Edge = Literal["open", "close", None]  # whether an event opens or closes its span


class Recording:
    """Opens its exporters at the first event, so that a process without events leaves no file
    behind.
    """

    def __init__(self, settings: Settings, run: str, factories: Mapping[str, Factory]) -> None:
        self.settings = settings
        self.run = run
        self.runs_folder = os.path.abspath(settings.dir)
        self.artifacts: frozenset[str] = frozenset()
        # May change `run`, or refuse to record.
        self.before_open: Callable[[Recording], bool] | None = None
        self.on_open: Callable[[], None] | None = None
        self._factories = factories
        self._is_wanted = event_filter(settings.events, settings.modules)
        self._span_at_start = parent_span.of_application()
        self._faults: dict[str, str] = {}  # the first message of each place that failed
        self.reset()

    def reset(self) -> None:
        """Starts afresh.

        A forked child must, because it may inherit a held lock and the exporters are its parent's.
        """
        self.runners: list[ExporterRunner] = []
        self.counts: dict[str, int] = {}
        self._lock = threading.RLock()
        # The fields that every line begins with, once the exporters are open.
        self._envelope: Event = {}
        self._span_ids = SpanIds("")
        self._writing = self._closed = False
        self._filtered = 0
        self._lost: Counter[str] = Counter()

    @property
    def folder(self) -> str:
        return os.path.join(self.runs_folder, self.run)

    @property
    def dropped_by(self) -> dict[str, int]:
        return {
            **self._lost,
            **{runner.name: runner.dropped for runner in self.runners if runner.dropped},
        }

    def select_artifacts(self) -> frozenset[str]:
        self.artifacts = registry.select(self.settings.artifacts)
        return self.artifacts

    def emit(
        self, events: Sequence[Event], artifact: str, span: Span | None, edge: _Edge = None
    ) -> None:
        if artifact not in self.artifacts and artifact != "run":
            return
        lock = self._lock  # a fork replaces the attribute
        if not (lock.acquire(False) or lock.acquire(True, LOCK_SECONDS)):
            self._lost["a blocked exporter"] += len(events)
            return
        try:
            # An exporter, a signal handler or a finalizer logged in the middle of a write.
            if self._writing:
                self._lost["logging from within a write"] += len(events)
            elif not self._closed:
                try:
                    self._writing = True
                    if self._envelope or self._open():
                        self._write(events, artifact, span, edge)
                finally:
                    self._writing = False
        finally:
            lock.release()

    def _write(
        self, events: Sequence[Event], artifact: str, span: Span | None, edge: _Edge = None
    ) -> None:
        completed = self._complete(events, artifact, span, edge)
        for runner in self.runners if completed else ():
            runner.export(completed)

    def _complete(
        self, events: Sequence[Event], artifact: str, span: Span | None, edge: _Edge
    ) -> list[Event]:
        envelope = self._envelope
        envelope["ts"], envelope["artifact"] = time.time_ns() // 1000, artifact
        completed: list[Event] = []
        for event in events:
            if self._is_wanted and artifact != "run" and not self._is_wanted(event):
                self._filtered += 1
                continue
            name = event["event"]
            ids = (
                self._ids_at_edge(name, span, edge) if edge else self._span_ids.within(span, event)
            )
            completed.append({**envelope, **event, **ids})
            self.counts[name] = self.counts.get(name, 0) + 1
        return completed

    def _ids_at_edge(self, name: str, span: Span | None, edge: _Edge) -> Event:
        ids = self._span_ids.open(span) if edge == "open" else self._span_ids.close(span)
        if name == "compile.started" and (current := parent_span.of_application()):
            return ids | {"link": current.traceparent}
        return ids

    def count_fault(self, where: str, message: str) -> None:
        self._lost[where] += 1
        if where not in self._faults:
            self._faults[where] = message
            if self._envelope:
                self.emit([_probe_failed(message)], "run", None)

    def _open(self) -> bool:
        """Starts the exporters. Returns False if this rank does not record."""
        if self.before_open and not self.before_open(self):
            self._closed = True
            return False
        rank = launchers.rank()
        parent = parent_span.of_application() or self._span_at_start or parent_span.of_environment()
        info = RunInfo(
            self.run, rank, os.getpid(), sanitize_text(platform.node()), self.folder, self.settings
        )
        self.runners = [
            start_runner(name, factory, info) for name, factory in self._factories.items()
        ]
        self._span_ids = SpanIds(parent.trace_id if parent else trace_id_of(self.run))
        self._envelope = {"v": FORMAT_VERSION, "ts": 0, "event": "", "artifact": ""}
        self._envelope |= {"run": self.run, "rank": rank, "pid": info.pid}
        self._write([run_started(info, self.artifacts, parent)], "run", None, "open")
        self._write(
            [_probe_failed(message) for message in list(self._faults.values())], "run", None
        )
        if self.on_open:
            self.on_open()
        return True

    def close(self) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        if not self._lock.acquire(True, CLOSE_SECONDS):
            return warn("an exporter is blocked, so the log is left without its last line")
        try:
            was_closed, self._closed = self._closed, True
            if was_closed or not self._envelope:
                return
            self._write_last_event()
        finally:
            self._lock.release()
        # The threads then work side by side.
        for runner in sorted(self.runners, key=lambda runner: runner.is_inline):
            runner.close()
        for runner in self.runners:
            runner.wait(deadline)

    def _write_last_event(self) -> None:
        """`dropped` counts what the exporter that gets the event lacks.

        One exporter's losses are not another's.
        """
        event: Event = {
            "event": "run.finished",
            "counts": dict(self.counts),
            "dropped": 0,
            "filtered": self._filtered,
        }
        if dropped_by := self.dropped_by:
            event["dropped_by"] = dropped_by
        (event,) = self._complete([event], "run", None, "close")
        for runner in self.runners:
            runner.export([event | {"dropped": self._lost.total() + runner.dropped}])


def _probe_failed(message: str) -> Event:
    return {"event": "probe.failed", "message": sanitize_text(message)}
