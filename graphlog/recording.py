"""One recording: it filters events, completes them into lines, and hands those to its exporters."""

from __future__ import annotations

import dataclasses
import os
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from threading import RLock, get_ident
from time import monotonic, time_ns
from typing import Literal

from graphlog import launch, parent_span, registry
from graphlog.encoding import LINE_START, Draft, Part, draft_of, part_of, quoted
from graphlog.events import Event
from graphlog.exporting import CLOSE_SECONDS, Factory, LineExporter, Outlet, RunInfo, open_outlet
from graphlog.filters import event_filter
from graphlog.masking import masked_command
from graphlog.notices import warn
from graphlog.pens import NO_PEN, Pen
from graphlog.settings import Settings
from graphlog.spans import Placer, Span, trace_id_of
from graphlog.values import clean, clean_text
from graphlog.version import __version__

_LOCK_SECONDS = 10
_BLOCKED = "an exporter is blocked, so the log is left without its last line"
_Edge = Literal["open", "close", None]  # whether a line, which then comes alone, opens or closes its span


class Recording:
    """Opens its exporters at the first event, so that a process with nothing to say leaves nothing."""

    def __init__(self, settings: Settings, run: str, factories: Mapping[str, Factory]) -> None:
        self.settings = settings
        self.run = run
        self.find_run: Callable[[], str | None] | None = None  # asked at the first event, for a better id
        self.on_open: Callable[[], None] | None = None
        self.runs = os.path.abspath(settings.dir)
        self._span_at_start = parent_span.of_application()
        self._factories = factories
        self.artifacts: frozenset[str] = frozenset()
        self._passes = event_filter(settings.events, settings.modules)
        self._faults: dict[str, str] = {}
        self._pen = NO_PEN
        self.reset()

    def reset(self) -> None:
        """Starts afresh. A forked child must: it may inherit a held lock, and the exporters are its parent's."""
        self.outlets: list[Outlet] = []
        self.counts: dict[str, int] = {}
        self._lone: LineExporter | None = None  # if `take_node` has a short way, the exporter at its end
        self._node_shared = ""  # what follows the name in each of its lines
        self._pen.exporter, self._pen = None, NO_PEN
        self._lock = RLock()
        self._process: Part = ""  # empty until the exporters are open
        self._placer = Placer("")
        self._busy = self._closed = False
        self._filtered = 0
        self._lost: dict[str, int] = {}

    @property
    def folder(self) -> str:
        return os.path.join(self.runs, self.run)

    @property
    def dropped_by(self) -> dict[str, int]:
        return {**self._lost, **{outlet.name: outlet.dropped for outlet in self.outlets if outlet.dropped}}

    def select_artifacts(self) -> frozenset[str]:
        chosen = registry.select(self.settings.artifacts)
        self.artifacts = chosen | {"run"}
        self._pen.exporter = None  # a probe that holds it would pass by any other recording
        return chosen

    def emit(self, events: Sequence[Event], artifact: str, span: Span | None, edge: _Edge = None) -> None:
        if artifact in self.artifacts:
            self.take([*map(draft_of, events)], span, artifact, edge)

    def take(
        self, drafts: Sequence[Draft], span: Span | None, artifact: str = "annotation", edge: _Edge = None
    ) -> None:
        """`emit` for drafts of an artifact that is on."""
        lock = self._lock
        if not (lock.acquire(False) or lock.acquire(True, _LOCK_SECONDS)):
            return self._lose("a blocked exporter", len(drafts))
        try:
            if self._busy:  # an exporter, a signal handler or a finalizer logged in the middle of a write
                return self._lose("logging from within a write", len(drafts))
            if self._pen.thread != get_ident() and not self._pen.end(_LOCK_SECONDS):
                return self._lose("a blocked exporter", len(drafts))
            try:
                self._busy = True
                if not self._closed and (self._process or self._open()):
                    self._write(drafts, span, artifact, edge)
                    if self._lone and self._pen.exporter is None:
                        self._pen = Pen(self._lone)
            finally:
                self._busy = False
        finally:
            lock.release()

    def take_node(self, name: str, module: str | None, fields: Part, span: Span) -> Pen:
        """`take` for one line of `annotation`. Returns a pen, with which the caller may write the next ones.

        The short way needs JSON alone, no filter by module, and a name that `take` has let pass before.
        """
        pen = self._pen
        if pen.thread == get_ident() and name in self.counts and (cursor := span.cursors.get(self._placer)):
            try:
                pen.in_use = True
                if exporter := pen.exporter:
                    head = f',"event":"{name}{self._node_shared}'
                    if name == "seq_nr.assigned":
                        pen.cursor, pen.head, pen.counts, pen.span = cursor, head, self.counts, span
                    line = f"{LINE_START}{time_ns() // 1000}{head}{fields}{cursor.place(module)}}}\n"
                    self.counts[name] += 1
                    exporter.append(line.encode("utf-8", "replace"), 1)
                    return pen
            finally:
                pen.in_use = False
        self.take([(name, module, fields)], span)
        return NO_PEN

    def _write(self, drafts: Sequence[Draft], span: Span | None, artifact: str, edge: _Edge) -> None:
        if self._passes and artifact != "run":
            offered, drafts = len(drafts), [*filter(self._passes, drafts)]
            self._filtered += offered - len(drafts)
        start, shared = f'{LINE_START}{time_ns() // 1000},"event":', f',"artifact":{quoted(artifact)}{self._process}'
        place, counts = self._placer.cursor(span).place, self.counts
        pieces: list[str] = []
        last = head = ""
        for name, module, fields in drafts:
            if name is not last:
                last, head = name, f"{start}{quoted(name)}{shared}"
            counts[name] = counts.get(name, 0) + 1
            pieces += head, fields, self._place_edge(name, span, edge) if edge else place(module), "}\n"
        if drafts:
            data = "".join(pieces).encode("utf-8", "replace")
            for outlet in self.outlets:
                outlet.export(data, len(drafts))

    def _write_own(self, event: Event, edge: _Edge = None) -> None:
        self._write([draft_of(event)], None, "run", edge)

    def _place_edge(self, name: str, span: Span | None, edge: _Edge) -> Part:
        ids = self._placer.open(span) if edge == "open" else self._placer.close(span)
        if name == "compile.started" and (current := parent_span.of_application()):
            ids += part_of({"link": current.traceparent})
        return ids

    def _lose(self, where: str, count: int) -> None:
        self._lost[where] = self._lost.get(where, 0) + count

    def count_fault(self, where: str, message: str) -> None:
        self._lose(where, 1)
        if where not in self._faults:
            self._faults[where] = message
            if self._process:
                self.emit([{"event": "probe.failed", "message": clean_text(message)}], "run", None)

    def _open(self) -> bool:
        rank = launch.rank()
        if not self.settings.records_rank(rank):
            self._closed = True
            return False
        self.run = (self.find_run and self.find_run()) or self.run
        parent = parent_span.of_application() or self._span_at_start or parent_span.of_environment()
        info = RunInfo(self.run, rank, os.getpid(), clean_text(platform.node()), self.folder, self.settings)
        self.outlets = [open_outlet(name, factory, info) for name, factory in self._factories.items()]
        self._placer = Placer(parent.trace_id if parent else trace_id_of(self.run))
        self._process = part_of({"run": self.run, "rank": rank, "pid": info.pid})
        self._write_own(self._started(info, parent), "open")
        for message in list(self._faults.values()):
            self._write_own({"event": "probe.failed", "message": clean_text(message)})
        if len(self.outlets) == 1 and not self.settings.modules:
            self._lone, self._node_shared = self.outlets[0].line_exporter, f'","artifact":"annotation"{self._process}'
        if self.on_open:
            self.on_open()
        return True

    def _started(self, info: RunInfo, parent: parent_span.Parent | None) -> Event:
        versions = {"graphlog": __version__, "python": platform.python_version()}
        if torch_version := getattr(sys.modules.get("torch"), "__version__", None):
            versions["torch"] = str(torch_version)
        settings = dataclasses.asdict(self.settings) | {"artifacts": sorted(self.artifacts - {"run"})}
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
            return warn(_BLOCKED)
        try:
            was_closed, self._closed, self._lone = self._closed, True, None
            if not self._pen.end(deadline - monotonic()):
                return warn(_BLOCKED)
            if was_closed or not self._process:
                return
            lost = self.dropped_by
            counts = dict(self.counts)
            last: Event = {"event": "run.finished", "counts": counts, "dropped": sum(lost.values())}
            last["filtered"] = self._filtered
            if lost:
                last["dropped_by"] = lost
            self._write_own(last, "close")
        finally:
            self._lock.release()
        for outlet in self.outlets:
            outlet.close(deadline)
