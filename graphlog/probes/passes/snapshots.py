"""A snapshot of each node's last logged metadata.

It refers to nodes only weakly, and is dropped with its graph.
"""

from __future__ import annotations

import weakref
from typing import Any, cast

from graphlog.format.attributions import is_generated_file
from graphlog.format.events import Event, Place, Relative
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import place_of, target_name
from graphlog.probes.tracing.state import GraphState


def fingerprint(node: Any) -> tuple[object, ...]:
    """Differs if the node's attribution may have changed.

    It neither holds nor compares an object of the user's.
    """
    meta = node.meta
    custom = meta.get("custom")
    stack = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack")
    return (
        node.name,
        id(node.target),
        id(meta.get("stack_trace")),
        id(stack[next(reversed(stack))]) if stack else None,
        (*map(id, custom), *map(id, custom.values())) if type(custom) is dict else id(custom),
    )


def place_now(node: Any) -> Place:
    """A line of the code that FX generated is not the user's line, so it counts as no line."""
    place = place_of(node.meta)
    if is_generated_file(place.get("file", "")):
        del place["file"], place["line"]
    return place


class _NamedNode:
    def __init__(self, node: Any) -> None:
        self.node = weakref.ref(node)
        self.name: str = node.name
        self.op: str = node.op
        self.target = target_name(node.target)


class NodeSnapshot(_NamedNode):
    """A node at one moment.

    `expected` is the attribution that it had before the pass `lost_by` took some of it.
    """

    def __init__(self, node: Any, graph: str) -> None:
        super().__init__(node)
        self.graph = graph
        self.place = place_now(node)
        self.fingerprint = fingerprint(node)
        trace = node.meta.get("stack_trace")
        # kept, so that no other text can get its id.
        self._stack_trace = trace if type(trace) is str else None
        self.expected: Place | None = None
        self.lost_by: str | None = None

    def relative(self) -> Relative:
        return cast(
            Relative, {"graph": self.graph, "node": self.name, "target": self.target, **self.place}
        )

    def relative_as_expected(self) -> Relative:
        if self.expected is None or self.lost_by is None:
            return self.relative()
        named = {
            "graph": self.graph,
            "node": self.name,
            "target": self.target,
            "lost_by": self.lost_by,
        }
        return cast(Relative, named | self.expected)


class NodeOrigin(_NamedNode):
    """Where a node that has no snapshot yet came from."""

    was_traced = False  # and so the `annotation` artifact has logged it
    traced_from: weakref.ref[Any] | None = None  # the node that was being run when it was traced
    copy_of: NodeSnapshot | None = None
    replaced: tuple[NodeSnapshot, ...] = ()
    inserted_at: NodeSnapshot | None = None
    made_by: str | None = None


class GraphSnapshot:
    def __init__(self) -> None:
        # Its identity in the log, from its first comparison on.
        self.state: GraphState | None = None
        self.deep_copy_of: GraphSnapshot | None = None
        self.path = ""  # within its module, if it is a subgraph
        self.nodes: dict[int, NodeSnapshot] = {}  # by the id of the node
        self.erased_early: list[NodeOrigin] = []  # traced, and erased before the first comparison
        # The rest is about the edits since the last comparison.
        self.origins: dict[int, NodeOrigin] = {}
        # The node that took over each node's uses, and whether it was one of that node's inputs.
        self.successors: dict[NodeSnapshot, tuple[weakref.ref[Any], bool]] = {}
        # By id, from before a pass first made a node.
        self.inputs_before: dict[int, tuple[int, ...]] | None = None

    def of(self, node: Any) -> NodeSnapshot | None:
        snapshot = self.nodes.get(id(node))
        return snapshot if snapshot is not None and snapshot.node() is node else None

    def origin(self, node: Any) -> NodeOrigin | None:
        origin = self.origins.get(id(node))
        return origin if origin is not None and origin.node() is node else None

    def event(self, name: str, node: _NamedNode, context: Event) -> Event:
        assert self.state
        event = (
            self.state.fields
            | context
            | {"event": name, "node": node.name, "op": node.op, "target": node.target}
        )
        if self.path:
            event["subgraph"] = self.path
        return event | cast(Event, node.place) if isinstance(node, NodeSnapshot) else event


known: weakref.WeakKeyDictionary[Any, GraphSnapshot] = weakref.WeakKeyDictionary()


def of_graph(graph: Any) -> GraphSnapshot:
    snapshot = known.get(graph)
    if snapshot is None:
        snapshot = known[graph] = GraphSnapshot()
    return snapshot


def as_logged(node: Any) -> NodeSnapshot | None:
    """The node as the log knows it.

    For a copy that has not been logged yet, that is its original.
    """
    graph = known.get(node.graph)
    if graph is None:
        return None
    if snapshot := graph.of(node):
        return snapshot
    origin = graph.origin(node)
    if origin and origin.was_traced:
        snapshot = NodeSnapshot(node, graphs.of_graph(node.graph).id)
        snapshot.name = origin.name
        return snapshot
    return origin.copy_of if origin else None
