"""The time of a step, by the code that caused it: what `graphlog profile` answers."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.breakdown import FLOPS, Breakdown, Grouping, Item, Measure, Sums
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.profile import diagnosis, shares
from graphlog.analysis.profile.compiled_code import interruptions
from graphlog.analysis.profile.executions import operator_name
from graphlog.analysis.profile.flops import has_flops, peak_of
from graphlog.analysis.profile.join import BETWEEN_OPERATORS, Join
from graphlog.analysis.profile.schedules import RecordedProcess, read_schedules
from graphlog.analysis.profile.shares import NOT_IN_ROWS, PHASES, Call
from graphlog.analysis.profile.timeline import Timeline, course_of, timeline_of
from graphlog.format import trace_marks
from graphlog.format.events import Owner
from graphlog.logs.model import Process
from graphlog.logs.profiler_trace import Trace, find_traces, read_trace
from graphlog.logs.run import Run
from graphlog.runtime.errors import ExitStatus, GraphlogError

TIME = Measure((*PHASES, "shared", FLOPS), PHASES, noise=0.2)
# By device, how much two runs of the same code differ even if their own steps agree.
_RUN_TO_RUN = {"cpu": 0.2, "cuda": 0.03, "xpu": 0.03}


@dataclass
class Cost:
    """The time that one node or one eager module got from one kernel or operator."""

    kernel: str  # on the CPU, Inductor's kernel or the operator
    share: shares.Share
    phase: str
    call: Call
    by_step: dict[int, float] = field(default_factory=dict)  # microseconds, over all ranks
    flops: float = 0

    @property
    def time(self) -> float:
        return sum(self.by_step.values())

    @property
    def owner(self) -> Owner | None:
        return self.share.owner


class Rank(NamedTuple):
    rank: int
    process: Process  # whose graphs it ran
    durations: list[float]  # the wall time of each step
    rows: dict[str, float]  # the time of all its steps, by module or by the name of a row
    course: list[tuple[float, float, str]]  # of its median step

    @property
    def communication(self) -> float:
        return self.rows.get(shares.COMMUNICATION, 0.0)

    @property
    def own_time(self) -> float:
        """Per step. Communication is left out, since the faster ranks spend it waiting."""
        return (sum(self.durations) - self.communication) / len(self.durations)


@dataclass
class Profile:
    device: str = "cpu"
    unit: str = "step"  # or `call`, or `trace`, if the trace shows no loop
    contents: str = ""  # of a step
    peak_flops: float | None = None
    ranks: list[Rank] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    interruptions: list[str] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    gaps: dict[str, None] = field(default_factory=dict)
    costs: dict[tuple[object, ...], Cost] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """Of all ranks together."""
        return sum(len(rank.durations) for rank in self.ranks)

    @property
    def durations(self) -> list[float]:
        return [duration for rank in self.ranks for duration in rank.durations]

    def add(self, join: Join, rank: int) -> None:
        steps = join.steps.kept
        self.device, self.unit, self.contents = (
            join.trace.device,
            join.steps.unit,
            steps[0].contents,
        )
        self.peak_flops = self.peak_flops or peak_of(join.trace.device_name)
        rows = Sums()
        for cost in costs_of(join):
            share = cost.share
            rows[Grouping().name_of(Item(share.owner, {}, row=share.row))] += cost.time
            key = (cost.kernel, cost.phase, repr(share), repr(cost.call.owners), cost.call.is_guess)
            if (known := self.costs.setdefault(key, cost)) is not cost:
                known.flops += cost.flops
                for step, time in cost.by_step.items():
                    known.by_step[step] = known.by_step.get(step, 0) + time
        durations = [step.end - step.start for step in steps]
        median = durations.index(sorted(durations)[len(durations) // 2])
        if self.unit == "trace" and join.runs:  # a graph that nothing marks, such as make_fx's
            count = min(join.runs.values())
            self.unit, durations = "call", [durations[0] / count] * count
        process = join.recorded.process
        self.ranks.append(Rank(rank, process, durations, rows, course_of(join, median)))
        self.ranks.sort(key=lambda each: each.rank)
        if self.device != "cpu":
            self.timeline.add(timeline_of(join))
        self.notes |= dict.fromkeys(diagnosis.notes(join, rank))
        self.gaps |= dict.fromkeys(diagnosis.gaps(join))

    def breakdown(self, grouping: Grouping) -> Breakdown:
        """Of all steps and ranks together."""
        extras, items = Sums.fromkeys(NOT_IN_ROWS, 0.0), []
        by_step: dict[str, dict[int, float]] = {}
        is_by_code = grouping.by not in ("op", "kernel")
        has_owners = any(cost.owner is not None for cost in self.costs.values())
        for cost in self.costs.values():
            share, time = cost.share, cost.time
            # Without modules, a trace still has operators.
            is_operator = share.row == shares.OUTSIDE and cost.kernel != BETWEEN_OPERATORS
            if share.row in NOT_IN_ROWS and (is_by_code or has_owners or not is_operator):
                extras[name := share.row] += time
            else:
                names = Grouping() if not is_by_code else grouping
                owners = {names.name_of(Item(o, {}, row=row)) for o, row in cost.call.owners}
                shared = time if len(owners) > 1 or cost.call.is_guess else 0.0
                values = {cost.phase: time, "shared": shared, FLOPS: cost.flops}
                item = Item(share.owner, values, share.op or cost.kernel, cost.kernel, share.row)
                items.append(item)
                name = grouping.name_of(item)
            for key in (name, "total"):
                times = by_step.setdefault(key, {})
                for step, part in cost.by_step.items():
                    times[step] = times.get(step, 0) + part
        breakdown = Breakdown.of(items, TIME, grouping, extras)
        count = len(by_step.get("total", ()))
        for name, times in by_step.items():
            lowest = min(times.values()) if len(times) == count else 0
            breakdown.noise[name] = (max(times.values()) - lowest) * count
        breakdown.run_to_run = _RUN_TO_RUN[self.device]
        return breakdown

    def per_step(self, grouping: Grouping) -> Breakdown:
        """With several ranks, their mean."""
        return self.breakdown(grouping).divided_by(self.steps)

    @property
    def slowest(self) -> Rank:
        """The rank that the others wait for."""
        return max(self.ranks, key=lambda rank: rank.own_time)

    def extra_time(self) -> dict[str, float]:
        """Per step, how much longer the slowest rank takes for each row than the others do."""
        slowest, extra = self.slowest, Sums()
        others = [rank for rank in self.ranks if rank is not slowest]
        for rank in self.ranks if others else []:
            weight = (1 if rank is slowest else -1 / len(others)) / len(rank.durations)
            extra.add({name: time * weight for name, time in rank.rows.items()})
            if self.device != "cpu":
                extra["idle"] += (sum(rank.durations) - sum(rank.rows.values())) * weight
        extra.pop(shares.COMMUNICATION, None)
        return {name: time for name, time in extra.largest_first().items() if time > 0}

    def data(self, grouping: Grouping, against: Profile | None = None) -> dict[str, Any]:
        """For `--json`. The other run is scaled to this one's number of steps."""
        other = against.per_step(grouping).divided_by(1 / self.steps) if against else None
        data = {"device": self.device, **self.breakdown(grouping).data(other)}
        for part in filter(None, (data, data.get("against"))):
            part["data_loader"] = part.pop(shares.DATA_LOADER)
            part["outside"] += part["optimizer"] + part["guards"] + part["data_loader"]
        if self.device != "cpu":
            data["timeline"] = self.timeline.data()
        if against:
            data["against"]["interruptions"] = against.interruptions
        return data | {
            "steps": max(len(rank.durations) for rank in self.ranks),
            "unit": self.unit,
            "contents": self.contents,
            "ranks": [
                {
                    "rank": rank.rank,
                    "steps": len(rank.durations),
                    "durations": rank.durations,
                    "total": sum(rank.rows.values()),
                    "communication": rank.communication,
                }
                for rank in self.ranks
            ],
            "slowest_rank": self.slowest.rank,
            "interruptions": self.interruptions,
            "notes": list(self.notes),
            "gaps": list(self.gaps),
        }


