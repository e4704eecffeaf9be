"""Whose work a node does, and in which phase of the step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphlog.analysis.breakdown import TOP_LEVEL
from graphlog.format.events import Owner, Place
from graphlog.logs.model import Node
from graphlog.logs.owners import BACKWARD as BACKWARD
from graphlog.logs.owners import FORWARD as FORWARD
from graphlog.logs.owners import RECOMPUTE as RECOMPUTE

PHASES = (FORWARD, BACKWARD, RECOMPUTE)
# The rows of work that belongs to the model, but to none of its modules.
ACCUMULATION, COMMUNICATION = "(gradient accumulation)", "(communication)"
OVERHEAD, INPUT_COPIES = "(overhead of compiled code)", "(copies into CUDA graphs)"
AUTOTUNING = "(autotuning)"
# Time that is in no row. The last four make up `outside` in the JSON.
UNATTRIBUTED = "unattributed"
OPTIMIZER, GUARDS, DATA_LOADER, OUTSIDE = "optimizer", "guards", "data loader", "outside"
NOT_IN_ROWS = (UNATTRIBUTED, OPTIMIZER, GUARDS, DATA_LOADER, OUTSIDE)
MEANINGS = {
    ACCUMULATION: "Adding up the gradients of a tensor that has several, and storing `.grad`",
    COMMUNICATION: "Collectives, and waiting for them",
    OVERHEAD: "What compiled code does between its kernels, such as allocating memory",
    INPUT_COPIES: "Copying a replay's inputs to the addresses that its CUDA graph reads",
    AUTOTUNING: "Inductor timing several versions of a kernel",
    UNATTRIBUTED: "Compiled code whose owner cannot be shown",
    OPTIMIZER: "The optimizers' updates, compiled or not",
    GUARDS: "Dynamo checking that compiled code still applies",
    DATA_LOADER: "Waiting for a DataLoader's next batch",
    OUTSIDE: "Code in no module and no graph, such as the loop itself",
    TOP_LEVEL: "The model's own code, outside its submodules",
}


@dataclass(frozen=True, eq=False)
class Share:
    """One node's part in a call. The nodes of a call share its time equally."""

    phase: str
    owner: Owner | None = None
    row: str | None = None  # without an owner, one of the names above
    op: str = ""
    graph: str | None = None
    node: str | None = None

    def phase_if(self, in_backward: bool) -> str:
        """A forward graph that runs during the backward is being recomputed, by a checkpoint."""
        return RECOMPUTE if in_backward and self.phase == FORWARD else self.phase


@dataclass(eq=False)
class Call:
    name: str | None  # as a trace shows it; None if it may run any operators, as `cond` does
    is_generated: bool  # a kernel of Inductor's
    shares: list[Share]  # never empty
    flops: int = 0  # as the log gives them, for a trace without shapes
    is_guess: bool = False  # only the name of a kernel says that it is this call's

    @property
    def is_cpp(self) -> bool:
        return self.is_generated and (self.name or "").startswith("cpp_")

    @property
    def owners(self) -> list[tuple[Place | None, str | None]]:
        owners = [(share.owner, share.row) for share in self.shares]
        return [owner for index, owner in enumerate(owners) if owner not in owners[:index]]


def share_of(node: Node) -> Share:
    target = node.final.get("target", "")
    op = target.rpartition(".")[0] if target.count(".") == 2 else target  # without the overload
    share = Share(node.phase, None, UNATTRIBUTED, op, node.graph.id, node.name)
    if node.is_accumulation:
        return replace(share, row=ACCUMULATION)
    return replace(share, owner=node.owner, row=None) if node.owner else share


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
        return replace(share, owner=None, row=UNATTRIBUTED)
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
