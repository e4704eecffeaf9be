"""Time and saved memory, in the one form from which the page draws both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.format.attributions import Located
from graphlog.reporters.html.packing import Blobs

NodeName = tuple[str, str]  # a graph's id and a node's name
Share = tuple[str, str, float]  # the same, and the value by which that node is coloured


class Leaf(NamedTuple):
    """A tensor, or the part of a kernel's time that belongs to one owner."""

    module: str
    owner: Located
    column: str
    value: float
    name: str
    detail: str
    code: str  # the text of the owner's line
    nodes: Sequence[NodeName]
    shares: Sequence[Share]  # of `nodes`, and of the nodes in other graphs that they come from
    readers: Sequence[NodeName] = ()  # the backward nodes that read a tensor


@dataclass
class Costs:
    """`leaves` are in the order of the program, which is the order in which modules are drawn."""

    name: str  # `time` or `memory`
    headline: str
    rank: int  # whose graphs the leaves name
    columns: Sequence[str]
    leaves: Sequence[Leaf]
    extras: dict[str, float]  # the parts of the total that belong to no module
    gaps: Sequence[str]  # why the figures may be wrong
    notes: Sequence[str]
    caption: str = ""  # whose figures they are, where there are several ranks

    def pack(self, blobs: Blobs) -> dict[str, Any]:
        """Adds the leaves to `blobs`, and returns the rest."""
        leaves = [leaf for leaf in self.leaves if leaf.value]
        return {
            **{
                key: getattr(self, key)
                for key in ("name", "headline", "rank", "gaps", "notes", "caption")
            },
            "columns": [
                column for column in self.columns if any(leaf.column == column for leaf in leaves)
            ],
            "extras": [(name, value) for name, value in self.extras.items() if value],
            "graphs": sorted({graph for leaf in leaves for graph, _, _ in leaf.shares}),
            "blob": blobs.add([_leaf_data(leaf) for leaf in leaves]),
        }


def _leaf_data(leaf: Leaf) -> dict[str, Any]:
    data = leaf._asdict()
    owner = data.pop("owner")
    return data | {"moduleClass": owner.get("module_class", ""), "where": wording.line_of(owner)}
