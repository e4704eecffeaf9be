"""Whose work a node does, and in which phase of the step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphlog.format.events import Owner, Place
from graphlog.logs.model import Node

FORWARD, BACKWARD, RECOMPUTE = PHASES = ("forward", "backward", "recompute")
# The names of the time that belongs to no module.
ACCUMULATION, COMMUNICATION = "(gradient accumulation)", "(communication)"
UNATTRIBUTED, OUTSIDE = "unattributed", "outside"


@dataclass(frozen=True, eq=False)
class Share:
    """One node's part in a call. The nodes of a call share its time equally."""

    phase: str
    owner: Owner | None = None
    # Without an owner: ACCUMULATION, COMMUNICATION, UNATTRIBUTED or OUTSIDE.
    instead: str | None = None
    op: str = ""
    graph: str | None = None
    node: str | None = None


@dataclass(eq=False)
class Call:
    name: str | None  # as a trace shows it; None if it may run any operators, as `cond` does
    is_generated: bool  # a kernel of Inductor's
    shares: list[Share]  # never empty

    @property
    def is_cpp(self) -> bool:
        return self.is_generated and (self.name or "").startswith("cpp_")

    @property
    def owners(self) -> list[tuple[Place | None, str | None]]:
        owners = [(share.owner, share.instead) for share in self.shares]
        return [owner for index, owner in enumerate(owners) if owner not in owners[:index]]


def share_of(node: Node) -> Share:
    target = node.final.get("target", "")
    op = target.rpartition(".")[0] if target.count(".") == 2 else target  # without the overload
    share = Share(node.phase, None, UNATTRIBUTED, op, node.graph.id, node.name)
    if node.is_accumulation:
        return replace(share, instead=ACCUMULATION)
    return replace(share, owner=node.owner, instead=None) if node.owner else share


def as_called_by(caller: Share, share: Share, blocks: list[Owner]) -> Share:
    """A subgraph that serves several blocks was traced in one of them.

    Its work belongs to the block that calls it.

    `blocks` are the owners of all the calls of subgraphs in the caller's graph.
    """
    if caller.phase != BACKWARD or share.phase == FORWARD:
        share = replace(share, phase=FORWARD if caller.phase == FORWARD else RECOMPUTE)
    if share.owner is None:
        return share
    if caller.owner is None:
        return replace(share, owner=None, instead=UNATTRIBUTED)
    module = share.owner.get("modules", [share.owner.get("module", "")])[0]
    own = caller.owner.get("module", "")
    around = [block for block in blocks if f"{module}.".startswith(block.get("module", "") + ".")]
    traced_in = (
        max(around, key=lambda block: len(block["module"]), default=None)
        if module and own
        else None
    )
    # A function that one module calls several times may have been given another submodule each
    # time.
    if traced_in is None or sum(block.get("module") == own for block in blocks) > 1:
        return share if len(blocks) == 1 else replace(share, owner=caller.owner)
    outer_labels = traced_in.get("custom", {}).items()
    labels = {
        key: value
        for key, value in share.owner.get("custom", {}).items()
        if (key, value) not in outer_labels
    }
    owner = share.owner | {"module": own + module.removeprefix(traced_in["module"])}
    owner.pop("modules", None)
    return replace(share, owner=owner | {"custom": caller.owner.get("custom", {}) | labels})
