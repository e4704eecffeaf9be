"""What `graphlog profile` answers, for the page."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping, Item
from graphlog.analysis.profile import result
from graphlog.analysis.profile.shares import PHASES
from graphlog.logs.model import Compile
from graphlog.logs.run import Run
from graphlog.reporters.html.costs import Costs, Leaf, NodeName, Share
from graphlog.reporters.html.placement import root_of
from graphlog.reporters.text.breakdown import duration
from graphlog.reporters.text.profile import heading


class TimeCosts:
    """A step of one rank, which is the slowest unless another was asked for.

    Give it every compile with `add`.
    """

    def __init__(self, traces: str | os.PathLike[str], run: Run, rank: int | None) -> None:
        self.of_all_ranks = result.profile(traces, run, rank)
        self._rank, self._process = (
            self.of_all_ranks.slowest.rank,
            self.of_all_ranks.slowest.process,
        )
        self._profile = (
            result.profile(traces, run, self._rank)
            if self.of_all_ranks.ranks[1:]
            else self.of_all_ranks
        )
        self._leaves = list(self._profile.costs.values())
        self._timed = {(leaf.share.graph, leaf.share.node) for leaf in self._leaves}
        self._origins: dict[NodeName, list[NodeName]] = {}
        self._sources: dict[tuple[str, int], str] = {}

    def add(self, compile: Compile) -> None:
        """Takes its source lines, and the nodes of the joint graph that its timed nodes
        come from.
        """
        if compile.process != self._process:
            return
        self._sources |= compile.sources
        for node in compile.nodes():
            if (node.graph.id, node.name) in self._timed:
                elsewhere = [
                    each for each in node.sources if root_of(each.graph) != root_of(node.graph)
                ]
                self._origins[node.graph.id, node.name] = [
                    (each.graph.id, each.name) for each in elsewhere
                ]

    def costs(self) -> Costs:
        steps, per_step = self._profile.steps, self._profile.per_step(Grouping())
        groups: dict[tuple[str, ...], list[result.Cost]] = defaultdict(list)
        for leaf in self._leaves:
            if leaf.share.row not in per_step.extras:
                groups[
                    _module(leaf), wording.line_of(leaf.owner or {}), leaf.kernel, leaf.phase
                ].append(leaf)
        caption = f"on rank {self._rank}" if self._rank or self.of_all_ranks.ranks[1:] else ""
        headline, notes = next(heading(self.of_all_ranks)), list(self.of_all_ranks.notes)
        leaves = [self._leaf(group, steps) for group in groups.values()]
        return Costs(
            "time",
            headline,
            self._process.rank,
            PHASES,
            leaves,
            per_step.extras,
            list(self.of_all_ranks.gaps),
            notes,
            caption,
        )

    def _leaf(self, group: list[result.Cost], steps: int) -> Leaf:
        """The time that one line of one module got from one kernel."""
        first, owner = group[0], group[0].owner or {}
        details = [
            wording.some(
                list(
                    dict.fromkeys(leaf.share.op for leaf in group if leaf.share.op != leaf.kernel)
                ),
                4,
            )
        ]
        if len({(owner or {}).get("module") for owner, _ in first.call.owners}) > 1:
            details.append("a share of a kernel that also serves other modules")
        if len(first.call.shares) > len(group):
            whole = duration(first.time * len(first.call.shares) / steps)
            details.append(f"the whole kernel takes {whole}")
        return Leaf(
            module=_module(first),
            owner=owner,
            column=first.phase,
            value=sum(leaf.time for leaf in group) / steps,
            name=first.kernel,
            detail="; ".join(filter(None, details)),
            code=self._sources.get((owner.get("file", ""), owner.get("line", 0)), ""),
            nodes=list(
                dict.fromkeys(
                    (leaf.share.graph, leaf.share.node)
                    for leaf in group
                    if leaf.share.graph and leaf.share.node
                )
            ),
            shares=[share for leaf in group for share in self._shares(leaf, steps)],
        )

    def _shares(self, leaf: result.Cost, steps: int) -> Iterator[Share]:
        if leaf.share.graph and leaf.share.node:
            yield leaf.share.graph, leaf.share.node, leaf.time / steps
            origins = self._origins.get((leaf.share.graph, leaf.share.node), [])
            yield from ((graph, node, leaf.time / steps / len(origins)) for graph, node in origins)


def _module(leaf: result.Cost) -> str:
    return leaf.share.row or Grouping().name_of(Item(leaf.owner, {}))
