"""Works out which nodes a new node stands for, from the edits that were seen and from how the graph is wired."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphlog.attributions import aspect
from graphlog.probes.passes import shadows
from graphlog.probes.passes.shadows import Record, Shadow

Sources = dict[Record, None]  # an ordered set


def replaced_by(new: Sequence[Any], shadow: Shadow, gone: Sources) -> dict[Any, Sources]:
    """The nodes whose uses each of `new` took over."""
    fresh = set(new)
    found: dict[Any, Sources] = {}
    for node in new:
        birth = shadow.birth(node)
        found[node] = dict.fromkeys(birth.replaced if birth else ())
        for user in () if found[node] or shadow.wiring is None else node.users:
            if user not in fresh and (old := _former_input(user, node, shadow)):
                found[node][old] = None
        if not found[node] and not node.users and birth and birth.anchor in gone and birth.anchor:
            found[node][birth.anchor] = None  # an in-place op, put where the erased node was
    return found


def _former_input(user: Any, node: Any, shadow: Shadow) -> Record | None:
    """For a pass that assigns to `args`, which no hook sees."""
    before, now = (shadow.wiring or {}).get(id(user), ()), [id(each) for each in user._input_nodes]
    if len(before) != len(now) or (former := before[now.index(id(node))]) in now:
        return None
    return shadow.records.get(former)


def fused(shadow: Shadow, gone: Sources, heirs: dict[Record, Any]) -> dict[Record, Any]:
    """A pattern replaces its last node only. The erased nodes that fed that one went into the same new node."""
    wiring, records = shadow.wiring or {}, shadow.records
    keys = {record: key for key, record in records.items() if record in gone}
    found: dict[Record, Any] = {}
    todo = [(record, heir) for record, heir in heirs.items() if record in gone]
    while todo:
        record, heir = todo.pop()
        for key in wiring.get(keys[record], ()):
            feeder = records.get(key)
            if feeder and feeder in gone and not any(feeder in told for told in (heirs, found, shadow.successors)):
                found[feeder] = heir
                todo.append((feeder, heir))
    return found


def fed_by(new: Sequence[Any], direct: dict[Any, Sources]) -> dict[Any, Sources]:
    """A new node that replaced nothing itself stands for what the new nodes that it feeds stand for."""
    found: dict[Any, Sources] = {}
    for node in reversed(new):
        if not direct[node]:
            found[node] = {r: None for user in node.users for r in direct.get(user) or found.get(user, {})}
    return found


class Originals:
    """Finds the original of a node in a graph that was rebuilt by hand, as Transformer and split_module do."""

    def __init__(self, graphs: Sequence[Any]) -> None:
        self._by_name: dict[tuple[int, str], Any] = {}
        self._by_mark: dict[tuple[object, ...], list[Any]] = {}
        for graph in dict.fromkeys(graphs):
            for node in graph.nodes:
                self._by_name[id(graph), node.name] = node
                for mark in _marks(node):
                    self._by_mark.setdefault(mark, []).append(node)

    def of(self, node: Any) -> Record | None:
        """By PyTorch's own `from_node`, or else the one node that shares the target and an object in `meta`."""
        for source in node.meta.get("from_node") or ():
            if other := self._by_name.get((getattr(source, "graph_id", 0), getattr(source, "name", ""))):
                return shadows.in_log(other)
        for mark in _marks(node):
            if len(others := self._by_mark.get(mark, [])) == 1:
                return shadows.in_log(others[0])
        return None


def _marks(node: Any) -> list[tuple[object, ...]]:
    meta, target = node.meta, node.target if isinstance(node.target, str) else id(node.target)
    values = [(target, id(meta[key])) for key in ("val", "example_value") if isinstance(meta.get(key), torch.Tensor)]
    return [*values, *((target, id(meta[key]), node.name) for key in ("stack_trace", "custom") if key in meta)]


def written_back(node: Any, shadow: Shadow) -> dict[Any, Record]:
    """AOTAutograd ends with a copy_ into each mutated input, after scatters that put a changed view into its base.

    No node is being run then. Those nodes stand for the op that computed the value.
    """
    chain: list[Any] = []
    while isinstance(node, torch.fx.Node) and (birth := shadow.birth(node)):
        origin = birth.origin() if birth.origin else None
        if origin is not None and origin.op != "output":
            mutation = shadows.in_log(origin) or shadows.in_log(node)
            return dict.fromkeys(chain, mutation) if mutation else {}
        if chain and aspect(shadows.place_now(node), "custom") and (value := shadows.in_log(node)):
            return dict.fromkeys(chain, value)
        chain.append(node)
        position = int(is_write(birth.target))
        node = node.args[position] if len(node.args) > position else None
    return {}


def is_write(target: str) -> bool:
    return target.startswith(("aten.copy_.", "aten.copy.", "aten.set_.")) or "_scatter." in target
