"""One recording: it filters events, completes them into lines, and hands those to its exporters."""

from __future__ import annotations

import dataclasses
import os
import platform
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from time import monotonic, time_ns
from typing import Literal

from graphlog import launch, parent_span, registry
from graphlog.events import BLANK, Event
from graphlog.exporting import CLOSE_SECONDS, Factory, Outlet, RunInfo, open_outlet
from graphlog.filters import event_filter
from graphlog.masking import masked_command
from graphlog.notices import warn
from graphlog.settings import Settings
from graphlog.spans import Placer, Span, trace_id_of
from graphlog.values import clean, clean_text
from graphlog.version import __version__

_LOCK_SECONDS = 10
_Edge = Literal["open", "close", None]  # whether a line, which then comes alone, opens or closes its span


class Recording:
    """Opens its exporters at the first event, so that a process with nothing to say leaves nothing."""

    def __init__(self, settings: Settings, run: str, factories: Mapping[str, Factory]) -> None:
        self.settings = settings
        self.run = run
        self.find_run: Callable[[], str | None] | None = None  # asked at the first event, for a better id
        self.on_open: Callable[[], None] | None = None
        self._runs = os.path.abspath(settings.dir)
        self._span_at_start = parent_span.of_application()
        self._factories = factories
        self._artifacts: frozenset[str] = frozenset()
        self._passes = event_filter(settings.events, settings.modules)
        self._faults: dict[str, str] = {}
        self.reset()

    def reset(self) -> None:
        """Starts afresh. A forked child must: it may inherit a held lock, and the exporters are its parent's."""
        self.outlets: list[Outlet] = []
        self.counts: dict[str, int] = {}
        self._lock = threading.RLock()
        self._envelope: Event | None = None
        self._placer = Placer()
        self._busy = self._closed = False
        self._filtered = 0
        self._lost: dict[str, int] = {}

    @property
    def folder(self) -> str:
        return os.path.join(self._runs, self.run)

    @property
    def dropped_by(self) -> dict[str, int]:
        return {**self._lost, **{outlet.name: outlet.dropped for outlet in self.outlets if outlet.dropped}}

    def select_artifacts(self) -> frozenset[str]:
        chosen = registry.select(self.settings.artifacts)
        self._artifacts = chosen | {"run"}
        return chosen

    def emit(self, events: Sequence[Event], artifact: str, span: Span | None, edge: _Edge = None) -> None:
        if artifact in self._artifacts:
            self.take([BLANK | event for event in events], span, artifact, edge)

    def take(self, lines: list[Event], span: Span | None, artifact: str = "annotation", edge: _Edge = None) -> None:
        """`emit` for lines of an artifact that is on, which are built on `BLANK` and are ours to complete."""
        lock = self._lock
        if not (lock.acquire(False) or lock.acquire(True, _LOCK_SECONDS)):
            return self._lose("a blocked exporter", len(lines))
        try:
            if self._busy:  # an exporter, a signal handler or a finalizer logged in the middle of a write
                return self._lose("logging from within a write", len(lines))
            try:
                self._busy = True
                if not self._closed and (envelope := self._envelope or self._open()):
                    self._write(envelope, lines, artifact, span, edge)
            finally:
                self._busy = False
        finally:
            lock.release()

    def _write(self, envelope: Event, lines: list[Event], artifact: str, span: Span | None, edge: _Edge) -> None:
        if self._passes and artifact != "run":
            count, lines = len(lines), [*filter(self._passes, lines)]
            self._filtered += count - len(lines)
        if not lines:
            return
        envelope["ts"] = time_ns() // 1000
        envelope["artifact"] = artifact
        counts = self.counts
        for line in lines:
            line |= envelope
            name = line["event"]
            counts[name] = counts.get(name, 0) + 1
        if edge:
            self._place_edge(lines[0], span, edge)
        else:
            self._placer.place(lines, span)
        for outlet in self.outlets:
            outlet.export(lines)

    def _place_edge(self, line: Event, span: Span | None, edge: _Edge) -> None:
        if span is None:
            line["span_id"] = self._placer.root_id
        elif edge == "close":
            self._placer.close(line, span)
        else:
            self._placer.open(line, span)
            if line["event"] == "compile.started" and (current := parent_span.of_application()):
                line["link"] = current.traceparent

    def _lose(self, where: str, count: int) -> None:
        self._lost[where] = self._lost.get(where, 0) + count

    def count_fault(self, where: str, message: str) -> None:
        self._lose(where, 1)
        if where not in self._faults:
            self._faults[where] = message
            if self._envelope:
                self.emit([{"event": "probe.failed", "message": clean_text(message)}], "run", None)

    def _open(self) -> Event | None:
        rank = launch.rank()
        if not self.settings.records_rank(rank):
            self._closed = True
            return None
        self.run = (self.find_run and self.find_run()) or self.run
        parent = parent_span.of_application() or self._span_at_start or parent_span.of_environment()
        info = RunInfo(self.run, rank, os.getpid(), clean_text(platform.node()), self.folder, self.settings)
        self.outlets = [open_outlet(name, factory, info) for name, factory in self._factories.items()]
        envelope: Event = {"run": self.run, "rank": rank, "pid": info.pid}
        envelope["trace_id"] = parent.trace_id if parent else trace_id_of(self.run)
        self._envelope = envelope
        self._write(envelope, [BLANK | self._started(info, parent)], "run", None, "open")
        faults = [BLANK | {"event": "probe.failed", "message": clean_text(m)} for m in self._faults.values()]
        self._write(envelope, faults, "run", None, None)
        if self.on_open:
            self.on_open()
        return envelope

    def _started(self, info: RunInfo, parent: parent_span.Parent | None) -> Event:
        versions = {"graphlog": __version__, "python": platform.python_version()}
        if torch_version := getattr(sys.modules.get("torch"), "__version__", None):
            versions["torch"] = str(torch_version)
        settings = dataclasses.asdict(self.settings) | {"artifacts": sorted(self._artifacts - {"run"})}
        event: Event = {
            "event": "run.started",
            "versions": versions,
            "command": clean(masked_command(sys.orig_argv, os.environ)),
            "settings": clean(settings),
            "host": info.host,
        }
        if size := launch.world_size():
            event["world_size"] = size
        if (restart := launch.restart()) is not None:
            event["restart"] = restart
        if parent:
            event |= {"parent_span_id": parent.span_id, "sampled": parent.sampled}
            if parent.state:
                event["trace_state"] = parent.state
        return event

    def close(self) -> None:
        deadline = monotonic() + CLOSE_SECONDS
        if not self._lock.acquire(True, CLOSE_SECONDS):
            return warn("an exporter is blocked, so the log is left without its last line")
        try:
            was_closed, self._closed = self._closed, True
            if was_closed or not self._envelope:
                return
            lost = self.dropped_by
            counts = dict(self.counts)
            last: Event = {"event": "run.finished", "counts": counts, "dropped": sum(lost.values())}
            last["filtered"] = self._filtered
            if lost:
                last["dropped_by"] = lost
            self._write(self._envelope, [BLANK | last], "run", None, "close")
        finally:
            self._lock.release()
        for outlet in self.outlets:
            outlet.close(deadline)