def costs_of(join: Join) -> Iterator[Cost]:
    costs: dict[tuple[Call, str, bool], list[Cost]] = {}
    for charge in join.charges:
        call, kernel = charge.call, operator_name(charge.range)
        if (key := (call, kernel, charge.execution.in_backward)) not in costs:
            costs[key] = [Cost(kernel, each, charge.phase_of(each), call) for each in call.shares]
        step, part = charge.step or 0, charge.range.dur / len(call.shares)
        for cost in costs[key]:
            cost.by_step[step] = cost.by_step.get(step, 0) + part
        if charge.flops:  # not the pointwise operators that are fused into a matrix product
            computing = [cost for cost in costs[key] if has_flops(cost.share.op)] or costs[key]
            for cost in computing:
                cost.flops += charge.flops / len(computing)
    return (cost for found in costs.values() for cost in found)


def traces_of(run: Run) -> Path:
    if traces := run.kept_traces(trace_marks.TIME_FOLDER):
        return traces
    raise GraphlogError(
        "the run kept no trace. Name one, or record with `graphlog run --profile`, where the "
        "program must call its model at least twice after its last compile",
        ExitStatus.NO_ANSWER,
    )


def joins(traces: str | os.PathLike[str], run: Run, rank: int | None) -> Iterator[tuple[int, Join]]:
    """Each trace of a folder with its rank, one at a time."""
    processes, ranks = read_schedules(run), set()
    for file in find_traces(traces):
        trace = read_trace(file)
        recorded = _process_of(trace, processes)
        ranks.add(own_rank := trace.rank if trace.rank is not None else recorded.process.rank)
        if rank in (None, own_rank):
            yield own_rank, Join(trace, recorded)
        del trace
        gc.collect()  # its executions refer to each other
    if rank not in (None, *ranks):
        raise GraphlogError(f"{traces} has no trace of rank {rank}, only of {wording.ranks(ranks)}")


