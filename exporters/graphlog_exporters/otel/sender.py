"""A queue of encoded spans, bounded in bytes, and the thread that delivers them and keeps count."""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from opentelemetry import context

from graphlog import signals
from graphlog_exporters.otel import wire
from graphlog_exporters.otel.transport import Answer, Transport
from graphlog_exporters.otel.wire import Parcel

MAX_QUEUED_BYTES = 192 * 2**20
_GROUP_SHARE = 0.9  # the rest is kept for the spans that give the trace its shape
_REQUEST_BYTES = 2**20
_REQUEST_SPANS = 512
_LINGER_SECONDS = 1.0
_PAUSES = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
_MAX_PAUSE = 60.0
_PATIENT_SECONDS = 15.0  # how long a replay tries one request: somebody is waiting for it


@dataclasses.dataclass
class Tally:
    """A span counts as lost until the collector has confirmed it."""

    spans: int = 0
    events: int = 0
    lost_spans: int = 0
    lost_events: int = 0
    exact: bool = True  # a partial rejection says how many spans, but not which
    cause: str = ""

    @property
    def is_whole(self) -> bool:
        return not self.lost_spans

    def describe_loss(self) -> str:
        events = f", with {'' if self.exact else 'up to '}{self.lost_events:,} of {self.events:,} events,"
        return f"{self.lost_spans:,} of {self.spans:,} spans{events if self.events else ''} were not delivered"


class Sender:
    """A `patient` one, for replays, makes `put` wait for room, and gives up for good once a request has failed."""

    def __init__(
        self, transport: Transport, *, patient: bool = False, on_loss: Callable[[str], None] | None = None
    ) -> None:
        self.destination = transport.target.shown
        self._transport, self._patient, self._on_loss = transport, patient, on_loss
        self._queue: deque[Parcel] = deque()
        self._bytes = 0
        self._tally = Tally()
        self._problem = ""  # of the request under way
        self._deadline: float | None = None
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="graphlog-otel", daemon=True)
        self._thread.start()

    def put(self, parcel: Parcel) -> None:
        with self._changed:
            tally = self._tally
            tally.spans += 1
            tally.lost_spans += 1
            tally.events += parcel.events
            tally.lost_events += parcel.events
            if self._patient:
                self._changed.wait_for(lambda: self._stopped or self._bytes < 4 * _REQUEST_BYTES)
            if self._stopped:
                return
            if self._bytes + len(parcel.span) > MAX_QUEUED_BYTES * (_GROUP_SHARE if parcel.is_group else 1):
                behind = f"{MAX_QUEUED_BYTES // 2**20} MiB were waiting to be sent"
                tally.cause = tally.cause or (f"{self._problem}, and {behind}" if self._problem else behind)
                return
            self._queue.append(parcel)
            self._bytes += len(parcel.span)
            if len(self._queue) == 1 or self._bytes - len(parcel.span) < _REQUEST_BYTES <= self._bytes:
                self._changed.notify_all()

    def close(self, deadline: float) -> Tally:
        """Returns by `deadline`, on `time.monotonic`, whatever the thread is waiting for."""
        with self._changed:
            self._deadline = deadline
            self._changed.notify_all()
        self._thread.join(None if deadline == float("inf") else max(0.0, deadline - time.monotonic()))
        with self._changed:
            self._stopped = True
            self._queue.clear()
            self._changed.notify_all()
            cause = self._tally.cause or self._problem or "it had not taken everything when the wait at exit ran out"
            return dataclasses.replace(self._tally, cause=cause)

    def _work(self) -> None:
        signals.block_sigpipe()
        # An application that instruments its HTTP calls must not get spans for ours.
        if key := getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", None):
            context.attach(context.set_value(key, True))
        try:
            while batch := self._take():
                answer = self._deliver(wire.request(batch))
                self._count(batch, answer)
                if answer.problem and self._on_loss and self._deadline is None:
                    self._on_loss(answer.problem)
            self._transport.close()
        except Exception as error:
            self._problem = f"sending stopped with {type(error).__name__}"
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _take(self) -> list[Parcel]:
        with self._changed:
            queue = self._queue
            self._changed.wait_for(lambda: queue or self._deadline is not None)
            self._changed.wait_for(lambda: self._bytes >= _REQUEST_BYTES or self._deadline is not None, _LINGER_SECONDS)
            batch: list[Parcel] = []
            size = 0
            while queue and not self._stopped and len(batch) < _REQUEST_SPANS:
                if batch and (size + len(queue[0].span) > _REQUEST_BYTES or queue[0].resource != batch[0].resource):
                    break
                batch.append(queue.popleft())
                size += len(batch[-1].span)
            self._bytes -= size
            self._changed.notify_all()
            return batch

    def _deliver(self, request: bytes) -> Answer:
        began = time.monotonic()
        for attempt, pause in enumerate((*_PAUSES, None)):
            is_last_chance = self._patient or self._deadline is not None
            try:
                answer = self._transport.send(request)
            except Exception as error:  # its text may quote a header
                answer = Answer(f"sending failed with {type(error).__name__}")
            self._problem = answer.problem
            if not answer.retry or pause is None or (answer.unreachable and is_last_chance and attempt):
                break
            if self._patient and time.monotonic() - began > _PATIENT_SECONDS and not answer.retry_after:
                break
            if not self._rest(pause, min(answer.retry_after, _MAX_PAUSE)):
                break
        return answer

    def _rest(self, pause: float, asked: float) -> bool:
        """Waits before another attempt, unless time is up. Exit cuts our own pause short, but not the server's."""
        began = time.monotonic()
        pause *= 0.75 + os.urandom(1)[0] / 512  # so that ranks spread out, without the user's `random`
        with self._changed:
            if self._deadline is None and self._changed.wait_for(lambda: self._deadline is not None, max(pause, asked)):
                pause = 0
            until = began + max(pause if self._patient else min(pause, 1), asked)
            if self._deadline is not None and until > self._deadline:
                return False
            return not self._changed.wait_for(lambda: self._stopped, until - time.monotonic())

    def _count(self, batch: list[Parcel], answer: Answer) -> None:
        rejected = 0 if not answer.problem else min(answer.rejected or len(batch), len(batch))
        with self._changed:
            tally = self._tally
            tally.cause = tally.cause or answer.problem
            tally.lost_spans -= len(batch) - rejected
            tally.lost_events -= sum(sorted(parcel.events for parcel in batch)[: len(batch) - rejected])
            tally.exact &= rejected in (0, len(batch))
            ending = self._deadline is not None and answer.retry
            if ending or (self._patient and answer.problem and answer.rejected is None):
                self._stopped = True
                self._changed.notify_all()
