"""The nodes, graphs and compiles that a log describes. `logs.run` builds them from events."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, cast

from graphlog.format import graph_purposes
from graphlog.format.events import KINDS, Event, Labels, Owner, Place, verdict_of
from graphlog.logs import owners

_CREATED = frozenset({"seq_nr.assigned", "node.created"})
_REREAD = frozenset({"node.updated", "node.inserted", "node.removed"})
# The events about a graph that can come long after its trace, when it is repaired or read again.
LATE_EVENTS = _REREAD | {"meta.repaired", "graph.reread"}
_PLACE = frozenset(Place.__annotations__)
_INFERRED = {"module": ("module", "module_class"), "line": ("file", "line")}


class Process(NamedTuple):
    run: str
    rank: int
    pid: int

    @classmethod
    def of(cls, event: Event) -> Process:
        return cls(event["run"], event["rank"], event["pid"])


@dataclass
class Hit:
    """A hit in one of PyTorch's caches, and what is known about the code that was served."""

    event: Event
    run: str | None = None  # the run that compiled that code, if one of the logs shows it
    has_passes: bool = False  # whether that run recorded the `passes` artifact
    events: list[Event] = field(default_factory=list)  # those that stand in for it
    # How today's code differs from what was compiled. In both cases no graph is taken over.
    other_labels: OtherLabels | None = None
    was_rearranged: bool = False  # its lines or modules cannot be matched with today's


class OtherLabels(NamedTuple):
    """The first node that has other labels today than in the code that a cache served."""

    graph: str
    node: str  # empty for the labels around the compiled call
    then: Labels
    today: Labels


