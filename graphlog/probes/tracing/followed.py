"""Remembers each node of a traced graph as it was last read, so that later changes can be found,
whoever made them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphlog.format.labels import same
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import target_name
from graphlog.probes.tracing.state import GraphState


class NodeRecord(NamedTuple):
    """It holds the node's `meta` but not the node, so the graph can be freed, and can still be read
    when it is.
    """

    name: str
    op: str
    target: str
    meta: dict[str, Any]
    inputs: list[weakref.ref[Any]]
    # A copy, since labels are changed in place. This and the rest are as they were when it was
    # read.
    custom: Any
    stack_trace: Any
    module_stack: Any

    @property
    def meta_as_read(self) -> dict[str, Any]:
        return {
            "custom": self.custom,
            "stack_trace": self.stack_trace,
            "nn_module_stack": self.module_stack,
        }


Records = dict[weakref.ref[Any], NodeRecord]


class Difference(NamedTuple):
    """One node then and now. A new node has no `old`, and one that is gone has no `new`."""

    old: NodeRecord | None
    new: NodeRecord | None
    inputs: list[str] | None = None  # if they are other nodes than before
    replaced: NodeRecord | None = None  # the node whose place a new node has taken


def _record(name: str, op: str, target: str, meta: dict[str, Any], inputs: list[Any]) -> NodeRecord:
    custom = meta.get("custom")
    stack = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack")
    custom = custom.copy() if type(custom) is dict else custom
    return NodeRecord(name, op, target, meta, inputs, custom, meta.get("stack_trace"), stack)


def _is_unchanged(old: NodeRecord, new: NodeRecord) -> bool:
    has_same_place = old.stack_trace is new.stack_trace and old.module_stack is new.module_stack
    return (
        has_same_place
        and (old.name, old.target) == (new.name, new.target)
        and same(old.custom, new.custom)
    )


class FollowedGraph:
    """A graph, or one of its subgraphs at `path`."""

    def __init__(self, path: str, fx_graph: Any) -> None:
        self.path, self.fx_graph = path, weakref.ref(fx_graph)
        self.state: GraphState = graphs.of_graph(fx_graph)
        self.records: Records = self._read()
        self.as_traced = self.records

    def _read(self) -> Records:
        if (fx_graph := self.fx_graph()) is None:
            return {key: _record(*old[:5]) for key, old in self.records.items()}
        ref = weakref.ref
        return {
            ref(node): _record(
                node.name,
                node.op,
                target_name(node.target),
                node.meta,
                [*map(ref, node._input_nodes)],
            )
            for node in fx_graph.nodes
        }

    def read_again(self) -> list[Difference]:
        before, self.records = self.records, self._read()
        return list(_differences(before, self.records))


def _differences(before: Records, now: Records) -> Iterator[Difference]:
    replaced = _replacements(before, now)
    for key, new in now.items():
        old = before.get(key)
        if old is None or old.inputs != new.inputs:
            yield Difference(
                old, new, [now[each].name for each in new.inputs if each in now], replaced.get(key)
            )
        elif not _is_unchanged(old, new):
            yield Difference(old, new)
    yield from (Difference(old, None) for key, old in before.items() if key not in now)


def _replacements(before: Records, now: Records) -> Records:
    """A new node has replaced one that is gone if some node now reads the one where it used to read
    the other.
    """
    found = {}
    for key, new in now.items() if before.keys() != now.keys() else ():
        if (old := before.get(key)) and len(old.inputs) == len(new.inputs):
            for was, is_now in zip(old.inputs, new.inputs, strict=True):
                if is_now not in before and was not in now and was in before:
                    found[is_now] = before[was]
    return found


@dataclass(eq=False)
class FollowedModule:
    """A joint, make_fx or export graph, which comes first in `parts`, with its subgraphs."""

    parts: list[FollowedGraph]
    was_reread: bool = False

    @property
    def root(self) -> GraphState:
        return self.parts[0].state

    def live_graphs(self) -> list[tuple[str, Any]]:
        return [
            (part.path, fx_graph)
            for part in self.parts
            if (fx_graph := part.fx_graph()) is not None
        ]


# The references have no callbacks, because Python would swallow a KeyboardInterrupt that arrived
# during one.
Key = weakref.ref[Any]
# By the graph, until it can no longer change and has been read once more.
modules: dict[Key, FollowedModule] = {}
