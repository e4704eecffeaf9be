"""A queue of encoded spans, bounded in bytes, and the thread that delivers them and counts what is
lost.
"""

from __future__ import annotations

import dataclasses
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable

from opentelemetry import context

from graphlog.runtime import signals
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import warn
from graphlog_exporters.otel.encoding import EncodedSpan
from graphlog_exporters.otel.transport import SendResult, Transport

MAX_QUEUED_BYTES = 192 * 2**20
# Of the queue. The rest is kept for the spans of runs, compiles, phases and graphs.
_GROUP_SHARE = 0.9
_BLOCKING_QUEUED_BYTES = 4 * 2**20
_BATCH_SPANS = 512
_BATCH_WAIT_SECONDS = 1.0
# No batch starts this close to the deadline, so that the thread is idle when Python exits.
_LAST_BATCH_SECONDS = 0.5
_BACKOFF_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
# A replay gives up on a request sooner, because somebody is waiting for it.
_BLOCKING_RETRY_SECONDS = 15.0
# And it gives up at once if the server asks for a longer delay than this.
_BLOCKING_MAX_DELAY_SECONDS = 60.0


@dataclasses.dataclass
class DeliveryReport:
    """A span counts as lost until its destination has confirmed it."""

    destination: str
    spans: int = 0
    events: int = 0
    lost_spans: int = 0
    lost_events: int = 0
    is_exact: bool = True  # a partial rejection says how many spans were lost, but not which
    # An SDK exporter may accept spans and keep them in a buffer of its own.
    is_flushed: bool = False
    cause: str = ""

    @property
    def is_complete(self) -> bool:
        return self.is_flushed and not self.lost_spans

    def describe_loss(self) -> str:
        if not self.lost_spans:
            return f"the spans were handed to {self.destination}, which may not have delivered them"
        events = (
            f", with {'' if self.is_exact else 'up to '}{self.lost_events:,} of "
            f"{self.events:,} events,"
        )
        spans = f"{self.lost_spans:,} of {self.spans:,} spans"
        return f"{spans}{events if self.events else ''} were not delivered to {self.destination}"


