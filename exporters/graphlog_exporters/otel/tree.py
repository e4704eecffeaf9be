"""Turns one process's lines into spans, and hands each over as soon as it is complete.

The lines already say which span they are in (see graphlog/spans.py), so a live run and its replay give the
same trace.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphlog.events import KINDS, Event, verdict_of
from graphlog.spans import MAX_EVENTS, trace_id_of
from graphlog_exporters.otel import describe, wire

_MAX_SPAN_BYTES = 2**20
_MAX_HELD_GRAPHS = 1024
_MAX_OPEN_GROUPS = 256
_GROUP, _UNKNOWN = "group", "unknown"
_OPENS = {name: name.removesuffix(".started") for name in KINDS if name.endswith(".started")}
_CLOSES = {f"{kind}.finished": kind for kind in _OPENS.values()}


@dataclass(eq=False, slots=True)
class _Span:
    id: str
    parent_id: str | None
    kind: str
    name: str
    start: int
    end: int
    attributes: dict[str, object] = field(default_factory=dict)
    top: str = ""  # the outermost span below the run that holds it
    events: list[bytes] = field(default_factory=list)
    size: int = 0
    sequels: int = 0
    counts: describe.Counts = field(default_factory=dict)
    error: str | None = None
    link: str | None = None


def _derived_id(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class Tree:
    """`stored` is for a log that was read back: it may lack the lines that open spans, and may get findings."""

    def __init__(self, deliver: Callable[[wire.Parcel], None], *, summary: bool, stored: bool = False) -> None:
        self.trace_id = ""
        self.unfinished = 0
        self._deliver, self._summary, self._stored = deliver, summary, stored
        self._resource = b""
        self._trace_state = ""
        self._rank = self._last = self._made = 0
        self._root: _Span | None = None
        self._open: dict[str, _Span] = {}
        self._groups: dict[str, _Span] = {}  # the open one under each parent
        self._graphs: dict[str, _Span] = {}  # by graph id, until they are sent
        self._held: dict[str, _Span] = {}  # finished graphs: their verdicts come later, in the copy step
        self._sent: set[str] = set()  # ids that a later line may still name
        self._places: dict[str, tuple[str, int]] = {}  # only if stored: each graph's span and last time

    def add(self, line: Event) -> None:
        name, time = line["event"], line["ts"]
        if not self._resource:
            self._begin(line)
        span_id = line.get("span_id") or _derived_id(line["run"], line["rank"], line["pid"])
        span = self._open.get(span_id) or self._start(span_id, line)
        if time > span.end:
            span.end = time
            self._last = max(time, self._last)
        if not self._summary:
            self._attach(span, wire.event(line))
        key = (name, line.get("source"), line.get("reason")) if name in KINDS else describe.UNDECLARED
        span.counts[key] = span.counts.get(key, 0) + 1
        if "joint" in line and verdict_of(line) and (graph := self._graphs.get(line.get("graph", ""))):
            self._count_verdict(graph, line)
        if self._stored and "graph" in line and (line["graph"] not in self._places or name == "graph.finished"):
            self._places[line["graph"]] = (span.kind == _GROUP and span.parent_id) or span.id, time
        if name in _CLOSES:
            if span.kind in (_CLOSES[name], _UNKNOWN) and "span_id" in line:
                self._close(span, line)
        elif name in ("cache.hit", "cache.missed"):
            self._note_cache(span, line)

    def _begin(self, line: Event) -> None:
        self._resource = wire.resource(describe.of_process(line))
        self.trace_id = line.get("trace_id") or trace_id_of(line["run"])
        self._trace_state, self._rank = line.get("trace_state", ""), line["rank"]

    def _start(self, span_id: str, line: Event) -> _Span:
        time, parent_id, kind = line["ts"], line.get("parent_span_id"), _OPENS.get(line["event"])
        self._last = max(time, self._last)
        if span_id in self._sent:  # an id must not be used twice
            if (late := self._groups.get(span_id)) and late.name == "late events":
                return late
            self._made += 1
            span = _Span(_derived_id(span_id, "late", self._made), span_id, _GROUP, "late events", time, time)
        elif kind and (parent_id or kind == "run"):
            span = _Span(span_id, parent_id, kind, describe.span_name(kind, line), time, time, describe.of_edge(line))
            span.link = line.get("link")
            if kind == "run":
                self._root = span
                span.attributes["graphlog.run"] = line["run"]
            elif kind == "graph":
                self._graphs[line["graph"]] = span
            elif kind == "compile":
                span.attributes["graphlog.cache_hit"] = False
        elif parent_id:
            span = _Span(span_id, parent_id, _GROUP, describe.group_name(line), time, time)
            fields: Mapping[str, Any] = line
            names = ("compile_id", "graph", "purpose", "module", "module_class") if "node" in line else ()
            span.attributes = {f"graphlog.{name}": fields[name] for name in names if fields.get(name)}
        else:
            return self._stand_in(span_id, time)
        parent = self._open.get(span.parent_id or "")
        if self._stored and kind != "run" and span.parent_id and not parent and span.parent_id not in self._sent:
            parent = self._stand_in(span.parent_id, time)
        span.top = parent.top if parent and parent is not self._root else span.id
        if span.kind == _GROUP and span.parent_id:
            self._end_group(span.parent_id)
            self._groups[span.parent_id] = span
            if len(self._groups) > _MAX_OPEN_GROUPS:  # nothing else ends a group that came after its parent's end
                oldest = next(iter(self._groups))
                self._sent.add(self._groups[oldest].id)
                self._end_group(oldest)
        self._open[span.id] = span
        return span

    def _stand_in(self, span_id: str, time: int) -> _Span:
        """For a span that an excerpt names but does not open. Its times are those of what it holds."""
        root = self._root.id if self._root else None
        span = self._open[span_id] = _Span(span_id, root, _UNKNOWN, "not in this excerpt", time, time, top=span_id)
        span.attributes["graphlog.excerpt"] = True
        return span

    def _attach(self, span: _Span, event: bytes) -> None:
        """What a span has no room for goes ahead of it, in a child."""
        if span.events and (len(span.events) >= MAX_EVENTS or span.size + len(event) > _MAX_SPAN_BYTES):
            span.sequels += 1
            part = _Span(_derived_id(span.id, span.sequels), span.id, _GROUP, "earlier events", span.start, span.end)
            part.events, span.events, span.size = span.events, [], 0
            self._send(part)
        span.events.append(event)
        span.size += len(event)

    def _count_verdict(self, graph: _Span, line: Event) -> None:
        name = f"graphlog.verdict.{str(verdict_of(line))[:100]}"
        count = graph.attributes.get(name, 0)
        graph.attributes[name] = count + 1 if isinstance(count, int) else 1

    def _note_cache(self, span: _Span | None, line: Event) -> None:
        is_hit = line["event"] == "cache.hit"
        for _ in self._open:  # a bound, since a damaged log may hold a cycle
            if span is None or span is self._root:
                return
            span.attributes[f"graphlog.cache.{line['cache'][:100]}"] = "hit" if is_hit else line["reason"]
            if is_hit:
                span.attributes["graphlog.cache_hit"] = True
            span = self._open.get(span.parent_id or "")

    def _close(self, span: _Span, line: Event) -> None:
        if span.kind == _UNKNOWN:
            span.name = describe.span_name(_CLOSES[line["event"]], line)
        span.attributes |= describe.of_edge(line)
        span.error = line.get("error")
        if span is self._root:
            return self._end_all(clean_exit=True)
        self._end(span)
        if span.top == span.id:
            awaits_copy = span.kind == "graph" and line.get("purpose") == "joint"
            for graph in [graph for graph in self._held.values() if graph.top not in self._open]:
                if not (awaits_copy and graph.top == span.id):
                    self._release(graph)

    def _end_group(self, parent_id: str) -> None:
        if (group := self._groups.pop(parent_id, None)) and group.id in self._open:
            self._end(group)

    def _end(self, span: _Span) -> None:
        self._end_group(span.id)
        if self._open.pop(span.id, None) is None:  # a damaged log may make a span its own ancestor
            return
        if self._stored:
            self._sent.add(span.id)
        parent = self._open.get(span.parent_id or "") or self._root
        if parent and parent is not span:
            if parent.id == span.parent_id and (parent.kind == _UNKNOWN or span.kind == _GROUP):
                parent.end = max(parent.end, span.end)
            # Inductor traces its own patterns under the same hooks; they are no part of the user's totals.
            if (
                span.attributes.get("graphlog.purpose") != "pattern"
                or parent.attributes.get("graphlog.purpose") == "pattern"
            ):
                for key, count in span.counts.items():
                    parent.counts[key] = parent.counts.get(key, 0) + count
        if span.kind == "graph":
            self._held[span.id] = span
            if len(self._held) > _MAX_HELD_GRAPHS:
                self._release(next(iter(self._held.values())))
        elif not (self._summary and span.kind == _GROUP):
            self._send(span)

    def _release(self, graph: _Span) -> None:
        del self._held[graph.id]
        self._graphs.pop(str(graph.attributes.get("graphlog.graph")), None)
        self._send(graph)

    def _send(self, span: _Span) -> None:
        encoded = wire.span(
            name=span.name,
            trace_id=self.trace_id,
            span_id=span.id,
            parent_id=span.parent_id,
            times=(span.start, span.end),
            attributes=span.attributes | describe.of_counts(span.counts) | {"graphlog.rank": self._rank},
            events=span.events,
            error=span.error,
            link=span.link,
            trace_state=self._trace_state,
        )
        self._deliver(wire.Parcel(self._resource, encoded, len(span.events), span.kind == _GROUP))

    def finish(self) -> None:
        """Ends the spans that are still open, as a killed process leaves them, at the time of its last line."""
        self._end_all(clean_exit=False)

    def _end_all(self, *, clean_exit: bool) -> None:
        root, killed = self._root, self._root is not None and not clean_exit
        for span in reversed([span for span in self._open.values() if span is not root]):
            if span.id in self._open:
                self._end_unfinished(span, killed)
        for graph in list(self._held.values()):
            self._release(graph)
        if root and root.id in self._open:
            if clean_exit:
                self._end(root)
                self._sent.clear()
            else:
                self._end_unfinished(root, killed)

    def _end_unfinished(self, span: _Span, killed: bool) -> None:
        if span.kind not in (_GROUP, _UNKNOWN):
            span.attributes["graphlog.unfinished"] = True
            if killed:
                self.unfinished += 1
                span.end, span.error = self._last, "the log ends here: the process was killed, or is still running"
        self._end(span)

    def add_findings(self, graph: str, findings: Sequence[Mapping[str, Any]]) -> None:
        """Up to `MAX_EVENTS` findings about one graph become a `check` span under it."""
        parent_id, time = self._places.get(graph) or (self._root.id if self._root else None, self._last)
        self._made += 1
        span = _Span(_derived_id(parent_id, graph, self._made), parent_id, "check", f"check {graph}", time, time)
        rules = [found["rule"] for found in findings]
        span.attributes = {"graphlog.graph": graph} | {f"graphlog.finding.{rule}": rules.count(rule) for rule in rules}
        span.error = next((found["message"] for found in findings if found["severity"] == "error"), None)
        for found in () if self._summary else findings:
            self._attach(span, wire.event({"event": "check.finding", "ts": time, **found}))
        self._send(span)
