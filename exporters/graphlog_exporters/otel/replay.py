"""Builds the trace of a stored log, which may hold several processes, and adds `check`'s findings
to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from graphlog.format.events import Event
from graphlog.format.span_ids import MAX_EVENTS, trace_id_of
from graphlog_exporters.otel.encoding import EncodedSpan
from graphlog_exporters.otel.span_builder import SpanBuilder


class Replay:
    """Keeps a `SpanBuilder` for each process of the log."""

    def __init__(self, deliver: Callable[[EncodedSpan], None], *, summary: bool) -> None:
        self.finding_count = 0
        self._deliver, self._summary = deliver, summary
        self._builders: list[SpanBuilder] = []
        self._trace_ids: dict[str, None] = {}
        self._by_process: dict[tuple[int, int, str], SpanBuilder] = {}
        self._by_graph: dict[tuple[int, int, str], SpanBuilder] = {}

    @property
    def trace_ids(self) -> list[str]:
        further = [each.trace_id for builder in self._builders for each in builder.continuations]
        return [*self._trace_ids, *further]

    @property
    def unfinished_count(self) -> int:
        return sum(builder.unfinished_count for builder in self._builders)

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            process = event["rank"], event["pid"], event["run"]
            builder = self._by_process.get(process)
            # Process ids repeat across restarts.
            if builder is None or event["event"] == "run.started":
                builder = self._by_process[process] = self._new_builder(event)
            builder.add(event)
            if "graph" in event:
                self._by_graph[event["rank"], event["pid"], event["graph"]] = builder

    def add_findings(self, findings: Iterable[Mapping[str, Any]]) -> None:
        for (rank, pid, graph), findings_of_graph in groupby(
            findings, itemgetter("rank", "pid", "graph")
        ):
            builder = self._by_graph.get((rank, pid, graph)) or self._builders[-1]
            while batch := list(islice(findings_of_graph, MAX_EVENTS)):
                builder.add_findings(graph, batch)
                self.finding_count += len(batch)

    def builder_of(self, run: str, rank: int, pid: int) -> SpanBuilder | None:
        return self._by_process.get((rank, pid, run))

    def finish(self) -> None:
        for builder in self._builders:
            builder.finish()

    def _new_builder(self, first_event: Event) -> SpanBuilder:
        trace_id = first_event.get("trace_id") or trace_id_of(first_event["run"])
        self._trace_ids[trace_id] = None
        self._builders.append(SpanBuilder(self._deliver, summary=self._summary, replay=True))
        return self._builders[-1]