class Sender:
    """In `blocking` mode, for replays, `put` waits for room in the queue, and the first failed
    request is the last.

    `on_loss` is called with the destination and the cause when a request fails before closing
    starts.
    """

    def __init__(
        self,
        transport: Transport,
        *,
        blocking: bool = False,
        on_loss: Callable[[str, str], None] | None = None,
    ) -> None:
        self._transport, self._blocking, self._on_loss = transport, blocking, on_loss
        self._queue: deque[EncodedSpan] = deque()
        self._queued_bytes = 0
        self._report = DeliveryReport(transport.destination)
        self._last_problem = ""  # of the latest attempt, which may yet be retried
        self._deadline: float | None = None  # set when closing starts
        self._stopped = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="graphlog-otel", daemon=True)
        self._thread.start()

    def put(self, span: EncodedSpan) -> None:
        size = len(span.data)
        with self._changed:
            report = self._report
            report.spans += 1
            report.lost_spans += 1
            report.events += span.event_count
            report.lost_events += span.event_count
            if self._blocking:
                self._changed.wait_for(
                    lambda: self._stopped or self._queued_bytes < _BLOCKING_QUEUED_BYTES
                )
            if self._stopped:
                return
            if self._queued_bytes + size > MAX_QUEUED_BYTES * (
                _GROUP_SHARE if span.is_group else 1
            ):
                full = f"{MAX_QUEUED_BYTES // 2**20} MiB were waiting to be sent"
                report.cause = report.cause or (
                    f"{self._last_problem}, and {full}" if self._last_problem else full
                )
                return
            self._queue.append(span)
            self._queued_bytes += size
            if (
                len(self._queue) == 1
                or self._queued_bytes - size < self._transport.batch_bytes <= self._queued_bytes
            ):
                self._changed.notify_all()

    def start_closing(self, deadline: float) -> None:
        """No more spans will come. `deadline` is a `time.monotonic()` value."""
        with self._changed:
            self._deadline = deadline
            self._changed.notify_all()

    def wait_until_closed(self) -> DeliveryReport:
        """Returns by the deadline, whatever the thread is waiting for."""
        self._thread.join(None if self._deadline == math.inf else max(0.0, self._seconds_left()))
        with self._changed:
            self._stop()
            self._queue.clear()
            timed_out = "it had not finished when the wait at exit ran out"
            return dataclasses.replace(
                self._report, cause=self._report.cause or self._last_problem or timed_out
            )

    def _seconds_left(self) -> float:
        return math.inf if self._deadline is None else self._deadline - time.monotonic()

    def _is_closing(self) -> bool:
        return self._deadline is not None

    def _stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        signals.block_sigpipe()
        # An application that instruments its HTTP calls must not get spans for ours.
        if key := getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", None):
            context.attach(context.set_value(key, True))
        destination = self._report.destination
        try:
            self._transport.open()
            while batch := self._next_batch():
                result = self._send_with_retries(batch)
                self._record(batch, result)
                self._announce(result.problem)
                if result.warning:
                    warn(
                        f"{destination} accepted the spans and said: {result.warning}",
                        key=f"otel {destination}",
                    )
            self._transport.close()
            self._report.is_flushed = True
        except Exception as error:
            is_ours = isinstance(error, GraphlogError)
            self._last_problem = (
                str(error) if is_ours else f"sending stopped with {type(error).__name__}"
            )
            self._announce(self._last_problem)
        self._stop()

    def _announce(self, problem: str) -> None:
        if problem and self._on_loss and not self._is_closing():
            self._on_loss(self._report.destination, problem)

    def _next_batch(self) -> list[EncodedSpan]:
        """Waits for spans, and takes one request's worth of them.

        The batch is empty when there will be no more.
        """
        with self._changed:
            queue, limit = self._queue, self._transport.batch_bytes
            self._changed.wait_for(lambda: queue or self._is_closing())
            self._changed.wait_for(
                lambda: self._queued_bytes >= limit or self._is_closing(), _BATCH_WAIT_SECONDS
            )
            if self._seconds_left() < _LAST_BATCH_SECONDS:
                return []
            batch: list[EncodedSpan] = []
            size = 0
            while queue and not self._stopped and len(batch) < _BATCH_SPANS:
                if batch and (
                    size + len(queue[0].data) > limit or queue[0].resource != batch[0].resource
                ):
                    break
                batch.append(queue.popleft())
                size += len(batch[-1].data)
            self._queued_bytes -= size
            self._changed.notify_all()
            return batch

    def _send_with_retries(self, batch: list[EncodedSpan]) -> SendResult:
        began = time.monotonic()
        for attempt, backoff in enumerate((*_BACKOFF_SECONDS, None)):
            somebody_waits = self._blocking or self._is_closing()
            try:
                result = self._transport.send(batch)
            # Only its type is shown, because its text may quote a header.
            except Exception as error:
                result = SendResult(f"sending failed with {type(error).__name__}")
            self._last_problem = result.problem
            if (
                not result.retry
                or backoff is None
                or (result.unreachable and somebody_waits and attempt)
            ):
                break
            if (
                self._blocking
                and time.monotonic() - began > _BLOCKING_RETRY_SECONDS
                and not result.retry_after
            ):
                break
            if self._blocking and result.retry_after > _BLOCKING_MAX_DELAY_SECONDS:
                return SendResult(
                    f"{result.problem}; it asks for a retry in {result.retry_after:,.0f} s"
                )
            if not self._wait_to_retry(backoff, min(result.retry_after, threading.TIMEOUT_MAX / 2)):
                break
        return result

    def _wait_to_retry(self, backoff: float, retry_after: float) -> bool:
        """False if no time is left for a retry.

        Closing shortens our own backoff, but never the server's delay.
        """
        began = time.monotonic()
        # Jitter that spreads the ranks out and leaves `random` alone.
        backoff *= 0.75 + os.urandom(1)[0] / 512
        with self._changed:
            if not self._is_closing() and self._changed.wait_for(
                self._is_closing, max(backoff, retry_after)
            ):
                backoff = 0
            retry_at = began + max(backoff if self._blocking else min(backoff, 1), retry_after)
            if self._deadline is not None and retry_at > self._deadline:
                return False
            return not self._changed.wait_for(lambda: self._stopped, retry_at - time.monotonic())

    def _record(self, batch: list[EncodedSpan], result: SendResult) -> None:
        rejected = min(result.rejected or len(batch), len(batch)) if result.problem else 0
        accepted = len(batch) - rejected
        with self._changed:
            report = self._report
            report.cause = report.cause or result.problem
            report.lost_spans -= accepted
            # Assume that the largest spans were rejected, so that the count of lost events is an
            # upper bound.
            report.lost_events -= sum(sorted(span.event_count for span in batch)[:accepted])
            report.is_exact &= rejected in (0, len(batch))
            out_of_retries_at_exit = self._is_closing() and result.retry
            if out_of_retries_at_exit or (
                self._blocking and result.problem and result.rejected is None
            ):
                self._stop()