class Node:
    """Everything that the log says about one node. In an excerpt, any part can be missing."""

    def __init__(self, name: str, graph: Graph) -> None:
        # The one that it has once Dynamo or the user is done with it, before any watched pass.
        self.name = name
        self.graph = graph
        self.created: Event | None = None
        self.verdict: Event | None = None  # of the last copy step that saw it
        self.others: tuple[Event, ...] = ()  # its other events of the `annotation` artifact
        self.changes: tuple[Event, ...] = ()  # its events of the `passes` artifact, in order
        # The node after the last repair, or when its graph was last read again.
        self._latest: Event | None = None
        self._is_latest_final = False  # no watched pass has logged it since

    def add_late_event(self, event: Event) -> None:
        self.others += (event,)
        if event["event"] == "node.removed":
            return
        known = self.created or {}
        inferred = [name for name in known.get("inferred_fields", ()) if name in _INFERRED]
        inferred = [name for name in inferred if _INFERRED[name][1] not in event]
        if inferred:
            place = {
                key: value
                for name in inferred
                for key, value in known.items()
                if key in _INFERRED[name]
            }
            event = cast(Event, {**place, **event, "inferred_fields": inferred})
        self._latest, self._is_latest_final = (
            event,
            not self.changes or self.changes[-1]["event"] == "meta.changed",
        )

    def add_change(self, event: Event) -> None:
        self.changes += (event,)
        self._is_latest_final = False

    def add_verdict(self, event: Event) -> None:
        self.verdict = event
        if self._latest and self._latest["event"] != "meta.repaired":
            self._latest, self._is_latest_final = None, False

    def other(self, name: str) -> Event | None:
        """The last of `others` with that name."""
        for event in self.others[::-1]:
            if event["event"] == name:
                return event
        return None

    @property
    def traced(self) -> Event:
        """The node after tracing, the copy step, repair, and whatever was found when its graph was
        read again.

        It has the node's `role` and true `owner`, where it has any. For a node that a watched pass
        made, it is the node's first event.
        """
        return self._latest or self.verdict or self.created or (self.others or self.changes)[0]

    @property
    def final(self) -> Event:
        """The node after every pass.

        Where it lacks a module or line, graphlog's own stand in: see `has`.
        """
        return self.changes[-1] if self.changes and not self._is_latest_final else self.traced

    @property
    def has(self) -> Place:
        """The labels, module and line that are really in the node's `meta` in the end."""
        last = self.traced if self.final["event"] == "node.erased" else self.final
        inferred = [
            key for name in last.get("inferred_fields", ()) for key in _INFERRED.get(name, ())
        ]
        return cast(
            Place,
            {key: value for key, value in last.items() if key in _PLACE and key not in inferred},
        )

    @cached_property
    def sources(self) -> list[Node]:
        """The traced nodes whose work it does, through every pass and the partitioner.

        A traced node gives itself. The list is empty if the log does not show them all, as for a
        node that a pass added on its own account.
        """
        return owners.sources_of(self)

    @cached_property
    def owner(self) -> Owner | None:
        """The forward code that really caused it.

        If a pass made it out of several nodes, this is what their owners have in common. It is None
        for gradient accumulation, and where it cannot be shown.
        """
        return owners.common_owner(self.sources)

    @property
    def unchanged_source(self) -> Node:
        """The traced node of which it is a copy with the same attribution, or else itself."""
        is_copy = len(self.sources) == 1 and self.graph.purpose in ("forward", "backward")
        return self.sources[0] if is_copy and self.sources[0].has == self.has else self

    @cached_property
    def phase(self) -> str:
        """Whether it runs as a part of the `forward`, of the `backward`, or to `recompute`."""
        return owners.phase_of(self)

    @property
    def is_accumulation(self) -> bool:
        return {source.traced.get("role") for source in self.sources} == {"accumulation"}

    @property
    def inputs(self) -> list[Node]:
        """The nodes that it read when it was last logged with its inputs."""
        events = (*self.others[::-1], self.created or {}, *self.changes)
        names = next((event["inputs"] for event in events if "inputs" in event), ())
        return [node for name in names if (node := self.graph.node(name))]

    @property
    def was_relabelled(self) -> bool:
        """Whether code outside PyTorch's copy step and repair has changed its labels or module."""
        updates = (event["fields"] for event in self.others if event["event"] == "node.updated")
        return any("custom" in fields or "module" in fields for fields in updates)

    @property
    def was_traced(self) -> bool:
        """False for a node that only passes have logged."""
        return bool(self.created or self.verdict or self.others)

    @property
    def is_dead(self) -> bool:
        return bool(
            (self.verdict and self.verdict.get("dead"))
            or (self.others and self.other("node.removed"))
        )

    @property
    def is_tagged_backward(self) -> bool:
        """What PyTorch's `partitioner_tag` says, which can be wrong."""
        return self.verdict is not None and self.verdict.get("tag") == "is_backward"

    @property
    def is_backward(self) -> bool:
        """Whether it runs in the step's backward.

        A gradient that the forward itself asks for does not.
        """
        return (
            self.traced.get("role") in ("backward", "accumulation", "recompute")
            or self.is_tagged_backward
        )

    @property
    def donor(self) -> Node | None:
        """The forward node from which the copy step copied to this one."""
        copy = self.verdict
        return (
            self.graph.compile.from_node(copy) if copy and copy["event"] == "meta.copied" else None
        )

    @property
    def parents(self) -> list[Node]:
        """The nodes that it was traced or copied from, or that it replaced."""
        created = self.created or {}
        named = [(created.get("origin_graph"), created.get("origin_node"))]
        for event in self.changes:
            if "replaced" in event:
                named = [
                    (other.get("graph"), other.get("node")) for other in event["replaced"]
                ] + named
            elif event["event"] == "node.copied":
                named.append((event["from_graph"], event["from_node"]))
        found = (self.graph.compile.node(*name) for name in named)
        return list(dict.fromkeys(parent for parent in found if parent and parent is not self))


