"""What `graphlog profile` answers, for the page."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping, Item
from graphlog.analysis.profile import result
from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.shares import PHASES
from graphlog.logs.model import Compile, Process
from graphlog.logs.run import Run
from graphlog.reporters.html.costs import Costs, Leaf, NodeName, Share
from graphlog.reporters.html.placement import root_of
from graphlog.reporters.text.breakdown import duration


class TimeCosts:
    """A step of one rank, which is the slowest unless another was asked for.

    Give it every compile with `add`.
    """

    def __init__(self, traces: str | os.PathLike[str], run: Run, rank: int | None) -> None:
        # A rank that recorded nothing is joined to another rank's graphs.
        processes: dict[int, Process] = {}

        def note_process(join: Join) -> None:
            process = join.recorded.process
            processes[process.rank if join.trace.rank is None else join.trace.rank] = process

        self._profile = result.profile(traces, run, rank, note_process)
        self._rank = self._profile.slowest_rank()
        self._process = processes[self._rank]
        self._leaves = [leaf for leaf in self._profile.leaves if leaf.rank == self._rank]
        self._timed = {(leaf.graph, leaf.node) for leaf in self._leaves}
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
        profile, steps = self._profile, self._profile.steps[self._rank]
        per_step = replace(profile, leaves=self._leaves).breakdown(Grouping()).divided_by(steps)
        groups: dict[tuple[str, ...], list[result.Leaf]] = defaultdict(list)
        for leaf in self._leaves:
            if leaf.instead not in per_step.extras:
                groups[
                    _module(leaf), wording.line_of(leaf.owner or {}), leaf.kernel, leaf.phase
                ].append(leaf)
        notes = [f"this is the mean of {wording.plural(steps, 'step')}", *profile.notes]
        if len(profile.steps) > 1:
            notes[0] += f" on the slowest of {wording.ranks(profile.steps)}; `--rank` picks another"
        gaps = (
            []
            if profile.is_complete
            else ["some compiled code in the trace could not be joined to the log"]
        )
        headline = (
            f"a step takes {duration(per_step.total)} of "
            f"{'GPU' if profile.device == 'cuda' else 'CPU'} time"
        )
        headline += f" on rank {self._rank}" if set(profile.steps) != {0} else ""
        leaves = [self._leaf(group, steps) for group in groups.values()]
        return Costs(
            "time", headline, self._process.rank, PHASES, leaves, per_step.extras, gaps, notes
        )

    def _leaf(self, group: list[result.Leaf], steps: int) -> Leaf:
        """The time that one line of one module got from one kernel."""
        first, owner = group[0], group[0].owner or {}
        details = [
            wording.some(
                list(dict.fromkeys(leaf.op for leaf in group if leaf.op != leaf.kernel)), 4
            )
        ]
        if result.Profile(leaves=group).breakdown(Grouping()).rows[_module(first)]["shared"]:
            details.append("a share of a kernel that also serves other modules")
        return Leaf(
            module=_module(first),
            owner=owner,
            column=first.phase,
            value=sum(leaf.time for leaf in group) / steps,
            name=first.kernel,
            detail="; ".join(filter(None, details)),
            code=self._sources.get((owner.get("file", ""), owner.get("line", 0)), ""),
            nodes=list(
                dict.fromkeys((leaf.graph, leaf.node) for leaf in group if leaf.graph and leaf.node)
            ),
            shares=[share for leaf in group for share in self._shares(leaf, steps)],
        )

    def _shares(self, leaf: result.Leaf, steps: int) -> Iterator[Share]:
        if leaf.graph and leaf.node:
            yield leaf.graph, leaf.node, leaf.time / steps
            origins = self._origins.get((leaf.graph, leaf.node), [])
            yield from ((graph, node, leaf.time / steps / len(origins)) for graph, node in origins)


def _module(leaf: result.Leaf) -> str:
    return leaf.instead or Grouping().name_of(Item(leaf.owner, {}))
