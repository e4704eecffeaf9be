"""Rebuilds graphs from events, one compile or stand-alone trace at a time, so that memory follows the largest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from graphlog.events import KINDS, Event, verdict_of

_MADE = frozenset({"seq_nr.assigned", "node.created"})
_OPENERS = frozenset({"compile.started", "phase.started", "graph.started", "copy.started"})
_CLOSERS = frozenset({"compile.finished", "phase.finished", "graph.finished", "copy.finished"})
COMPUTING = frozenset({"call_function", "call_method", "call_module"})
_MAY_NEVER_FINISH = ("dynamo", "compiled_autograd", "other")


class Process(NamedTuple):
    run: str
    rank: int
    pid: int

    @classmethod
    def of(cls, event: Event) -> Process:
        return cls(event["run"], event["rank"], event["pid"])


class Node:
    """Everything that the log says about one node. In an excerpt, any part can be missing."""

    __slots__ = ("changes", "graph", "made", "name", "others", "verdict")

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.graph = graph
        self.made: Event | None = None
        self.verdict: Event | None = None  # of the last copy step that saw it
        self.others: tuple[Event, ...] = ()
        self.changes: tuple[Event, ...] = ()  # its events of the `passes` artifact, in order

    def other(self, name: str) -> Event | None:
        """Its last event of that name, among those that are neither its making nor its verdict."""
        for event in self.others[::-1]:
            if event["event"] == name:
                return event
        return None

    @property
    def now(self) -> Event:
        """The line that shows it as it was when tracing, copying and repair were done, or as a pass made it."""
        repaired = self.other("meta.repaired") if self.others else None
        return repaired or self.verdict or self.made or (self.others or self.changes)[0]

    @property
    def last(self) -> Event:
        """The line that shows it after every pass."""
        return self.changes[-1] if self.changes else self.now


@dataclass(eq=False)
class Graph:
    id: str
    purpose: str
    compile_id: str | None
    nodes: dict[str, Node] = field(default_factory=dict)
    started: Event | None = None
    finished: Event | None = None
    root: str | None = None  # the joint or make_fx graph that holds it in the end; its own id for such a graph
    path: str = ""  # where in that module
    leaks: list[Event] = field(default_factory=list)
    renamed: dict[str, Node] = field(default_factory=dict)  # by the later name; `nodes` goes by the first

    @cached_property
    def forward_by_seq_nr(self) -> dict[int, list[Node]]:
        """The nodes that PyTorch took for forward ones or, without a copy step, that are, in order and by number."""
        nodes: dict[int, list[Node]] = {}
        for node in self.nodes.values():
            event = node.verdict or node.now
            if "seq_nr" in event and (event.get("tag") != "is_backward" if node.verdict else "role" not in event):
                nodes.setdefault(event["seq_nr"], []).append(node)
        return nodes


@dataclass(eq=False)
class Unit:
    """One outermost compile, lazily compiled backward or stand-alone trace, of one process."""

    process: Process
    compile_id: str | None = None
    graphs: dict[str, Graph] = field(default_factory=dict)
    context: list[Event] = field(default_factory=list)  # the declared events that are about no node
    sources: dict[tuple[str, int], str] = field(default_factory=dict)
    open_spans: int = 0

    def add(self, event: Event) -> None:
        name = event["event"]
        if name not in KINDS:
            return
        if "node" in event and "graph" in event:
            graph = self.graphs.get(event["graph"]) or self._new_graph(event)
            node = graph.nodes.get(event["node"])
            if name == "meta.changed" and (earlier := self.node(graph.id, event.get("old_name"))):
                node = graph.renamed[event["node"]] = earlier
            elif graph.renamed and name not in _MADE:
                node = graph.renamed.get(event["node"], node)
            if node is None:
                node = graph.nodes[event["node"]] = Node(event["node"], graph)
            if event["artifact"] == "passes":
                node.changes += (event,)
                if not graph.root:
                    graph.path = event.get("subgraph", graph.path)
            elif name in _MADE:
                node.made = event
            elif verdict_of(event):
                node.verdict = event
                graph.root, graph.path = event.get("joint", graph.id), event.get("subgraph", "")
            else:
                node.others += (event,)
        elif name == "source.seen":
            self.sources[event["file"], event["line"]] = event["text"]
        elif event["artifact"] != "grad_fn" and name != "torch.log":
            self.context.append(event)
            if name in ("graph.started", "graph.finished", "state.leaked"):
                self._add_to_graph(self.graphs.get(event["graph"]) or self._new_graph(event), event)

    def _add_to_graph(self, graph: Graph, event: Event) -> None:
        if event["event"] == "state.leaked":
            graph.leaks.append(event)
            return
        graph.purpose = event["purpose"]
        if event["event"] == "graph.started":
            graph.started = event
            return
        graph.finished = event
        if graph.purpose in ("make_fx", "inference", "export") and "error" not in event:
            graph.root = graph.id
            for path, held in event.get("subgraphs", {}).items():
                if held in self.graphs:
                    self.graphs[held].root, self.graphs[held].path = graph.id, path

    def _new_graph(self, event: Event) -> Graph:
        graph = self.graphs[event["graph"]] = Graph(event["graph"], event.get("purpose", ""), event.get("compile_id"))
        return graph

    def node(self, graph: str | None, name: str | None) -> Node | None:
        found = self.graphs.get(graph or "")
        return (found.nodes.get(name or "") or found.renamed.get(name or "")) if found else None

    def from_node(self, event: Event) -> Node | None:
        """The donor, replay node or winner that an event names."""
        return self.node(event.get("from_graph", event.get("graph")), event.get("from_node"))

    @cached_property
    def takers(self) -> dict[Node, list[Node]]:
        """The nodes that the copy step copied to, by donor. Like `heirs`, it is for a unit that is complete."""
        takers: dict[Node, list[Node]] = {}
        for node in self.all_nodes():
            if node.verdict and node.verdict["event"] == "meta.copied" and (donor := self.from_node(node.verdict)):
                takers.setdefault(donor, []).append(node)
        return takers

    @cached_property
    def follows_passes(self) -> bool:
        return any(event["artifact"] == "passes" for event in self.context) or any(n.changes for n in self.all_nodes())

    @cached_property
    def heirs(self) -> dict[Node, list[Node]]:
        """The reverse of `parents`."""
        heirs: dict[Node, list[Node]] = {}
        for node in self.all_nodes():
            for parent in self.parents(node):
                heirs.setdefault(parent, []).append(node)
        return heirs

    def parents(self, node: Node) -> list[Node]:
        """The nodes that it was traced or copied from, or that it replaced."""
        made = node.made or {}
        named = [(made.get("origin_graph"), made.get("origin_node"))]
        for event in node.changes:
            if "replaced" in event:
                named = [(other.get("graph"), other.get("node")) for other in event["replaced"]] + named
            elif event["event"] == "node.copied":
                named.append((event["from_graph"], event["from_node"]))
        found = (self.node(*name) for name in named)
        return list(dict.fromkeys(parent for parent in found if parent and parent is not node))

    def all_nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs.values() for node in graph.nodes.values())

    def with_number(self, root: str, seq_nr: int) -> list[Node]:
        """The forward nodes of a joint module that could have been the donor for `seq_nr`, in PyTorch's order."""
        graphs = sorted((graph for graph in self.graphs.values() if graph.root == root), key=lambda g: g.id != root)
        return [node for graph in graphs for node in graph.forward_by_seq_nr.get(seq_nr, ())]


