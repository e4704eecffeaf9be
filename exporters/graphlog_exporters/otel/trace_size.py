"""Warns when a trace grows past the size at which Grafana Tempo starts to drop spans without
telling the sender.
"""

from __future__ import annotations

from graphlog.runtime.stderr import warn

MAX_TRACE_BYTES = 5_000_000  # the default of Tempo's max_bytes_per_trace


class TraceSize:
    """`ranks` is how many ranks send to this trace, for a process that sees only its own spans."""

    def __init__(self, *, summary: bool, ranks: int = 1) -> None:
        self._summary, self._ranks = summary, ranks
        self._bytes = 0

    def add(self, size: int) -> None:
        before, self._bytes = self._bytes, self._bytes + size
        if before <= MAX_TRACE_BYTES / self._ranks < self._bytes:
            self._warn()

    def _warn(self) -> None:
        limit = f"{MAX_TRACE_BYTES / 1e6:g} MB"
        if self._bytes > MAX_TRACE_BYTES:
            size = f"the trace is larger than {limit}"
        else:
            size = (
                f"the trace will be larger than {limit} if all {self._ranks} ranks send as "
                "much as this one"
            )
        if self._summary:
            remedy = (
                "It is at the summary level already, so record fewer ranks or raise the "
                "backend's limit"
            )
        else:
            remedy = (
                "GRAPHLOG_OTEL_LEVEL=summary sends a much smaller one, with counts in "
                "place of events"
            )
        warn(
            f"{size}. By default, Grafana Tempo drops the rest after it has accepted it. {remedy}",
            key="trace size",
        )
