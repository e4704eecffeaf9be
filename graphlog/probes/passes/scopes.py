"""The passes under way. Whatever changed in a graph since it was last compared is the work of the innermost one."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphlog import hub, spans
from graphlog.attributions import count_labels, sources_of
from graphlog.events import Event
from graphlog.notices import describe
from graphlog.probes.graphs import Traced, with_subgraphs
from graphlog.probes.passes import shadows
from graphlog.probes.passes.changes import Comparison
from graphlog.probes.places import source_seen
from graphlog.values import clean_text


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: list[Scope] = []


thread = _Thread()


def graphs_in(value: object, depth: int = 2) -> Iterator[Any]:
    """The graphs and graph modules in an argument or a result."""
    if isinstance(value, torch.fx.GraphModule | torch.fx.Graph):
        yield value
    elif isinstance(value, torch.export.ExportedProgram):
        yield value.graph_module
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from graphs_in(item, depth - 1)


def _with_subgraphs(holder: Any) -> list[tuple[str, Any]]:
    if isinstance(holder, torch.fx.Graph):
        module = holder.owning_module
        if module is None or module.graph is not holder:
            return [("", holder)]
        holder = module
    return list(with_subgraphs(holder))


def note_trace(graph: Any, traced: Traced) -> None:
    """A pass may rebuild a graph from one that it traced itself, which must then live until the pass ends."""
    if thread.open and thread.open[-1].keeps_traces and traced.parent is None:
        thread.open[-1].traces.append((graph, traced.purpose))


def catch_up(holders: Iterable[Any]) -> None:
    """Tells of what was done to graphs up to now, as the work of the pass that is under way, if any."""
    scope = thread.open[-1] if thread.open else Scope("unknown", "unknown")
    for holder in holders:
        scope.compare(holder)


def reach(stage: str, holder: Any, users_pass: str | None = None) -> None:
    """Counts the labels in a graph that has just been compared."""
    held = [shadows.of_graph(graph) for _, graph in _with_subgraphs(holder)]
    if traced := held[0].traced:
        customs = [record.place.get("custom") for shadow in held for record in shadow.records.values()]
        event = traced.fields | {"event": "stage.reached", "compile_stage": stage, "node_count": len(customs)}
        event["labelled"] = count_labels(customs)
        if users_pass:
            event["pass"] = users_pass
        hub.emit([hub.in_compile(event)], spans.current.span, "passes")


def _quotes(events: list[Event]) -> list[Event]:
    """The lines that were lost. A backward is compiled long after the trace quoted them, and is read on its own."""
    places = [place for event in events if "lost" in event for place in sources_of(event)]
    lines = dict.fromkeys((place["file"], place["line"]) for place in places if "line" in place)
    return [hub.in_compile(seen) for file, line in lines if (seen := source_seen(file, line))]


class Scope:
    """One run of a pass, or of a stage that is made of passes."""

    def __init__(self, name: str, stage: str, function: str | None = None, owner: object = None) -> None:
        self.name, self.stage, self.owner = clean_text(name), stage, owner
        self.context = hub.in_compile({"pass": self.name, "compile_stage": stage})
        if function:
            self.context["pass_function"] = clean_text(function)
        self.keeps_traces = stage in ("user", "export", "run_decompositions")
        self.holders: list[Any] = []
        self.sources: list[Any] = []  # the graphs as they were at the start, which a pass may swap for others
        self.traces: list[tuple[Any, str]] = []
        self.counts: Counter[str] = Counter()

    def enter(self, holders: Iterable[Any]) -> Scope:
        self.holders = list(holders)
        catch_up(self.holders)
        self.sources = [graph for holder in self.holders for _, graph in _with_subgraphs(holder)]
        thread.open.append(self)
        return self

    def compare(self, holder: Any, purpose: str | None = None) -> None:
        """`purpose` names the graph if it is new."""
        sources = [*self.sources, *(graph for graph, _ in self.traces)]
        for path, graph in _with_subgraphs(holder):
            name = "subgraph" if path else purpose
            self.emit(Comparison(graph, self.context, sources).events(name, clean_text(path)))

    def emit(self, events: list[Event]) -> None:
        if events:
            hub.emit(_quotes(events), spans.current.span)
            self.counts.update(event["event"] for event in events)
            hub.emit(events, spans.current.span, "passes")

    def leave(self, results: Iterable[tuple[Any, str | None]] = (), error: BaseException | None = None) -> None:
        """`results` are the graphs to compare, each with its purpose."""
        if self in thread.open:
            del thread.open[thread.open.index(self) :]
        try:
            for holder, purpose in results:
                self.compare(holder, purpose)
        finally:
            self.holders, self.sources, self.traces = [], [], []
            event = self.context | {"event": "pass.ran", "counts": dict(self.counts)}
            if error:
                event["error"] = clean_text(describe(error))
            hub.emit([event], spans.current.span, "passes")

    def leave_in_place(self, error: BaseException | None = None) -> None:
        self.leave([(holder, None) for holder in self.holders], error)
