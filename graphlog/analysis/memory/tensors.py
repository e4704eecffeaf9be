"""The tensors of one graph with their owners. Views of one storage become one tensor."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from graphlog.analysis.breakdown import Item
from graphlog.analysis.memory.listings import FREE, Listing
from graphlog.format.attributions import COMPUTING
from graphlog.format.events import GraphTensor, Place, Storage
from graphlog.logs.model import Compile, Node
from graphlog.logs.owners import common_owner, place_in


@dataclass
class Tensor:
    """One storage, under the name of the first node that is saved or recomputed in it."""

    node: str
    graph: str
    compile_id: str | None
    rank: int
    is_recomputed: bool
    kind: (
        str  # `activation`, `parameter` (or buffer), `input`, `offloaded`, or one of `sizes.COPIES`
    )
    op: str  # the one that allocates the storage
    shape: list[int | str]
    dtype: str
    device: str
    bytes: int | None  # at the traced sizes; None when unknown
    expression: str | None
    owner: Place | None
    code: str  # the text of the owner's line
    readers: list[str]
    views: list[str] = field(default_factory=list)  # the other nodes in this storage

    @property
    def is_free(self) -> bool:
        """Saving a parameter or an input costs nothing, and neither does an offloaded tensor."""
        return self.kind in (*FREE, "offloaded")

    def item(self) -> Item:
        return Item(
            self.owner, {"recomputed" if self.is_recomputed else "saved": self.bytes or 0}, self.op
        )

    def data(self) -> dict[str, Any]:
        return dict(vars(self))


def tensors_of(listing: Listing, compile: Compile) -> list[Tensor]:
    """What is saved, and then the recomputed values that the backward reads in place of
    saved ones.
    """
    saved: dict[str, Tensor] = {}
    for each in listing.saved:
        _add(saved, each, listing.storage_of(each), listing, compile, is_recomputed=False)
    held = {each["storage"]["name"] for each in listing.saved}
    recomputed: dict[str, Tensor] = {}
    for each in listing.recomputed:
        if (
            each["readers"]
            and each["storage"]["name"] not in held
            and each["storage"]["kind"] not in FREE
        ):
            _add(recomputed, each, each["storage"], listing, compile, is_recomputed=True)
    if any(each.device != "cpu" for each in saved.values()):
        for tensor in saved.values():
            if tensor.device == "cpu" and not tensor.is_free and tensor.shape:
                tensor.kind = "offloaded"
    return [*saved.values(), *recomputed.values()]


def saved_in_order(listing: Listing, compile: Compile) -> list[Tensor]:
    """One for each tensor that the forward returns for its backward, views included."""
    found: list[Tensor] = []
    for each in listing.saved:
        one: dict[str, Tensor] = {}
        _add(one, each, listing.storage_of(each), listing, compile, is_recomputed=False)
        found += one.values()
    return found


def _add(
    found: dict[str, Tensor],
    new: GraphTensor,
    storage: Storage,
    listing: Listing,
    compile: Compile,
    is_recomputed: bool,
) -> None:
    if first := found.get(storage["name"]):
        first.views.append(new["node"])
        first.readers = list(dict.fromkeys(first.readers + new["readers"]))
        return
    owner = _owner(new, listing, compile)
    is_copy = new["storage"]["kind"] in FREE and storage["kind"] not in FREE
    found[storage["name"]] = Tensor(
        node=new["node"],
        graph=listing.graph,
        compile_id=listing.compile_id,
        rank=listing.process.rank,
        is_recomputed=is_recomputed,
        kind=storage["kind"],
        op="(copied by Inductor)" if is_copy else new["made_by"],
        shape=new["shape"],
        dtype=new["dtype"],
        device=new["device"],
        bytes=storage.get("bytes"),
        expression=storage.get("expression"),
        owner=owner,
        code=compile.sources.get((owner.get("file", ""), owner.get("line", 0)), "")
        if owner
        else "",
        readers=new["readers"],
    )


def node_of(tensor: GraphTensor, listing: Listing, compile: Compile) -> Node | None:
    """The tensor's node in the log.

    The partitioner keeps names, but a node that it adds can take a dead one's.
    """
    node = compile.node(listing.graph, tensor["node"])
    is_same = node and tensor["target"] in (node.traced.get("target"), node.final.get("target"))
    return node if is_same and node and not node.is_dead else None


def _owner(tensor: GraphTensor, listing: Listing, compile: Compile) -> Place | None:
    """The owner of its node.

    An input or a constant has none, and belongs to the code whose gradient needs it.
    """
    node = node_of(tensor, listing, compile)
    is_computed = not node or node.traced.get("op") in COMPUTING
    if node and is_computed and ((owner := node.owner) or node.is_backward):
        return owner
    if is_computed and (given := place_in(tensor)):  # by the pass that made the node
        return given
    readers = [compile.node(listing.graph, name) for name in tensor["readers"]]
    sources = [reader.sources if reader else [] for reader in readers]
    return common_owner(chain.from_iterable(sources)) if all(sources) else None
