"""Calls an exporter in such a way that its faults and its delays do not reach the job."""

from __future__ import annotations

import inspect
import queue
import threading
import time
from collections.abc import Sequence

from graphlog.format.events import Event
from graphlog.recording.exporter import Exporter, Factory, RunInfo
from graphlog.runtime import signals
from graphlog.runtime.deadlines import CLOSE_SECONDS
from graphlog.runtime.stderr import describe, warn

MAX_QUEUED = 100_000


class ExporterRunner:
    """Calls one exporter on the emitting thread.

    After a fault, it counts the events that the exporter misses.
    """

    is_inline = True

    def __init__(self, name: str, factory: Factory, info: RunInfo) -> None:
        self.name = name
        self._exporter: Exporter | None = None
        self._failed = False
        self._missed = 0
        self._closing_problem = ""
        self._start(factory, info)

    @property
    def dropped(self) -> int:
        own = getattr(self._exporter, "dropped", 0)
        return self._missed + (own if isinstance(own, int) else 0)

    @property
    def destination(self) -> str:
        return str(getattr(self._exporter, "destination", self.name))

    @property
    def outcome(self) -> str:
        if self._closing_problem:
            dropped = (
                f"{self.dropped:,} dropped by {self.name}, which"
                if self.dropped
                else f"the {self.name} exporter"
            )
            return (
                f"{dropped} {self._closing_problem}, so the events that it took may not "
                "have arrived"
            )
        return "" if self._failed else str(getattr(self._exporter, "outcome", ""))

    def _start(self, factory: Factory, info: RunInfo) -> None:
        try:
            exporter = factory(info)
            if inspect.iscoroutinefunction(exporter.export) or inspect.iscoroutinefunction(
                exporter.close
            ):
                raise TypeError(
                    "its export() and close() must not be `async def`, because nothing awaits them"
                )
            self._exporter = exporter
        except (Exception, SystemExit) as error:
            self._turn_off(error)

    def _turn_off(self, error: BaseException) -> None:
        signals.reraise_if_interrupt(error)
        self._failed = True
        warn(
            f"the {self.name} exporter is off and the job goes on: {describe(error)}",
            key=f"exporter {self.name}",
        )

    def export(self, events: Sequence[Event]) -> None:
        if self._exporter is not None and not self._failed:
            try:
                return self._exporter.export(events)
            except RecursionError:
                # The job's own stack was too deep, so the exporter may work again with the next
                # event.
                pass
            except (Exception, SystemExit) as error:
                self._turn_off(error)
        self._missed += len(events)

    def close(self) -> None:
        if self._exporter is not None:
            try:
                self._exporter.close()
            except (Exception, SystemExit) as error:
                self._closing_problem = "failed as it closed"
                self._turn_off(error)

    def wait(self, deadline: float) -> None:
        """Waits until `close` has finished, which for an inline exporter it has."""


class ThreadedExporterRunner(ExporterRunner):
    """Calls an exporter from a bounded queue, so that a slow or stuck one cannot hold up
    the job.
    """

    is_inline = False

    def _start(self, factory: Factory, info: RunInfo) -> None:
        self._queue: queue.SimpleQueue[Sequence[Event] | None] = queue.SimpleQueue()
        self._queued = self._handled = self._refused = 0  # each is changed by one thread only
        self._thread = threading.Thread(
            target=self._work, args=(factory, info), name=f"graphlog-{self.name}", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError as error:
            self._turn_off(error)

    @property
    def dropped(self) -> int:
        return super().dropped + self._refused

    def _work(self, factory: Factory, info: RunInfo) -> None:
        signals.block_sigpipe()
        super()._start(factory, info)
        for events in iter(self._queue.get, None):
            super().export(events)
            self._handled += len(events)
        super().close()

    def export(self, events: Sequence[Event]) -> None:
        if self._queued - self._handled >= MAX_QUEUED:
            self._refused += len(events)
            warn(
                f"the {self.name} exporter is {MAX_QUEUED:,} events behind; newer ones are "
                "dropped and counted"
            )
        else:
            self._queued += len(events)
            self._queue.put(events)

    def close(self) -> None:
        self._queue.put(None)

    def wait(self, deadline: float) -> None:
        if self._thread.is_alive():
            self._thread.join(max(0.0, deadline - time.monotonic()))
        if self._thread.is_alive():
            self._closing_problem = "did not finish"
            warn(
                f"the {self.name} exporter did not finish within {CLOSE_SECONDS:g} s and "
                "is left behind"
            )
        self._refused += self._queued - self._handled


def start_runner(name: str, factory: Factory, info: RunInfo) -> ExporterRunner:
    return (ExporterRunner if getattr(factory, "inline", False) else ThreadedExporterRunner)(
        name, factory, info
    )
