"""Whose work a node does, and in which phase of the step."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphlog.analysis.breakdown import owner_of, traced_sources
from graphlog.format.events import Place
from graphlog.logs.model import Node

FORWARD, BACKWARD, RECOMPUTE = PHASES = ("forward", "backward", "recompute")
# The names of the time that belongs to no module.
ACCUMULATION, COMMUNICATION = "(gradient accumulation)", "(communication)"
UNATTRIBUTED, OUTSIDE = "unattributed", "outside"


@dataclass(frozen=True, eq=False)
class Share:
    """One node's part in a call. The nodes of a call share its time equally."""

    phase: str
    owner: Place | None = None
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
    sources = _sources(node)
    target = node.final.get("target", "")
    op = target.rpartition(".")[0] if target.count(".") == 2 else target  # without the overload
    share = Share(_phase(node, sources), None, UNATTRIBUTED, op, node.graph.id, node.name)
    if sources and all(source.traced.get("role") == "accumulation" for source in sources):
        return replace(share, instead=ACCUMULATION)
    is_retraced = len(sources) == 1 and sources[0].graph.is_whole_step
    owner = owner_of(sources[0] if is_retraced else node)
    return replace(share, owner=owner, instead=None) if owner else share


def _sources(node: Node) -> list[Node]:
    """When a `make_fx` graph is compiled it is traced again, and only the first trace saw the
    backward run.
    """
    sources = []
    for source in traced_sources(node):
        created = source.created or {}
        origin = source.graph.compile.node(created.get("origin_graph"), created.get("origin_node"))
        is_retrace = origin and origin.graph.is_whole_step and "role" not in source.traced
        sources += traced_sources(origin) if origin and is_retrace else [source]
    return list(dict.fromkeys(sources))


def _phase(node: Node, sources: list[Node]) -> str:
    """What a forward graph runs is forward, even a piece of the backward that the partitioner has
    moved there.
    """
    if node.graph.purpose == "forward":
        return FORWARD
    if sources and all(source.traced.get("role") == "recompute" for source in sources):
        return RECOMPUTE
    if any(source.is_backward for source in sources) or (node.graph.compile_id or "").startswith(
        "!"
    ):
        return BACKWARD
    if node.graph.purpose == "backward":
        return RECOMPUTE if sources else BACKWARD
    return FORWARD


def as_called_by(caller: Share, share: Share, blocks: list[Place]) -> Share:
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
    module, own = share.owner.get("module", ""), caller.owner.get("module", "")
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
    return replace(share, owner=owner | {"custom": caller.owner.get("custom", {}) | labels})