def profile(
    traces: str | os.PathLike[str],
    run: Run,
    rank: int | None = None,
    each: Callable[[Join], None] | None = None,
) -> Profile:
    """Joins a trace, or a folder of them, to a run. It passes each join to `each`."""
    result, uses_log = Profile(), False
    for own_rank, join in joins(traces, run, rank):
        if result.ranks and join.trace.device != result.device:
            message = f"{traces} has traces with GPU time and traces without; name one of them"
            raise GraphlogError(message)
        diagnosis.require_an_answer(join)
        result.add(join, own_rank)
        uses_log |= bool(join.runs or join.not_joined or join.is_same_process)
        if each:
            each(join)
        del join
    if uses_log and run.ranks:
        coverage = Coverage(run.only(rank if rank in run.ranks else None))
        # A rank that recorded nothing is joined to another's graphs, and a note says so.
        coverage.expects_all_ranks = False
        result.gaps = dict.fromkeys(map(str, coverage.gaps())) | result.gaps
        result.interruptions = interruptions(coverage.run)
    return result


def _process_of(trace: Trace, processes: list[RecordedProcess]) -> RecordedProcess:
    """The traced process itself, or else the same rank.

    A rank that recorded nothing may run another rank's graphs.
    """
    pids = {ranges[0].pid for ranges in trace.threads}

    def likeness(each: RecordedProcess) -> tuple[object, ...]:
        is_same_rank = trace.rank in (None, each.process.rank)
        return (
            bool(trace.metadata)
            and trace.path.stem == f"rank{each.process.rank}-{each.process.pid}",
            bool(each.schedules),
            is_same_rank,
            each.process.pid in pids,
            -each.process.rank,
            each.started,
        )

    return max(processes, key=likeness, default=RecordedProcess(Process("", 0, 0)))