@dataclass(eq=False)
class Graph:
    compile: Compile = field(repr=False)
    id: str
    purpose: str
    compile_id: str | None
    nodes: dict[str, Node] = field(default_factory=dict)
    started: Event | None = None
    finished: Event | None = None
    # The joint or make_fx graph that holds it in the end; its own id for such a graph.
    root: str | None = None
    path: str = ""  # its path within that graph's module
    leaks: list[Event] = field(default_factory=list)
    # By their new names; `nodes` keeps the first names.
    renamed: dict[str, Node] = field(default_factory=dict)
    # So the log has what it ends up with, and not only what it was traced with.
    was_reread: bool = False

    def node(self, name: str) -> Node | None:
        return self.nodes.get(name) or self.renamed.get(name)

    @property
    def is_pattern(self) -> bool:
        return graph_purposes.is_pattern(self.purpose)

    @property
    def root_graph(self) -> Graph | None:
        return self.compile.graphs.get(self.root or "")

    @property
    def is_whole_step(self) -> bool:
        """Whether it is, or lies inside, a graph that the user traced with make_fx."""
        return (root := self.root_graph) is not None and root.purpose == "make_fx"

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """The reverse of `Node.inputs`."""
        readers: dict[Node, list[Node]] = {}
        for node in self.nodes.values():
            for each in node.inputs:
                readers.setdefault(each, []).append(node)
        return readers

    @cached_property
    def callers(self) -> list[Node]:
        """For a subgraph, the nodes that run it."""
        parent_path, _, name = self.path.rpartition(".")
        parents = [
            graph
            for graph in self.compile.graphs.values()
            if name and (graph.root, graph.path) == (self.root, parent_path)
        ]
        return [
            node
            for graph in parents
            for node in graph.nodes.values()
            if node.traced.get("target", "").endswith("invoke_subgraph")
            and any(each.traced.get("target") == name for each in node.inputs)
        ]

    @cached_property
    def has_modules(self) -> bool:
        """Whether PyTorch gave any node a module. Plain make_fx does not."""
        created = (node.created for node in self.nodes.values() if node.created)
        return any(
            "module_class" in event and "module" not in event.get("inferred_fields", ())
            for event in created
        )

    @cached_property
    def was_relabelled(self) -> bool:
        """Whether the user's code or repair has written to its backward nodes, as a copy
        step does.
        """
        return any(
            "role" in n.traced and (n.was_relabelled or n.other("meta.repaired"))
            for n in self.nodes.values()
        )

    @cached_property
    def possible_donors(self) -> dict[int, list[Node]]:
        """By seq_nr, the nodes that the copy step treated as forward nodes.

        If none ran, the real forward nodes.
        """
        nodes: dict[int, list[Node]] = {}
        for node in self.nodes.values():
            event = node.verdict or node.traced
            if "seq_nr" in event and not (
                node.is_tagged_backward if node.verdict else "role" in event
            ):
                nodes.setdefault(event["seq_nr"], []).append(node)
        return nodes


