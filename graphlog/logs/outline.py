"""A compile without its nodes, which is all that most questions about a run need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from graphlog.format.attributions import COMPUTING
from graphlog.format.events import KINDS, Event, verdict_of
from graphlog.format.graph_purposes import is_pattern

_CREATED = ("seq_nr.assigned", "node.created")
_CONTEXT = {name for name, kind in KINDS.items() if kind.artifact in ("annotation", "passes")}
_CONTEXT -= {"source.seen", "code.generated", "peak.predicted"}
_TRACED_WHOLE = ("make_fx", "inference", "export")  # PyTorch runs no copy step on these


class Lines(NamedTuple):
    """What some lines about nodes have in common."""

    event: str
    graph: str  # for a verdict, the joint graph
    purpose: str | None
    source: str | None
    verdict: str | None
    computes: bool
    has_role: bool
    is_backward: bool  # by PyTorch's tag, or because an autograd node was running


class TracedGraph(NamedTuple):
    """A joint, make_fx, inference or export graph, together with its subgraphs."""

    id: str
    is_complete: bool
    has_nodes: bool
    # It has backward nodes, and no probe said which forward code any of them belongs to.
    lacks_owners: bool


@dataclass
class Outline:
    context: list[Event] = field(default_factory=list)  # the events that are not about a node
    _counts: Counter[tuple[object, ...]] = field(default_factory=Counter)

    def add(self, events: list[Event]) -> None:
        self.context += [e for e in events if "node" not in e and e["event"] in _CONTEXT]
        self._counts.update([_in_common(event) for event in events if "node" in event])

    def with_events(self, events: list[Event]) -> Outline:
        more = Outline(list(self.context), self._counts.copy())
        more.add(events)
        return more

    def lines(self) -> Iterator[tuple[Lines, int]]:
        return ((Lines._make(key), count) for key, count in self._counts.items())

    def events(self, name: str) -> list[Event]:
        return [event for event in self.context if event["event"] == name]

    def last(self, name: str) -> Event:
        """Empty if it has no such event."""
        return next(reversed(self.events(name)), Event())

    def graphs(self) -> Iterator[TracedGraph]:
        verdicts: dict[str, Counter[Lines]] = {}
        created: dict[str, Counter[Lines]] = {}
        for lines, count in self.lines():
            if (lines.verdict or lines.event in _CREATED) and not is_pattern(lines.purpose):
                by_graph = verdicts if lines.verdict else created
                by_graph.setdefault(lines.graph, Counter())[lines] = count
        copied: Counter[str] = Counter()
        for event in self.events("copy.started"):
            copied[event["joint"]] += event["node_count"]
        finished = {event["graph"]: event for event in self.events("graph.finished")}
        purposes = {
            e["graph"]: e["purpose"] for e in (*self.events("graph.started"), *finished.values())
        }
        for graph in dict.fromkeys([*purposes, *verdicts]):
            end, purpose = finished.get(graph, {}), purposes.get(graph)
            if "error" in end:
                continue
            if graph in verdicts or purpose == "joint":
                own = verdicts.get(graph, Counter())
                is_complete = graph in copied and own.total() == copied[graph]
                yield _traced(graph, is_complete, own or created.get(graph, ()))
            elif purpose == "make_fx" or (end and purpose in _TRACED_WHOLE):
                # Export adds nodes after the trace has ended, so there can be more than it counted.
                is_complete = (
                    bool(end) and created.get(graph, Counter()).total() >= end["node_count"]
                )
                members = (graph, *end.get("subgraphs", {}).values())
                yield _traced(
                    graph, is_complete, [k for each in members for k in created.get(each, ())]
                )


def _in_common(event: Event) -> tuple[object, ...]:
    """The fields of `Lines`. A plain tuple is quicker to make."""
    verdict = verdict_of(event)
    is_live = "dead" not in event
    # A graph that is compiled while a compiled backward runs is not a trace of that backward.
    in_backward = "grad_fn" in event and (verdict or event["grad_fn"] != "CompiledFunctionBackward")
    return (
        event["event"],
        (verdict and event.get("joint")) or event.get("graph"),
        event.get("purpose"),
        event.get("source"),
        verdict,
        event.get("op") in COMPUTING,
        is_live and "role" in event,
        is_live and bool(in_backward or event.get("tag") == "is_backward"),
    )


def _traced(graph: str, is_complete: bool, lines: Iterable[Lines]) -> TracedGraph:
    computing = [each for each in lines if each.computes]
    has_backward = any(each.is_backward for each in computing)
    lacks_owners = has_backward and not any(each.has_role for each in computing)
    return TracedGraph(graph, is_complete, bool(computing), lacks_owners)
