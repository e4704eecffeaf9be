"""What an exporter is, how one is found, and the outlet that keeps its faults away from the job."""

from __future__ import annotations

import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Protocol

from graphlog import signals
from graphlog.encoding import events_in
from graphlog.events import Event
from graphlog.imports import random_state_kept
from graphlog.notices import describe, did_you_mean, warn
from graphlog.settings import Settings

GROUP = "graphlog.exporters"
MAX_QUEUED = 100_000
CLOSE_SECONDS = 4.0


@dataclass(frozen=True)
class RunInfo:
    """What an exporter is told about the process it serves."""

    run: str
    rank: int
    pid: int
    host: str
    folder: str  # the run's folder, absolute; it exists only once an exporter has made it
    settings: Settings


class Exporter(Protocol):
    """Made with a `RunInfo` at a process's first event, and anew in a forked child.

    It runs on a thread of its own unless its class sets `inline = True`, a promise never to block. It may keep
    an int attribute `dropped`, which is added to the run's count, and a str attribute `destination` for the
    closing line. A str attribute `outcome`, read after `close`, replaces its part of that line.
    """

    def export(self, events: Sequence[Event]) -> None:
        """Takes events, which it must not change. Raising turns the exporter off."""

    def close(self) -> None: ...


class LineExporter(ABC):
    """One of our own that wants the lines as they are. For any other they are decoded.

    It runs inline, calls no code of the user's, and counts in `dropped` what it cannot write, without raising.
    """

    # A pen may write to the file itself, up to `safe_size`, and add to `size`.
    file: int
    size: int
    safe_size: int

    @abstractmethod
    def export_lines(self, data: bytes, count: int) -> None:
        """Makes sure that `file` is still the log, and appends."""

    @abstractmethod
    def append(self, data: bytes, count: int, done: int = 0) -> None:
        """For a pen, which writes in the middle of a trace. `done` bytes of `data` are in the file already."""


Factory = Callable[[RunInfo], Exporter]


def find_exporters(names: Sequence[str]) -> dict[str, Factory]:
    """Loads exporters by entry point. If none of those named exists, JSON stands in, so that nothing is lost."""
    known = {point.name.lower(): point for point in entry_points(group=GROUP)}
    factories: dict[str, Factory] = {}
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known) or f" There are: {', '.join(sorted(known))}."
            warn(f"unknown exporter {name!r} is ignored.{hint}")
            continue
        try:
            with random_state_kept():
                factories[name] = known[name].load()
        except Exception as error:
            signals.pass_on(error)
            warn(f"exporter {name!r} could not be loaded: {describe(error)}")
    return factories if factories or "json" in names else find_exporters(["json"])


class Outlet:
    """Calls one exporter on the emitting thread. After a fault it counts what that exporter misses."""

    def __init__(self, name: str, factory: Factory, info: RunInfo) -> None:
        self.name = name
        self._exporter: Exporter | None = None
        self._send: Callable[[bytes, int], None] | None = None  # while the exporter works
        self._missed = 0
        self._start(factory, info)

    @property
    def dropped(self) -> int:
        own = getattr(self._exporter, "dropped", 0)
        return self._missed + (own if isinstance(own, int) else 0)

    @property
    def line_exporter(self) -> LineExporter | None:
        """One that may be called directly, since it handles its own faults."""
        return self._exporter if isinstance(self._exporter, LineExporter) else None

    @property
    def destination(self) -> str:
        return str(getattr(self._exporter, "destination", self.name))

    @property
    def outcome(self) -> str:
        return str(getattr(self._exporter, "outcome", "")) if self._send else ""

    def _start(self, factory: Factory, info: RunInfo) -> None:
        try:
            self._exporter = exporter = factory(info)
            if isinstance(exporter, LineExporter):
                self._send = exporter.export_lines
            else:
                self._send = lambda data, count: exporter.export(events_in(data))
        except (Exception, SystemExit) as error:
            self._break(error)

    def _break(self, error: BaseException) -> None:
        signals.pass_on(error)
        self._send = None
        warn(f"the {self.name} exporter is off and the job goes on: {describe(error)}", key=f"exporter {self.name}")

    def export(self, data: bytes, count: int) -> None:
        if send := self._send:
            try:
                return send(data, count)
            except (Exception, SystemExit) as error:
                if not (type(error) is RecursionError and self.line_exporter):  # then the job's stack was too deep
                    self._break(error)
        self._missed += count

    def close(self, deadline: float) -> None:
        if self._exporter is not None:
            try:
                self._exporter.close()
            except (Exception, SystemExit) as error:
                self._break(error)


class ThreadedOutlet(Outlet):
    """Calls an exporter from a bounded queue, so that a slow or stuck one cannot hold up the job."""

    def _start(self, factory: Factory, info: RunInfo) -> None:
        self._queue: queue.SimpleQueue[tuple[bytes, int] | None] = queue.SimpleQueue()
        self._queued = self._handled = self._refused = 0  # each is changed by one thread only
        self._thread = threading.Thread(
            target=self._work, args=(factory, info), name=f"graphlog-{self.name}", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._break(error)

    @property
    def dropped(self) -> int:
        return super().dropped + self._refused

    def _work(self, factory: Factory, info: RunInfo) -> None:
        signals.block_sigpipe()
        super()._start(factory, info)
        for data, count in iter(self._queue.get, None):
            super().export(data, count)
            self._handled += count
        super().close(0)

    def export(self, data: bytes, count: int) -> None:
        if self._queued - self._handled >= MAX_QUEUED:
            self._refused += count
            warn(f"the {self.name} exporter is {MAX_QUEUED:,} events behind; newer ones are dropped and counted")
        else:
            self._queued += count
            self._queue.put((data, count))

    def close(self, deadline: float) -> None:
        self._queue.put(None)
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            warn(f"the {self.name} exporter did not finish within {CLOSE_SECONDS:g} s and is left behind")
        self._refused += self._queued - self._handled


def open_outlet(name: str, factory: Factory, info: RunInfo) -> Outlet:
    return (Outlet if getattr(factory, "inline", False) else ThreadedOutlet)(name, factory, info)