@dataclass(eq=False)
class Compile:
    """One compile with its lazily compiled backward, or, without a compile id, all that a process
    traced outside torch.compile.

    The cached properties are only right once every event has been added.
    """

    process: Process
    compile_id: str | None = None
    graphs: dict[str, Graph] = field(default_factory=dict)
    # The declared events that are not about a node.
    context: list[Event] = field(default_factory=list)
    sources: dict[tuple[str, int], str] = field(default_factory=dict)  # the text of source lines
    hits: list[Hit] = field(default_factory=list)

    def add(self, event: Event) -> None:
        name = event["event"]
        if name not in KINDS:
            return
        if "node" in event and "graph" in event:
            self._add_to_node(
                self.graphs.get(event["graph"]) or self._new_graph(event), name, event
            )
        elif name == "source.seen":
            self.sources[event["file"], event["line"]] = event["text"]
        elif event["artifact"] != "grad_fn" and name != "torch.log":
            self.context.append(event)
            if name in ("graph.started", "graph.finished", "graph.reread", "state.leaked"):
                self._add_to_graph(self.graphs.get(event["graph"]) or self._new_graph(event), event)

    def _add_to_node(self, graph: Graph, name: str, event: Event) -> None:
        node = graph.nodes.get(event["node"])
        if name in ("meta.changed", "node.updated") and (
            earlier := graph.node(event.get("old_name", ""))
        ):
            node = graph.renamed[event["node"]] = earlier
            node.name = event["node"] if name == "node.updated" else node.name
        elif graph.renamed and name not in _CREATED:
            node = graph.renamed.get(event["node"], node)
        if node is None:
            node = graph.nodes[event["node"]] = Node(event["node"], graph)
        if event["artifact"] == "passes":
            node.add_change(event)
            if not graph.root:
                graph.path = event.get("subgraph", graph.path)
        elif name in _CREATED:
            node.created = event
        elif verdict_of(event):
            node.add_verdict(event)
            graph.root, graph.path = event.get("joint", graph.id), event.get("subgraph", "")
        elif name in LATE_EVENTS:
            node.add_late_event(event)
            if not graph.root and "joint" in event:
                graph.root, graph.path = event["joint"], event.get("subgraph", "")
        else:
            node.others += (event,)

    def _add_to_graph(self, graph: Graph, event: Event) -> None:
        if event["event"] == "state.leaked":
            graph.leaks.append(event)
            return
        graph.purpose = event["purpose"]
        if event["event"] == "graph.started":
            graph.started = event
            return
        if event["event"] == "graph.reread":
            graph.was_reread = True
            return
        graph.finished = event
        if graph.purpose in ("make_fx", "inference", "export") and "error" not in event:
            graph.root = graph.id
            for path, subgraph in event.get("subgraphs", {}).items():
                if subgraph in self.graphs:
                    self.graphs[subgraph].root, self.graphs[subgraph].path = graph.id, path

    def _new_graph(self, event: Event) -> Graph:
        self.graphs[event["graph"]] = Graph(
            self, event["graph"], event.get("purpose", ""), event.get("compile_id")
        )
        return self.graphs[event["graph"]]

    def events(self, name: str) -> list[Event]:
        """The events in `context` with that name."""
        return [event for event in self.context if event["event"] == name]

    def nodes(self) -> Iterator[Node]:
        return (node for graph in self.graphs.values() for node in graph.nodes.values())

    def node(self, graph: str | None, name: str | None) -> Node | None:
        return found.node(name or "") if (found := self.graphs.get(graph or "")) else None

    def from_node(self, event: Event) -> Node | None:
        """The node that an event names in `from_node`."""
        return self.node(event.get("from_graph", event.get("graph")), event.get("from_node"))

    def possible_donors(self, root: str, seq_nr: int) -> list[Node]:
        """The nodes of a joint graph and its subgraphs that could be the donor for `seq_nr`, in
        PyTorch's order.
        """
        graphs = sorted(
            (graph for graph in self.graphs.values() if graph.root == root),
            key=lambda g: g.id != root,
        )
        return [node for graph in graphs for node in graph.possible_donors.get(seq_nr, ())]

    @cached_property
    def module(self) -> str | None:
        """The module that it was compiled for, if that is only a part of the model."""
        return next((e.get("compiled_module") for e in self.events("compile.started")), None)

    @cached_property
    def module_aliases(self) -> list[list[str]]:
        return [
            paths for e in self.events("compile.finished") for paths in e.get("module_aliases", ())
        ]

    @cached_property
    def has_seen_places(self) -> bool:
        return any("seen_in" in (node.created or ()) for node in self.nodes())

    @property
    def is_compiled_autograd(self) -> bool:
        return (self.compile_id or "").startswith("!")

    @cached_property
    def has_passes(self) -> bool:
        return any(event["artifact"] == "passes" for event in self.context) or any(
            n.changes for n in self.nodes()
        )

    @cached_property
    def copy_targets(self) -> dict[Node, list[Node]]:
        """The reverse of `Node.donor`."""
        targets: dict[Node, list[Node]] = {}
        for node in self.nodes():
            if donor := node.donor:
                targets.setdefault(donor, []).append(node)
        return targets

    @cached_property
    def successors(self) -> dict[Node, list[Node]]:
        """The reverse of `Node.parents`."""
        successors: dict[Node, list[Node]] = {}
        for node in self.nodes():
            for parent in node.parents:
                successors.setdefault(parent, []).append(node)
        return successors
