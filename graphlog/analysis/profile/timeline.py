"""What the device did over time: when it was busy, what it waited for, and the course of a step."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

from graphlog.analysis import wording
from graphlog.analysis.breakdown import TOP_LEVEL, Sums
from graphlog.analysis.profile import shares
from graphlog.analysis.profile.executions import is_collective_kernel
from graphlog.analysis.profile.intervals import Intervals
from graphlog.analysis.profile.join import Charge, Join
from graphlog.logs.profiler_trace import Range

IDLE = "idle"
_SLICES = 400  # of the course of a step


@dataclass
class Timeline:
    """In microseconds, from the first kernel or copy to the last."""

    span: float = 0
    busy: float = 0
    exposed_communication: float = 0  # a collective runs, and no computation does
    idle_by_cause: Sums = field(default_factory=Sums)
    exposed_by_cause: Sums = field(default_factory=Sums)

    @property
    def idle(self) -> float:
        return self.span - self.busy

    def add(self, other: Timeline) -> None:
        self.span += other.span
        self.busy += other.busy
        self.exposed_communication += other.exposed_communication
        self.idle_by_cause.add(other.idle_by_cause)
        self.exposed_by_cause.add(other.exposed_by_cause)

    def data(self) -> dict[str, object]:
        return {
            "span": self.span,
            "busy": self.busy,
            "idle": self.idle,
            "exposed_communication": self.exposed_communication,
            "idle_by_cause": self.idle_by_cause.largest_first(),
            "exposed_by_cause": self.exposed_by_cause.largest_first(),
        }


def timeline_of(join: Join) -> Timeline:
    """Where steps were left out, the time between the others is left out too."""
    steps, total = join.steps.kept, Timeline()
    groups: list[int] = []  # by step; steps that follow each other have the same number
    for before, step in zip([None, *steps], steps, strict=False):
        is_next = before and step.start - before.end < (step.end - step.start) / 2
        groups.append(groups[-1] if is_next else len(groups))
    activity = _Activity(join)
    for group in dict.fromkeys(groups):
        charges = [c for c in join.charges if groups[c.step or 0] == group]
        earlier = join.trace.unlaunched if group == 0 and not join.trace.metadata else []
        if charges or earlier:
            total.add(_timeline(charges, earlier, activity))
    return total


def _timeline(charges: list[Charge], earlier: list[Range], activity: _Activity) -> Timeline:
    work = [(charge.range, charge.call.shares[0].row == shares.COMMUNICATION) for charge in charges]
    work += [(each, is_collective_kernel(each.name)) for each in earlier]
    busy = Intervals((each.ts, each.end) for each, _ in work)
    start, end = min(each.ts for each, _ in work), max(each.end for each, _ in work)
    timeline = Timeline(end - start, busy.length)
    for first, last in busy.gaps(start, end):
        timeline.idle_by_cause.add(activity.during(first, last))
    computing = Intervals((e.ts, e.end) for e, talks in work if not talks and e.cat == "kernel")
    followers = [charge for charge in charges if charge.call.shares[0].row != shares.COMMUNICATION]
    followers.sort(key=lambda charge: charge.range.ts)
    counted_until = start
    for collective in sorted((each for each, talks in work if talks), key=lambda each: each.ts):
        gaps = computing.gaps(max(collective.ts, counted_until), collective.end)
        counted_until = max(counted_until, collective.end)
        if exposed := sum(last - first for first, last in gaps):
            cause = collective.args.collective or collective.name.partition("(")[0]
            index = bisect_left(followers, collective.end, key=lambda charge: charge.range.ts)
            if index < len(followers) and (waiting := _name_of(followers[index])) != shares.OUTSIDE:
                cause += f", for which {waiting} waits"
            timeline.exposed_communication += exposed
            timeline.exposed_by_cause[cause] += exposed
    return timeline


def _name_of(charge: Charge) -> str:
    share = charge.call.shares[0]
    return share.row or (share.owner or {}).get("module") or TOP_LEVEL


class _Activity:
    """What the CPU was doing. The backward's thread counts while the main thread waits for it."""

    def __init__(self, join: Join) -> None:
        self._trace = join.trace
        by_thread: dict[bool, list[Charge]] = {True: [], False: []}
        main = join.executions.threads[0]
        for charge in sorted(join.on_cpu, key=lambda charge: charge.range.ts):
            outermost = charge.execution
            while outermost.outer:
                outermost = outermost.outer
            if outermost is main or charge.execution.in_backward:
                by_thread[outermost is main].append(charge)
        self._main, self._backward = by_thread[True], by_thread[False]
        self._in_backward = Intervals((c.range.ts, c.range.end) for c in self._backward)

    def during(self, start: float, end: float) -> Sums:
        causes = Sums()
        pieces = list(_overlaps(self._backward, start, end))
        for gap in self._in_backward.gaps(start, end):
            pieces += _overlaps(self._main, *gap)
        for charge, time in pieces:
            causes[self._cause(charge)] += time
        if (rest := end - start - sum(causes.values())) > 1e-3:
            causes["nothing that the trace shows"] += rest
        return causes

    def _cause(self, charge: Charge) -> str:
        operator = charge.range
        if not any("Synchronize" in each.name for each in operator.with_descendants()):
            return _name_of(charge)
        line = wording.line_of(self._trace.line_at(operator.tid, operator.ts))
        return f"{operator.name}, which synchronizes, in {line or _name_of(charge)}"


def _overlaps(charges: list[Charge], start: float, end: float) -> Iterator[tuple[Charge, float]]:
    index = max(bisect_right(charges, start, key=lambda charge: charge.range.ts) - 1, 0)
    while index < len(charges) and (each := charges[index].range).ts < end:
        if (time := min(end, each.end) - max(start, each.ts)) > 0:
            yield charges[index], time
        index += 1


def course_of(join: Join, step: int) -> list[tuple[float, float, str]]:
    """The start, end and name of what mostly ran in each part of a step, from the step's start."""
    charges = [charge for charge in join.charges if charge.step == step]
    if not charges:
        return []
    start = min(charge.range.ts for charge in charges)
    width = max(max(charge.range.end for charge in charges) - start, 1e-3) / _SLICES
    slices: list[dict[str, float]] = [{IDLE: width} for _ in range(_SLICES)]
    for charge in charges:
        share, first, last = (
            charge.call.shares[0],
            charge.range.ts - start,
            charge.range.end - start,
        )
        name = charge.phase_of(share)
        if share.row in (shares.COMMUNICATION, *shares.NOT_IN_ROWS[1:]):
            name = share.row.strip("()")
        for index in range(int(first / width), min(int(last / width) + 1, _SLICES)):
            time = min(last, (index + 1) * width) - max(first, index * width)
            slices[index][name] = slices[index].get(name, 0) + time
            slices[index][IDLE] -= time
    course: list[tuple[float, float, str]] = []
    for index, times in enumerate(slices):
        name = max(times, key=times.__getitem__)
        begin = course.pop()[0] if course and course[-1][2] == name else index * width
        course.append((begin, (index + 1) * width, name))
    return course
