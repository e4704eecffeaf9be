"""The time in the traces of all ranks, charged to the code that caused it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Breakdown, Grouping, Item, Measure
from graphlog.analysis.profile import diagnosis
from graphlog.analysis.profile.executions import operator_name
from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.schedules import RecordedProcess, read_schedules
from graphlog.analysis.profile.shares import (
    COMMUNICATION,
    FORWARD,
    OUTSIDE,
    PHASES,
    RECOMPUTE,
    UNATTRIBUTED,
    Call,
    Share,
)
from graphlog.format.events import Place
from graphlog.logs.profiler_trace import Trace, find_traces, read_trace
from graphlog.logs.run import Run
from graphlog.runtime.errors import GraphlogError

TIME = Measure((*PHASES, "shared"), PHASES, noise=0.2)


@dataclass(frozen=True)
class Leaf:
    """The time that one node got from one kernel or operator, over a rank's whole trace."""

    rank: int
    kernel: str  # on the CPU, Inductor's kernel or the operator
    op: str
    phase: str
    time: float  # microseconds
    owner: Place | None
    # Without an owner: `(gradient accumulation)`, `(communication)`, `unattributed` or `outside`.
    instead: str | None
    graph: str | None = None
    node: str | None = None
    # The `owner` and `instead` of all the nodes in the call, if it has several.
    kernel_owners: tuple[tuple[Place | None, str | None], ...] = ()


@dataclass
class Profile:
    device: str = "cpu"
    leaves: list[Leaf] = field(default_factory=list)
    steps: Counter[int] = field(default_factory=Counter)  # by rank
    notes: dict[str, None] = field(default_factory=dict)  # what the reader should know, each once
    is_complete: bool = True  # false if a graph in the trace could not be joined

    def breakdown(self, grouping: Grouping) -> Breakdown:
        extras = {UNATTRIBUTED: 0.0, OUTSIDE: 0.0}
        items = []
        unowned: dict[str, Counter[str]] = {}
        for leaf in self.leaves:
            if leaf.instead in extras:
                extras[leaf.instead or ""] += leaf.time
                continue
            rows = {
                instead or grouping.name_of(Item(owner, {}))
                for owner, instead in leaf.kernel_owners
            }
            is_shared = (
                len(rows) > 1 if grouping.by not in ("op", "kernel") else _has_several_modules(leaf)
            )
            values = {leaf.phase: leaf.time, "shared": leaf.time if is_shared else 0.0}
            if leaf.instead and grouping.by not in ("op", "kernel"):
                unowned.setdefault(leaf.instead, Counter()).update(values)
            else:
                items.append(Item(leaf.owner, values, leaf.op, leaf.kernel))
        breakdown = Breakdown.of(items, TIME, grouping, extras)
        breakdown.rows = dict(
            sorted((breakdown.rows | unowned).items(), key=lambda row: -TIME.total(row[1]))
        )
        return breakdown

    def per_step(self, grouping: Grouping) -> Breakdown:
        """With several ranks, their mean."""
        return self.breakdown(grouping).divided_by(self.steps.total())

    def ranks(self) -> list[dict[str, Any]]:
        totals, communication = dict.fromkeys(self.steps, 0.0), dict.fromkeys(self.steps, 0.0)
        for leaf in self.leaves:
            totals[leaf.rank] += leaf.time
            communication[leaf.rank] += leaf.time if leaf.instead == COMMUNICATION else 0
        return [
            {
                "rank": rank,
                "steps": steps,
                "total": totals[rank],
                "communication": communication[rank],
            }
            for rank, steps in sorted(self.steps.items())
        ]

    def slowest_rank(self) -> int:
        """Communication is left out, because the faster ranks spend it waiting for the slowest."""
        return int(
            max(
                self.ranks(),
                key=lambda rank: (rank["total"] - rank["communication"]) / rank["steps"],
            )["rank"]
        )

    def data(self, grouping: Grouping, against: Profile | None = None) -> dict[str, Any]:
        """For `--json`. The other run is scaled to this one's number of steps."""
        other = against.per_step(grouping).divided_by(1 / self.steps.total()) if against else None
        data = {
            "device": self.device,
            **self.breakdown(grouping).data(other),
            "steps": max(self.steps.values()),
        }
        return data | {
            "ranks": self.ranks(),
            "slowest_rank": self.slowest_rank(),
            "notes": list(self.notes),
        }


def _has_several_modules(leaf: Leaf) -> bool:
    return (
        len({instead or (owner or {}).get("module") for owner, instead in leaf.kernel_owners}) > 1
    )


def profile(
    traces: str | os.PathLike[str],
    run: Run,
    rank: int | None = None,
    each: Callable[[Join], None] | None = None,
) -> Profile:
    """Joins a trace, or a folder of them, to a log.

    It holds one trace at a time, and passes each join to `each`.
    """
    files, result, other_ranks = find_traces(traces), Profile(), set()
    processes = read_schedules(run)
    for file in files:
        trace = read_trace(file)
        recorded = _process_of(trace, processes)
        trace_rank = trace.rank if trace.rank is not None else recorded.process.rank
        if rank not in (None, trace_rank):
            other_ranks.add(trace_rank)
            continue
        if result.steps and trace.device != result.device:
            raise GraphlogError(
                f"{traces} has traces with GPU time and traces without; name one of them"
            )
        join = Join(trace, recorded)
        diagnosis.require_an_answer(join)
        _add(result, join, trace_rank)
        if each:
            each(join)
    if not result.steps:
        raise GraphlogError(
            f"{traces} has no trace of rank {rank}, only of {wording.ranks(other_ranks)}"
        )
    return result


def _process_of(trace: Trace, processes: list[RecordedProcess]) -> RecordedProcess:
    """The traced process itself, or else the same rank.

    A rank that recorded nothing may run another rank's graphs.
    """
    diagnosis.require_calls(processes)
    pids = {ranges[0].pid for ranges in trace.threads}

    def likeness(each: RecordedProcess) -> tuple[object, ...]:
        is_same_rank = trace.rank in (None, each.process.rank)
        return (
            bool(each.schedules),
            is_same_rank,
            each.process.pid in pids,
            -each.process.rank,
            each.started,
        )

    return max(processes, key=likeness)


def _add(result: Profile, join: Join, rank: int) -> None:
    result.device = join.trace.device
    result.steps[rank] += join.marked_steps or min(join.runs.values(), default=1)
    result.leaves += _leaves(join, rank)
    result.notes |= dict.fromkeys(diagnosis.notes(join, rank))
    result.is_complete &= not join.not_joined


def phase_of(share: Share, in_backward: bool) -> str:
    """A forward graph that runs during the backward is being recomputed, by a checkpoint around the
    compiled code.
    """
    return RECOMPUTE if in_backward and share.phase == FORWARD else share.phase


def _leaves(join: Join, rank: int) -> Iterator[Leaf]:
    times: dict[tuple[Call, str, bool], float] = {}
    for each, call, in_backward in join.charges:
        key = (call, operator_name(each), in_backward)
        times[key] = times.get(key, 0) + each.dur
    for (call, kernel, in_backward), time in times.items():
        owners = tuple(call.owners) if len(call.shares) > 1 else ()
        for share in call.shares:
            phase, part = phase_of(share, in_backward), time / len(call.shares)
            op = share.op or kernel
            yield Leaf(
                rank,
                kernel,
                op,
                phase,
                part,
                share.owner,
                share.instead,
                share.graph,
                share.node,
                owners,
            )
    yield from (
        Leaf(rank, "", "", FORWARD, time, None, instead)
        for instead, time in join.between.items()
        if time
    )
