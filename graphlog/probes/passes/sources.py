"""Works out which nodes a new node stands for, from the edits that were seen and from the nodes'
inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from graphlog.format.attributions import aspect
from graphlog.probes.passes import snapshots
from graphlog.probes.passes.snapshots import GraphSnapshot, NodeSnapshot
from graphlog.probes.torch_api import is_write_back

Sources = dict[NodeSnapshot, None]  # an ordered set


def replaced_by(new: Sequence[Any], snapshot: GraphSnapshot, gone: Sources) -> dict[Any, Sources]:
    """The nodes whose uses each of `new` took over."""
    fresh = set(new)
    found: dict[Any, Sources] = {}
    for node in new:
        origin = snapshot.origin(node)
        found[node] = dict.fromkeys(origin.replaced if origin else ())
        for user in () if found[node] or snapshot.inputs_before is None else node.users:
            if user not in fresh and (old := _former_input(user, node, snapshot)):
                found[node][old] = None
        if (
            not found[node]
            and not node.users
            and origin
            and origin.inserted_at in gone
            and origin.inserted_at
        ):
            found[node][origin.inserted_at] = None  # an in-place op, put where the erased node was
    return found


def _former_input(user: Any, node: Any, snapshot: GraphSnapshot) -> NodeSnapshot | None:
    """The input of `user` whose place `node` has taken.

    A pass may assign to `args`, which no hook sees.
    """
    before, now = (
        (snapshot.inputs_before or {}).get(id(user), ()),
        [id(each) for each in user._input_nodes],
    )
    if len(before) != len(now) or (former := before[now.index(id(node))]) in now:
        return None
    return snapshot.nodes.get(former)


def fused(
    snapshot: GraphSnapshot, gone: Sources, replacements: dict[NodeSnapshot, Any]
) -> dict[NodeSnapshot, Any]:
    """A pattern replaces its last node only.

    The erased nodes that fed that one went into the same new node.
    """
    inputs_before, nodes = snapshot.inputs_before or {}, snapshot.nodes
    keys = {old: key for key, old in nodes.items() if old in gone}
    found: dict[NodeSnapshot, Any] = {}
    todo = [(old, successor) for old, successor in replacements.items() if old in gone]
    while todo:
        old, successor = todo.pop()
        for key in inputs_before.get(keys[old], ()):
            feeder = nodes.get(key)
            if (
                feeder
                and feeder in gone
                and feeder not in found
                and not _was_replaced(feeder, snapshot, replacements)
            ):
                found[feeder] = successor
                todo.append((feeder, successor))
    return found


def _was_replaced(
    old: NodeSnapshot, snapshot: GraphSnapshot, replacements: dict[NodeSnapshot, Any]
) -> bool:
    return old in replacements or old in snapshot.successors


def replaced_indirectly(new: Sequence[Any], direct: dict[Any, Sources]) -> dict[Any, Sources]:
    """A new node that replaced nothing itself stands for what the new nodes that it feeds stand
    for.
    """
    found: dict[Any, Sources] = {}
    for node in reversed(new):
        if not direct[node]:
            found[node] = {
                r: None for user in node.users for r in direct.get(user) or found.get(user, {})
            }
    return found


class Originals:
    """Finds the original of a node in a graph that was rebuilt by hand, as Transformer and
    split_module do.
    """

    def __init__(self, graphs: Sequence[Any]) -> None:
        self._by_name: dict[tuple[int, str], Any] = {}
        self._by_shared_object: dict[tuple[object, ...], list[Any]] = {}
        for graph in dict.fromkeys(graphs):
            for node in graph.nodes:
                self._by_name[id(graph), node.name] = node
                for key in _shared_objects(node):
                    self._by_shared_object.setdefault(key, []).append(node)

    def of(self, node: Any) -> NodeSnapshot | None:
        """Goes by PyTorch's `from_node`, or else takes the only node with the same target and an
        object in common.
        """
        for source in node.meta.get("from_node") or ():
            if other := self._by_name.get(
                (getattr(source, "graph_id", 0), getattr(source, "name", ""))
            ):
                return snapshots.as_logged(other)
        for key in _shared_objects(node):
            if len(others := self._by_shared_object.get(key, [])) == 1:
                return snapshots.as_logged(others[0])
        return None


def _shared_objects(node: Any) -> list[tuple[object, ...]]:
    meta, target = node.meta, node.target if isinstance(node.target, str) else id(node.target)
    values = [
        (target, id(meta[key]))
        for key in ("val", "example_value")
        if isinstance(meta.get(key), torch.Tensor)
    ]
    return [
        *values,
        *((target, id(meta[key]), node.name) for key in ("stack_trace", "custom") if key in meta),
    ]


def written_back(node: Any, snapshot: GraphSnapshot) -> dict[Any, NodeSnapshot]:
    """AOTAutograd ends with a copy_ into each mutated input, after scatters that put a changed view
    into its base.

    No node is being run then. Those nodes stand for the op that computed the value.
    """
    chain: list[Any] = []
    while isinstance(node, torch.fx.Node) and (origin := snapshot.origin(node)):
        source_node = origin.traced_from() if origin.traced_from else None
        if source_node is not None and source_node.op != "output":
            mutation = snapshots.as_logged(source_node) or snapshots.as_logged(node)
            return dict.fromkeys(chain, mutation) if mutation else {}
        if (
            chain
            and aspect(snapshots.place_now(node), "custom")
            and (value := snapshots.as_logged(node))
        ):
            return dict.fromkeys(chain, value)
        chain.append(node)
        position = int(is_write_back(origin.target))
        node = node.args[position] if len(node.args) > position else None
    return {}
