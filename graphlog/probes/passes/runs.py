"""The passes under way.

Whatever changed in a graph since it was last compared is the work of the innermost one.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from graphlog.format.attributions import count_labels, sources_of
from graphlog.format.events import Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.passes import snapshots
from graphlog.probes.passes.changes import Comparison
from graphlog.probes.patching.guard import error_fields
from graphlog.probes.tracing.graphs import with_subgraphs
from graphlog.probes.tracing.places import source_seen
from graphlog.probes.tracing.state import GraphState
from graphlog.recording import dispatcher, spans


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.stack: list[PassRun] = []
        # The name of the pass that a GraphTransformObserver is about to run, and whether it is the
        # user's.
        self.next_function: tuple[str, bool] | None = None


under_way = _UnderWay()


def graphs_in(value: object, depth: int = 2) -> Iterator[Any]:
    """The graphs and graph modules in an argument or a result."""
    if isinstance(value, torch.fx.GraphModule | torch.fx.Graph):
        yield value
    elif isinstance(value, torch.export.ExportedProgram):
        yield value.graph_module
    elif isinstance(value, list | tuple) and depth:
        for item in value:
            yield from graphs_in(item, depth - 1)


def _with_subgraphs(root: Any) -> list[tuple[str, Any]]:
    if isinstance(root, torch.fx.Graph):
        module = root.owning_module
        if module is None or module.graph is not root:
            return [("", root)]
        root = module
    return list(with_subgraphs(root))


def note_trace(graph: Any, traced: GraphState) -> None:
    """A pass may rebuild a graph from one that it traced itself, which must then live until the
    pass ends.
    """
    if under_way.stack and under_way.stack[-1].keeps_traced_graphs and traced.parent is None:
        under_way.stack[-1].traces.append((graph, traced.purpose))


def compare_now(roots: Iterable[Any]) -> None:
    """Reports what has been done to these graphs so far, as the work of the pass that is under way,
    if any.
    """
    run = under_way.stack[-1] if under_way.stack else PassRun("unknown", "unknown")
    for root in roots:
        run.compare(root)


def report_stage(stage: str, root: Any, users_pass: str | None = None) -> None:
    """Counts the labels in a graph that has just been compared."""
    compared = [snapshots.of_graph(graph) for _, graph in _with_subgraphs(root)]
    if graph := compared[0].state:
        customs = [
            node.place.get("custom") for snapshot in compared for node in snapshot.nodes.values()
        ]
        event = graph.fields | {
            "event": "stage.reached",
            "compile_stage": stage,
            "node_count": len(customs),
        }
        event["labelled"] = count_labels(customs)
        if users_pass:
            event["pass"] = users_pass
        dispatcher.emit([dispatcher.with_compile_id(event)], spans.current.span, "passes")


def _quotes(events: list[Event]) -> list[Event]:
    """Quotes the source lines that nodes have lost.

    A backward is compiled, and read, apart from its trace.
    """
    places = [place for event in events if "lost" in event for place in sources_of(event)]
    lines = dict.fromkeys((place["file"], place["line"]) for place in places if "line" in place)
    return [
        dispatcher.with_compile_id(seen)
        for file, line in lines
        if (seen := source_seen(file, line))
    ]


class PassRun:
    """One run of a pass, or of a stage that is made of passes.

    A root is a Graph or a GraphModule that it works on.
    """

    def __init__(
        self, name: str, stage: str, function: str | None = None, observer: object = None
    ) -> None:
        self.name, self.stage, self.observer = sanitize_text(name), stage, observer
        self.context = dispatcher.with_compile_id({"pass": self.name, "compile_stage": stage})
        if function:
            self.context["pass_function"] = sanitize_text(function)
        self.keeps_traced_graphs = stage in ("user", "export", "run_decompositions")
        self.roots: list[Any] = []
        # The graphs as they were at the start, which a pass may swap for others.
        self.sources: list[Any] = []
        self.traces: list[tuple[Any, str]] = []
        self.counts: Counter[str] = Counter()

    def enter(self, roots: Iterable[Any]) -> PassRun:
        self.roots = list(roots)
        compare_now(self.roots)
        self.sources = [graph for root in self.roots for _, graph in _with_subgraphs(root)]
        under_way.stack.append(self)
        return self

    def compare(self, root: Any, purpose: str | None = None) -> None:
        """If the graph is new, it gets `purpose`."""
        sources = [*self.sources, *(graph for graph, _ in self.traces)]
        for path, graph in _with_subgraphs(root):
            name = "subgraph" if path else purpose
            self.emit(Comparison(graph, self.context, sources).events(name, sanitize_text(path)))

    def emit(self, events: list[Event]) -> None:
        if events:
            dispatcher.emit(_quotes(events), spans.current.span)
            self.counts.update(event["event"] for event in events)
            dispatcher.emit(events, spans.current.span, "passes")

    def leave(
        self, results: Iterable[tuple[Any, str | None]] = (), error: BaseException | None = None
    ) -> None:
        """`results` are the graphs to compare, each with its purpose."""
        if self in under_way.stack:
            del under_way.stack[under_way.stack.index(self) :]
        try:
            for root, purpose in results:
                self.compare(root, purpose)
        finally:
            self.roots, self.sources, self.traces = [], [], []
            event = self.context | {"event": "pass.ran", "counts": dict(self.counts)}
            dispatcher.emit([event | error_fields(error)], spans.current.span, "passes")

    def fail(self, error: BaseException) -> None:
        self.leave((), error)

    def leave_in_place(self, error: BaseException | None = None) -> None:
        self.leave([(root, None) for root in self.roots], error)