def units(events: Iterable[Event]) -> Iterator[Unit]:
    """The lines of several processes may be mixed, as long as each one's are in order."""
    current: dict[tuple[str, int, int], Unit] = {}
    for event in events:
        name = event["event"]
        key = (event["run"], event["rank"], event["pid"])
        unit = current.get(key)
        if unit and (name == "run.started" or (not unit.open_spans and _begins_another(unit, event))):
            yield unit
            unit = None
        if unit is None:
            if name == "run.started":  # a killed process never says that it is done
                yield from [current.pop(k) for k, other in list(current.items()) if k != key and _is_over(other)]
            unit = current[key] = Unit(Process(*key), event.get("compile_id"))
        unit.add(event)
        if name in _OPENERS or name in _CLOSERS:
            if not event.get("purpose", "").startswith(_MAY_NEVER_FINISH):
                unit.open_spans = max(0, unit.open_spans + (1 if name in _OPENERS else -1))
        elif name == "run.finished":
            yield current.pop(key)
    yield from current.values()


def _is_over(unit: Unit) -> bool:
    return not unit.open_spans and unit.compile_id is not None


def _begins_another(unit: Unit, event: Event) -> bool:
    name = event["event"]
    if name == "copy.started":
        return bool(unit.graphs) and event["joint"] not in unit.graphs
    if name in _OPENERS:
        return not (event.get("parent_graph") in unit.graphs or (unit.compile_id or "").startswith("!")) or (
            event.get("compile_id") != unit.compile_id
        )
    return "node" in event and event.get("compile_id") != unit.compile_id
