"""What `graphlog memory` answers: the peak of a step, and what is saved for the backward."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.memory.fit import Advice, advise
from graphlog.analysis.memory.listings import listings_of
from graphlog.analysis.memory.measured import MeasuredStep, SavedByCompile
from graphlog.analysis.memory.peak import Peak
from graphlog.analysis.memory.predicted import predicted_peak
from graphlog.analysis.memory.saved import Saved, saved_of
from graphlog.analysis.memory.tensors import saved_in_order
from graphlog.analysis.profile import diagnosis
from graphlog.analysis.profile.result import Profile, joins, profile, traces_of
from graphlog.format import trace_marks
from graphlog.logs.model import Process
from graphlog.logs.run import Run
from graphlog.runtime.errors import ExitStatus, GraphlogError

MEASURE = "`graphlog run --profile` measures a step, if the program runs six steps or more"


@dataclass
class Memory:
    saved: Saved
    peak: Peak | None = None
    step: MeasuredStep | None = None  # of the rank with the highest peak
    peaks: dict[int, int] = field(default_factory=dict)  # by rank
    advice: Advice | None = None

    def data(self, grouping: Grouping, against: Memory | None = None) -> dict[str, Any]:
        data = self.saved.data(grouping, against.saved if against else None)
        if self.peak:
            data["peak"] = self.peak.data(grouping, self.comparable_peak(against))
            data["peak"]["ranks"] = [{"rank": r, "bytes": size} for r, size in self.peaks.items()]
        return data | ({"fit": self.advice.data()} if self.advice else {})

    def comparable_peak(self, other: Memory | None) -> Peak | None:
        """A prediction leaves out much that a measurement has."""
        both = (
            other and other.peak and self.peak and other.peak.is_measured == self.peak.is_measured
        )
        return other.peak if other and both else None

    def add_advice(self, run: Run, limit: int | None, timed: Profile | None = None) -> None:
        """`timed` is the run's profile, if it has been made already."""
        if not self.step or not self.step.join.trace.metadata:
            raise GraphlogError(f"no answer: no step was measured; {MEASURE}", ExitStatus.NO_ANSWER)
        times = (timed or profile(traces_of(run), run, self.saved.rank)).per_step(Grouping()).rows
        forward_times = {module: row.get("forward", 0) for module, row in times.items()}
        self.advice = advise(self.step, forward_times, limit)


def memory_of(
    run: Run,
    rank: int | None = None,
    graph: str | None = None,
    trace: str | os.PathLike[str] | None = None,
) -> Memory:
    """`graph` is a graph's id or a compile id, and leaves out all else.

    `trace` was made with `profile_memory=True`. The default is the one that the run kept.
    """
    traces = trace or (None if graph else run.kept_traces(trace_marks.MEMORY_FOLDER))
    if traces:
        return _measured(run, rank, traces)
    saved = saved_of(run.only(rank), graph)
    graphs = [
        (compile, each)
        for compile in run.only(saved.rank).compiles()
        for each in saved.counted
        if each.listing.event in compile.events("tensors.listed")
    ]
    peak = predicted_peak(graphs)
    return Memory(saved, peak, None, {saved.rank: peak.bytes} if peak else {})


def _measured(run: Run, rank: int | None, traces: str | os.PathLike[str]) -> Memory:
    best: tuple[int, Peak, MeasuredStep] | None = None
    peaks, totals = {}, {}
    gaps: list[str] = []
    for own_rank, join in joins(traces, run, rank):
        step = MeasuredStep(join, _saved_by_compile(run, join.recorded.process))
        peak = step.peak()
        peaks[own_rank], totals[own_rank] = peak.bytes, sum(each.bytes for each in step.saved())
        gaps += diagnosis.gaps(join)
        if best is None or peak.bytes > best[1].bytes:
            best = own_rank, peak, step
    assert best
    own_rank, peak, step = best
    saved = Saved(own_rank, [], [], {}, [], [])
    if step.join.runs or step.join.is_same_process:
        recorded = run.only(step.join.recorded.process.rank)
        gaps += map(str, Coverage(run.only(rank if rank in run.ranks else None)).gaps())
        if any(compile.events("tensors.listed") for compile in recorded.outlines()):
            saved = saved_of(recorded)
    if step.join.trace.metadata and rank is None and (lacking := set(run.ranks) - peaks.keys()):
        traced = {log.process.rank for log in run.processes if log.counts["steps.profiled"]}
        gaps += [f"no step was measured on rank {each}; {MEASURE}" for each in lacking & traced]
    saved.rank, saved.measured, saved.gaps = own_rank, step.saved(), list(dict.fromkeys(gaps))
    saved.by_rank = dict(sorted(totals.items()))
    return Memory(saved, peak, step, dict(sorted(peaks.items())))


def _saved_by_compile(run: Run, process: Process) -> SavedByCompile:
    found = {}
    for compile in run.only(process.rank).compiles() if process.rank in run.ranks else ():
        if compile.process == process and len(listings := listings_of(compile)) == 1:
            found[compile.compile_id] = saved_in_order(listings[0], compile)
    return found
