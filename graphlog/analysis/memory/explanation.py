"""What `why` says about a node's memory: whether it is saved or recomputed, and its size."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.memory.listings import FREE, Listing, listings_of
from graphlog.analysis.memory.sizes import COPIES, exact_size, tensor_type
from graphlog.analysis.memory.tensors import node_of
from graphlog.format.events import GraphTensor
from graphlog.logs import lineage
from graphlog.logs.model import Compile, Node

_MAX_INDIRECT = 4
_MAX_VIEWS = 32


class _Kept(NamedTuple):
    listing: Listing
    saved: dict[Node | None, GraphTensor]
    recomputed: dict[Node | None, GraphTensor]
    saved_from: dict[str, list[GraphTensor]]  # by the name of a node whose memory they hold


@lru_cache(maxsize=1)  # the report asks about every node of a compile in turn
def _kept_in(compile: Compile) -> dict[str, _Kept]:
    """By graph, as each was last listed."""
    found = {}
    for listing in listings_of(compile):
        saved, recomputed = (
            {node_of(tensor, listing, compile): tensor for tensor in reversed(tensors)}
            for tensors in (listing.saved, listing.recomputed)
        )
        found[listing.graph] = kept = _Kept(listing, saved, recomputed, {})
        for tensor in listing.saved:
            for name in dict.fromkeys(_sources_of(tensor, listing, compile)):
                kept.saved_from.setdefault(name, []).append(tensor)
    return found


def memory_lines(node: Node) -> Iterator[tuple[str, str]]:
    """A topic and a text for each line.

    A copy of a node, as in the partitioner's graphs, has its original's lines.
    """
    kept = _kept_in(node.graph.compile)
    original = next((each for each in _originals(node) if each.graph.id in kept), None)
    if original is None:
        return
    listing, all_saved, all_recomputed, saved_from = kept[original.graph.id]
    saved, recomputed = all_saved.get(original), all_recomputed.get(original)
    if saved:
        yield "saved", f"for the backward: {_describe(saved, listing)}"
    if recomputed:
        yield "recomputed", f"in the backward: {_describe(recomputed, listing)}"
    if saved or recomputed or original.is_backward or original.traced.get("op") == "output":
        return
    indirect = saved_from.get(original.name, [])
    for tensor in indirect[:_MAX_INDIRECT]:
        yield "saved", f"as {tensor['node']}: {_describe(tensor, listing)}"
    if not indirect and listing.is_complete:
        yield "memory", "not kept for the backward, and not computed again there"


def _sources_of(tensor: GraphTensor, listing: Listing, compile: Compile) -> Iterator[str]:
    """The nodes that a tensor is a view of, and the op with several results that it is one of."""
    node, base = node_of(tensor, listing, compile), tensor["storage"]["name"]
    yield base
    if compile.node(listing.graph, base) is None:
        return
    for _ in range(_MAX_VIEWS):
        inputs = (node.created or {}).get("inputs") if node else None
        if (
            not node
            or not inputs
            or (node.name == base and not node.traced["target"].endswith("getitem"))
        ):
            return
        yield inputs[0]
        node = None if node.name == base else node.graph.node(inputs[0])


def _originals(node: Node) -> Iterator[Node]:
    yield node
    if (made := lineage.creation_by_pass(node)) and made["event"] == "node.copied":
        yield from (each for each in lineage.ancestors(node) if each.name == node.name)


def _describe(tensor: GraphTensor, listing: Listing) -> str:
    storage = listing.storage_of(tensor)
    parts = [f"{tensor_type(tensor['dtype'], tensor['shape'])} on {tensor['device']}"]
    parts.append(exact_size(storage.get("bytes"), storage.get("expression")))
    if storage["kind"] in FREE:
        parts.append(
            "at no cost, since it is "
            f"{'an input' if storage['kind'] == 'input' else 'a parameter or buffer'}"
        )
    elif storage["kind"] in COPIES:
        parts.append(COPIES[storage["kind"]])
    sharing = [
        t["node"]
        for t in listing.saved
        if t is not tensor and listing.storage_of(t)["name"] == storage["name"]
    ]
    if sharing:
        parts.append(f"in one storage with {wording.some(sharing, 3)}")
    return ", ".join(parts) + (
        f"; read by {wording.some(tensor['readers'], 4)}" if tensor["readers"] else ""
    )
