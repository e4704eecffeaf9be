"""Each node as the log last told it. A shadow lies beside its graph, refers to nodes only weakly, and dies with it."""

from __future__ import annotations

import weakref
from typing import Any, cast

from graphlog.events import Event, Place, Relative
from graphlog.probes import graphs
from graphlog.probes.graphs import Traced
from graphlog.probes.places import place_of, target_name

COMPUTING = frozenset({"call_function", "call_method", "call_module"})
_GENERATED = ("<eval_with_key>", "fx_generated_")


def fingerprint(node: Any) -> tuple[object, ...]:
    """Differs when the attribution may have changed. It is quick, and neither holds nor compares a user's object."""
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
    """A line of the code that FX generated is not the user's line, and counts as none."""
    place = place_of(node.meta)
    if any(mark in place.get("file", "") for mark in _GENERATED):
        del place["file"], place["line"]
    return place


class Record:
    """A node at one moment. `due` is what it had before `lost_by` took some of that away."""

    __slots__ = ("due", "graph", "lost_by", "name", "node", "op", "pinned", "place", "print", "target")

    def __init__(self, node: Any, graph: str) -> None:
        self.node = weakref.ref(node)
        self.graph = graph
        self.name: str = node.name
        self.op: str = node.op
        self.target = target_name(node.target)
        self.place = place_now(node)
        self.print = fingerprint(node)
        trace = node.meta.get("stack_trace")
        self.pinned = trace if type(trace) is str else None  # so that no other text can take its id
        self.due: Place | None = None
        self.lost_by: str | None = None

    def relative(self) -> Relative:
        return cast(Relative, {"graph": self.graph, "node": self.name, "target": self.target, **self.place})

    def as_due(self) -> Relative:
        if self.due is None or self.lost_by is None:
            return self.relative()
        named = {"graph": self.graph, "node": self.name, "target": self.target, "lost_by": self.lost_by}
        return cast(Relative, named | self.due)


class Birth:
    """How a node that has no record yet came to be."""

    __slots__ = ("anchor", "copy_of", "made_by", "name", "node", "op", "origin", "replaced", "target", "traced")

    def __init__(self, node: Any) -> None:
        self.node = weakref.ref(node)
        self.name: str = node.name
        self.op: str = node.op
        self.target = target_name(node.target)
        self.traced = False  # the `annotation` artifact has told of it
        self.origin: weakref.ref[Any] | None = None  # the node that was being run to trace it
        self.copy_of: Record | None = None
        self.replaced: tuple[Record, ...] = ()
        self.anchor: Record | None = None  # the node that it was inserted at
        self.made_by: str | None = None


class Shadow:
    def __init__(self) -> None:
        self.traced: Traced | None = None  # its identity in the log, from when it is first compared
        self.twin: Shadow | None = None  # the graph that it is a deep copy of
        self.path = ""
        self.records: dict[int, Record] = {}  # by the id of the node
        self.births: dict[int, Birth] = {}
        self.stillborn: list[Birth] = []  # traced, and erased before the first comparison
        self.successors: dict[Record, tuple[weakref.ref[Any], bool]] = {}  # and whether that is one of its inputs
        self.wiring: dict[int, tuple[int, ...]] | None = None  # each node's inputs, before a pass first made a node

    def record(self, node: Any) -> Record | None:
        record = self.records.get(id(node))
        return record if record is not None and record.node() is node else None

    def birth(self, node: Any) -> Birth | None:
        birth = self.births.get(id(node))
        return birth if birth is not None and birth.node() is node else None

    def event(self, name: str, record: Record | Birth, context: Event) -> Event:
        assert self.traced
        event = self.traced.fields | context | {"event": name, "node": record.name, "op": record.op}
        event["target"] = record.target
        if self.path:
            event["subgraph"] = self.path
        return event | cast(Event, record.place) if isinstance(record, Record) else event


known: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()


def of_graph(graph: Any) -> Shadow:
    shadow = known.get(graph)
    if shadow is None:
        shadow = known[graph] = Shadow()
    return shadow


def in_log(node: Any) -> Record | None:
    """The node under the name that the log knows it by: itself or, for a copy not yet told of, its original."""
    shadow = known.get(node.graph)
    if shadow is None:
        return None
    if record := shadow.record(node):
        return record
    birth = shadow.birth(node)
    if birth and birth.traced:
        record = Record(node, graphs.of_graph(node.graph).id)
        record.name = birth.name
        return record
    return birth.copy_of if birth else None
