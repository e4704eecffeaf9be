"""Groups one process's lines into spans, and hands over each span as soon as it is complete.

Every line already has the id of the span that holds it, so a live run and its replay give the same
trace. A line `X.started` opens a span of kind X, and `X.finished` closes it. Lines about nodes
belong to groups: spans with no opening or closing line, which end when the next group under the
same parent begins or when the parent ends.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from graphlog.format.command_line import shareable
from graphlog.format.events import KINDS, Event, verdict_of
from graphlog.format.graph_purposes import is_pattern
from graphlog.format.span_ids import MAX_EVENTS, trace_id_of
from graphlog_exporters.otel import attributes, encoding
from graphlog_exporters.otel.attributes import EventCounts
from graphlog_exporters.otel.continuation import MAX_TRACE_BYTES, Continuation, part_of_shared_trace
from graphlog_exporters.otel.encoding import EncodedSpan

_MAX_SPAN_BYTES = 2**20
_MAX_GRAPHS_AWAITING_VERDICTS = 1024
_MAX_OPEN_GROUPS = 256
_GROUP, _PLACEHOLDER = "group", "placeholder"
_LATE_EVENTS = "late events"
_KIND_OPENED_BY = {
    name: name.removesuffix(".started") for name in KINDS if name.endswith(".started")
}
_KIND_CLOSED_BY = {f"{kind}.finished": kind for kind in _KIND_OPENED_BY.values()}


@dataclass(eq=False, slots=True)
class _Span:
    id: str
    parent_id: str | None
    kind: str
    name: str
    start: int
    end: int
    attributes: dict[str, Any] = field(default_factory=dict)
    top_level_id: str = ""  # its ancestor directly below the run's span, or itself
    events: list[bytes] = field(default_factory=list)
    event_bytes: int = 0
    overflow_spans: int = 0
    counts: EventCounts = field(default_factory=dict)
    error: str | None = None
    link: str | None = None

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.attributes.get("graphlog.purpose"))


def _derived_id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class SpanBuilder:
    """`replay` is for a stored log, which may lack the lines that open spans and may have findings
    added.
    """

    def __init__(
        self,
        deliver: Callable[[EncodedSpan], None],
        *,
        summary: bool,
        replay: bool = False,
    ) -> None:
        self.unfinished_count = 0  # the spans that a killed process left open
        self._deliver, self._summary, self._replay = deliver, summary, replay
        self.continuations: list[Continuation] = []
        self._part = self._sent = 0  # of the job's trace, in bytes
        self._process = ""
        self._resource = b""
        self._trace_id = self._trace_state = ""
        self._rank = self._last_time = self._derived_count = 0
        self._root: _Span | None = None
        self._open: dict[str, _Span] = {}
        self._open_groups: dict[str, _Span] = {}  # by their parent's id
        self._unsent_graphs: dict[str, _Span] = {}  # by graph id
        # Graphs that have ended before their copy step, by span id.
        self._awaiting_verdicts: dict[str, _Span] = {}
        # Spans that have ended, and that a later line may still name.
        self._ended_ids: set[str] = set()
        # In a replay: each graph's span id and end time.
        self._graph_positions: dict[str, tuple[str, int]] = {}

    def add(self, line: Event) -> None:
        name, time = line["event"], line["ts"]
        if name == "run.started":
            line = line | {"command": shareable(line["command"])}
        if not self._resource:
            self._read_process(line)
        span_id = line.get("span_id") or _derived_id(line["run"], line["rank"], line["pid"])
        span = self._open.get(span_id) or self._start(span_id, line)
        if time > span.end:
            span.end = time
            self._last_time = max(time, self._last_time)
        if not self._summary:
            self._add_event(span, encoding.encode_event(line))
        key = (
            (name, line.get("source"), line.get("reason"))
            if name in KINDS
            else attributes.USER_EVENT
        )
        span.counts[key] = span.counts.get(key, 0) + 1
        if "joint" in line:
            self._count_verdict(line)
        if (
            self._replay
            and "graph" in line
            and (line["graph"] not in self._graph_positions or name == "graph.finished")
        ):
            self._graph_positions[line["graph"]] = (
                (span.kind == _GROUP and span.parent_id) or span.id,
                time,
            )
        if name in _KIND_CLOSED_BY:
            if span.kind in (_KIND_CLOSED_BY[name], _PLACEHOLDER) and "span_id" in line:
                self._close(span, line)
        elif name in ("cache.hit", "cache.missed"):
            self._mark_cache_result(span, line)

    def add_findings(self, graph: str, findings: Sequence[Mapping[str, Any]]) -> None:
        """Sends up to `MAX_EVENTS` findings about one graph as a `check` span under that graph's
        span.
        """
        parent_id, time = self._graph_positions.get(graph) or (
            self._root.id if self._root else None,
            self._last_time,
        )
        span = _Span(
            self._new_id(parent_id, graph), parent_id, "check", f"check {graph}", time, time
        )
        rules = [finding["rule"] for finding in findings]
        span.attributes = {"graphlog.graph": graph} | {
            f"graphlog.finding.{rule}": rules.count(rule) for rule in rules
        }
        span.error = next(
            (finding["message"] for finding in findings if finding["severity"] == "error"), None
        )
        if not self._summary:
            for finding in findings:
                self._add_event(
                    span, encoding.encode_event({"event": "check.finding", "ts": time, **finding})
                )
        self._send(span)

    def add_span(
        self, parent_id: str | None, name: str, times: tuple[int, int], values: Mapping[str, Any]
    ) -> str:
        """Sends a span that no line describes, by default under the run's. Returns its id."""
        parent_id = parent_id or (self._root.id if self._root else None)
        span = _Span(_derived_id(parent_id, name, times), parent_id, "step", name, *times)
        span.attributes = {f"graphlog.{key}": value for key, value in values.items()}
        self._send(span)
        return span.id

    def finish(self) -> None:
        """Ends the spans that are still open, as a killed process leaves them, at the time of the
        last line.
        """
        self._end_all(clean_exit=False)

    def _read_process(self, first_line: Event) -> None:
        self._resource = encoding.encode_resource(attributes.resource_attributes(first_line))
        self._trace_id = first_line.get("trace_id") or trace_id_of(first_line["run"])
        self._trace_state, self._rank = first_line.get("trace_state", ""), first_line["rank"]
        self._part = part_of_shared_trace(first_line)
        self._process = repr([first_line.get(key) for key in ("run", "rank", "pid", "ts")])

    def _new_id(self, *parts: object) -> str:
        """An id for a span that no line names. Every replay of a log derives the same one."""
        self._derived_count += 1
        return _derived_id(*parts, self._derived_count)

    def _start(self, span_id: str, line: Event) -> _Span:
        """The span for a line whose span id is not open."""
        time, parent_id, kind = (
            line["ts"],
            line.get("parent_span_id"),
            _KIND_OPENED_BY.get(line["event"]),
        )
        self._last_time = max(time, self._last_time)
        if span_id in self._ended_ids:  # a backend must not get the same id twice
            if (late := self._open_groups.get(span_id)) and late.name == _LATE_EVENTS:
                return late
            span = _Span(self._new_id(span_id, "late"), span_id, _GROUP, _LATE_EVENTS, time, time)
        elif kind and (parent_id or kind == "run"):
            span = self._span_opened_by(line, span_id, kind)
        elif parent_id:
            span = _Span(span_id, parent_id, _GROUP, attributes.group_name(line), time, time)
            span.attributes = attributes.group_attributes(line)
        else:
            return self._start_placeholder(span_id, time)
        parent = self._open.get(span.parent_id or "")
        if (
            self._replay
            and kind != "run"
            and span.parent_id
            and not parent
            and span.parent_id not in self._ended_ids
        ):
            parent = self._start_placeholder(span.parent_id, time)
        span.top_level_id = parent.top_level_id if parent and parent is not self._root else span.id
        if span.kind == _GROUP and span.parent_id:
            self._replace_group(span.parent_id, span)
        self._open[span.id] = span
        return span

    def _span_opened_by(self, line: Event, span_id: str, kind: str) -> _Span:
        name, time = attributes.span_name(kind, line), line["ts"]
        span = _Span(
            span_id, line.get("parent_span_id"), kind, name, time, time, link=line.get("link")
        )
        span.attributes = attributes.span_attributes(line)
        if kind == "run":
            self._root = span
            span.attributes["graphlog.run"] = line["run"]
        elif kind == "graph":
            self._unsent_graphs[line["graph"]] = span
        elif kind == "compile":
            span.attributes["graphlog.cache_hit"] = False
        return span

    def _start_placeholder(self, span_id: str, time: int) -> _Span:
        """For a span whose opening line is missing from an excerpt.

        It covers the times of what it holds.
        """
        root_id = self._root.id if self._root else None
        span = _Span(
            span_id, root_id, _PLACEHOLDER, "not in this excerpt", time, time, top_level_id=span_id
        )
        span.attributes["graphlog.excerpt"] = True
        self._open[span_id] = span
        return span

    def _replace_group(self, parent_id: str, group: _Span) -> None:
        self._end_group(parent_id)
        self._open_groups[parent_id] = group
        # A group that began after its parent had ended would otherwise stay open until the process
        # exits.
        if len(self._open_groups) > _MAX_OPEN_GROUPS:
            oldest = next(iter(self._open_groups))
            self._ended_ids.add(self._open_groups[oldest].id)
            self._end_group(oldest)

    def _add_event(self, span: _Span, event: bytes) -> None:
        """When a span is full, the events that it has so far are sent at once in a child span."""
        if span.events and (
            len(span.events) >= MAX_EVENTS or span.event_bytes + len(event) > _MAX_SPAN_BYTES
        ):
            span.overflow_spans += 1
            overflow_id = _derived_id(span.id, span.overflow_spans)
            self._send(
                _Span(
                    overflow_id,
                    span.id,
                    _GROUP,
                    "earlier events",
                    span.start,
                    span.end,
                    events=span.events,
                )
            )
            span.events, span.event_bytes = [], 0
        span.events.append(event)
        span.event_bytes += len(event)

    def _count_verdict(self, line: Event) -> None:
        """A verdict lies in the copy step's span, and is also counted on the span of its node's
        graph.
        """
        if (verdict := verdict_of(line)) and (
            graph := self._unsent_graphs.get(line.get("graph", ""))
        ):
            name = f"graphlog.verdict.{verdict[:100]}"
            count = graph.attributes.get(name, 0)
            graph.attributes[name] = count + 1 if isinstance(count, int) else 1

    def _mark_cache_result(self, span: _Span | None, line: Event) -> None:
        """Marks the span and its ancestors below the run."""
        is_hit = line["event"] == "cache.hit"
        for _ in self._open:  # bounded, because the parents in a damaged log may form a cycle
            if span is None or span is self._root:
                return
            span.attributes[f"graphlog.cache.{line['cache'][:100]}"] = (
                "hit" if is_hit else line["reason"]
            )
            if is_hit:
                span.attributes["graphlog.cache_hit"] = True
            span = self._open.get(span.parent_id or "")

    def _close(self, span: _Span, line: Event) -> None:
        if span.kind == _PLACEHOLDER:
            span.name = attributes.span_name(_KIND_CLOSED_BY[line["event"]], line)
        span.attributes |= attributes.span_attributes(line)
        span.error = line.get("error")
        if span is self._root:
            return self._end_all(clean_exit=True)
        self._end(span)
        if span.top_level_id == span.id:
            # A graph gets no verdicts once its compile is over. A joint graph outside any compile
            # is the exception.
            copy_step_follows = span.kind == "graph" and line.get("purpose") == "joint"
            for graph in list(self._awaiting_verdicts.values()):
                if graph.top_level_id not in self._open and not (
                    copy_step_follows and graph.top_level_id == span.id
                ):
                    self._send_graph(graph)

    def _end_group(self, parent_id: str) -> None:
        if (group := self._open_groups.pop(parent_id, None)) and group.id in self._open:
            self._end(group)

    def _end(self, span: _Span) -> None:
        self._end_group(span.id)
        if self._open.pop(span.id, None) is None:  # a damaged log may make a span its own ancestor
            return
        if self._replay:
            self._ended_ids.add(span.id)
        self._add_to_parent(span)
        if span.kind == "graph":
            self._awaiting_verdicts[span.id] = span
            if len(self._awaiting_verdicts) > _MAX_GRAPHS_AWAITING_VERDICTS:
                self._send_graph(next(iter(self._awaiting_verdicts.values())))
        elif not (self._summary and span.kind == _GROUP):
            self._send(span)

    def _add_to_parent(self, span: _Span) -> None:
        parent = self._open.get(span.parent_id or "") or self._root
        if not parent or parent is span:
            return
        if parent.id == span.parent_id and (parent.kind == _PLACEHOLDER or span.kind == _GROUP):
            parent.end = max(parent.end, span.end)
        # Inductor's own patterns are no part of the user's totals.
        if parent.is_pattern or not span.is_pattern:
            for key, count in span.counts.items():
                parent.counts[key] = parent.counts.get(key, 0) + count

    def _end_all(self, *, clean_exit: bool) -> None:
        root, killed = self._root, self._root is not None and not clean_exit
        for span in reversed([span for span in self._open.values() if span is not root]):
            if span.id in self._open:
                self._end_unfinished(span, killed)
        for graph in list(self._awaiting_verdicts.values()):
            self._send_graph(graph)
        if root and root.id in self._open:
            if clean_exit:
                self._end(root)
                self._ended_ids.clear()
            else:
                self._end_unfinished(root, killed)
        self._end_continuation()

    def _end_unfinished(self, span: _Span, killed: bool) -> None:
        if span.kind not in (_GROUP, _PLACEHOLDER):
            span.attributes["graphlog.unfinished"] = True
            if killed:
                self.unfinished_count += 1
                span.end, span.error = (
                    self._last_time,
                    "the log ends here: the process was killed, or is still running",
                )
        self._end(span)

    def _send_graph(self, graph: _Span) -> None:
        del self._awaiting_verdicts[graph.id]
        self._unsent_graphs.pop(str(graph.attributes.get("graphlog.graph")), None)
        self._send(graph)

    def _send(self, span: _Span) -> None:
        """Events may fill half of the process's part. The rest is for the spans around them."""
        whole = self._encoded(span, self._trace_id)
        names_others = span is self._root and self.continuations
        if self._sent + len(whole.data) <= self._part // 2 and not names_others:
            return self._send_in_shared_trace(whole)
        is_kept = span is self._root or (span.kind != _GROUP and self._sent < self._part * 0.9)
        if not is_kept:
            self._send_in_continuation(span, link_to=span.parent_id)
            return None
        if span.events:
            events = _Span(
                _derived_id(span.id, "events"), None, _GROUP, span.name, span.start, span.end
            )
            trace_id = self._send_in_continuation(replace(events, events=span.events), span.id)
            span.attributes["graphlog.events_in"] = trace_id
        if span is self._root and self.continuations:
            span.attributes["graphlog.continued_in"] = [c.trace_id for c in self.continuations]
        self._send_in_shared_trace(self._encoded(replace(span, events=[]), self._trace_id))

    def _send_in_shared_trace(self, span: EncodedSpan) -> None:
        self._sent += len(span.data)
        self._deliver(span)

    def _send_in_continuation(self, span: _Span, link_to: str | None) -> str:
        """Returns the id of the trace that took it."""
        trace = self.continuations[-1] if self.continuations else None
        if trace is None or trace.size + 2 * _MAX_SPAN_BYTES > MAX_TRACE_BYTES:
            self._end_continuation()
            trace = Continuation(f"{self._process} {len(self.continuations)}", span.start, span.end)
            self.continuations.append(trace)
        moved = replace(span, parent_id=trace.root_id, link=self._link(link_to))
        encoded = self._encoded(moved, trace.trace_id)
        trace.size += len(encoded.data)
        trace.start, trace.end = min(trace.start, span.start), max(trace.end, span.end)
        self._deliver(encoded)
        return trace.trace_id

    def _end_continuation(self) -> None:
        """Sends the root span of the latest further trace, which then takes no more."""
        if self.continuations and (trace := self.continuations[-1]).size < MAX_TRACE_BYTES:
            root = _Span(
                trace.root_id, None, "run", "graphlog run, continued", trace.start, trace.end
            )
            root.link = self._link(self._root.id if self._root else None)
            trace.size = MAX_TRACE_BYTES
            self._deliver(self._encoded(root, trace.trace_id))

    def _link(self, span_id: str | None) -> str | None:
        return span_id and f"00-{self._trace_id}-{span_id}-01"

    def _encoded(self, span: _Span, trace_id: str) -> EncodedSpan:
        counts = attributes.count_attributes(span.counts)
        data = encoding.encode_span(
            name=span.name,
            trace_id=trace_id,
            span_id=span.id,
            parent_id=span.parent_id,
            times=(span.start, span.end),
            attributes=span.attributes | counts | {"graphlog.rank": self._rank},
            events=span.events,
            error=span.error,
            link=span.link,
            trace_state=self._trace_state,
        )
        return EncodedSpan(self._resource, data, len(span.events), span.kind == _GROUP)
