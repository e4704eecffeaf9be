"""Joins one trace to the graphs of one process, so that each piece of its time is charged exactly
once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from graphlog.analysis.profile import executions
from graphlog.analysis.profile.alignment import Mismatch, align, occurrences
from graphlog.analysis.profile.executions import (
    Execution,
    Executions,
    is_graph_launch,
    operator_name,
)
from graphlog.analysis.profile.replays import align_replay, find_in_replay
from graphlog.analysis.profile.schedules import RecordedProcess, Schedule
from graphlog.analysis.profile.shares import (
    BACKWARD,
    COMMUNICATION,
    FORWARD,
    OUTSIDE,
    UNATTRIBUTED,
    Call,
    Share,
)
from graphlog.logs.profiler_trace import Range, Trace

_MIN_CALLS_TO_RECOGNISE = 3  # for a `make_fx` graph, which nothing marks in a trace

_Pairs = list[tuple[Range, Call | None]]


class Charge(NamedTuple):
    """An operator, or on a GPU a kernel, and the call that it belongs to."""

    range: Range
    call: Call
    in_backward: bool


class NotJoined(NamedTuple):
    """Why a graph in the trace has no owners."""

    compile_id: str | None
    reason: str | None  # how it differs from the log's graph; None if the log has no such graph


@cache
def _nobody(instead: str, phase: str) -> Call:
    return Call(None, False, [Share(phase, None, instead)])


class Join:
    def __init__(self, trace: Trace, recorded: RecordedProcess) -> None:
        self.trace, self.recorded = trace, recorded
        self.charges: list[Charge] = []
        self.between = {UNATTRIBUTED: 0.0, OUTSIDE: 0.0}  # CPU time that is in no operator
        self.runs: Counter[Schedule] = Counter()
        self.not_joined: Counter[NotJoined] = Counter()
        self.lacks_cpp_kernels = self.has_users_replays = self.has_ambiguous_graphs = False
        # The name for them all, by the block that was traced.
        self.blocks_not_told_apart: dict[str, str] = {}
        self._on_gpu = trace.device == "cuda"
        self._aligned: dict[
            tuple[Schedule, bool, tuple[str, ...]], list[Call | None] | Mismatch
        ] = {}
        self._replayed: dict[tuple[str, ...], tuple[list[Call | None], list[Schedule]]] = {}
        self.is_same_process = _was_recording(recorded, trace)
        found = Executions(trace)
        self.marked_steps = found.marked_steps
        for execution in found.all:
            self._join(execution)
        self.charges += (
            Charge(each, _nobody(UNATTRIBUTED, FORWARD), False) for each in trace.unlaunched
        )

    def _join(self, execution: Execution) -> None:
        is_one_graph = execution.kind == "inductor" or (
            execution.kind == "autograd" and self._is_fx(execution)
        )
        pairs = self._join_graph(execution) if is_one_graph else self._search(execution)
        phase = BACKWARD if execution.in_backward else FORWARD
        for each, call in self._in_block(execution, pairs):
            self._charge(each, call or _nobody(UNATTRIBUTED, phase), execution.in_backward)
        if execution.range and not self._on_gpu:
            inside = [
                *execution.operators,
                *(inner.range for inner in execution.inner if inner.range),
            ]
            rest = execution.range.dur - sum(each.dur for each in inside)
            self.between[UNATTRIBUTED if is_one_graph else OUTSIDE] += max(rest, 0)

    def _in_block(self, execution: Execution, pairs: _Pairs) -> _Pairs:
        blocks = self.recorded.blocks.get(execution.compile_id)
        if not blocks or not any(call and call.shares[0].graph for _, call in pairs):
            return pairs
        if (block := blocks.named_by(execution.marks)) is None:
            block = self.blocks_not_told_apart[blocks.traced_for] = blocks.together
        return [(each, call and blocks.as_run_by(block, call)) for each, call in pairs]

    def _is_fx(self, execution: Execution) -> bool:
        """Whether the graph's operators lie directly in this range, and not in one of Inductor's
        within it.
        """
        is_inductor = any(inner.kind == "inductor" for inner in execution.inner)
        return not is_inductor or bool(execution.compile_id and self._candidates(execution))

    def _charge(self, each: Range, call: Call, in_backward: bool) -> None:
        is_collective = executions.is_collective(each)
        for piece in each.gpu_work() if self._on_gpu else (each,):
            if (is_collective and not self._on_gpu) or executions.is_collective_kernel(piece):
                self.charges.append(
                    Charge(piece, _nobody(COMMUNICATION, call.shares[0].phase), in_backward)
                )
            elif self._on_gpu or not piece.is_launch:
                self.charges.append(Charge(piece, call, in_backward))

    def _candidates(self, execution: Execution) -> list[Schedule]:
        return [
            schedule
            for schedule in self.recorded.schedules
            if schedule.is_inductor == (execution.kind == "inductor")
            and (
                execution.compile_id is None or schedule.compile_id in (execution.compile_id, None)
            )
            and (schedule.is_inductor or schedule.purpose in ("forward", "backward"))
            and (schedule.purpose != ("forward" if execution.is_backward else "backward"))
        ]

    def _join_graph(self, execution: Execution) -> _Pairs:
        """Of the graphs that fit, it is the one that was compiled last before it ran, or else the
        only one.
        """
        fitting: list[tuple[Schedule, _Pairs]] = []
        reason = None
        for allow_extra in (
            (False, True) if self.is_same_process and execution.compile_id else (False,)
        ):
            for schedule in () if fitting else self._candidates(execution):
                try:
                    fitting.append((schedule, self._align(execution, schedule, allow_extra)))
                except Mismatch as mismatch:
                    reason = str(mismatch)
        if self.is_same_process and execution.compile_id and execution.range:
            end = execution.range.end + self.trace.epoch
            earlier = [fit for fit in fitting if fit[0].ts <= end]
            fitting = [fit for fit in earlier if _same_compile(fit[0], earlier[-1][0])] or fitting
        if fitting and all(schedule.has_owners_of(fitting[0][0]) for schedule, _ in fitting[1:]):
            self.runs[fitting[0][0]] += 1
            execution.compile_id = execution.compile_id or fitting[0][0].compile_id
            return fitting[0][1]
        if fitting:
            self.has_ambiguous_graphs = True
        else:
            self.not_joined[
                NotJoined(execution.compile_id, reason if execution.compile_id else None)
            ] += 1
        return [(each, None) for each in execution.operators]

    def _align(self, execution: Execution, schedule: Schedule, allow_extra: bool) -> _Pairs:
        if (
            execution.cache_key
            and schedule.cache_keys
            and execution.cache_key not in schedule.cache_keys
        ):
            raise Mismatch(
                "the two have different cache keys, so their code, input sizes or settings differ"
            )
        ranges, unknown = execution.operators, []
        if is_replay := any(map(is_graph_launch, ranges)):
            called = {call.name for call in schedule.calls}
            unknown = [
                each for each in ranges if not is_graph_launch(each) and each.name not in called
            ]
            ranges = [work for each in ranges if each not in unknown for work in each.gpu_work()]
        names = tuple(map(operator_name, ranges))
        if (key := (schedule, allow_extra, names)) not in self._aligned:
            try:
                self._aligned[key] = self._align_names(names, schedule, is_replay, allow_extra)
            except Mismatch as mismatch:
                self._aligned[key] = mismatch
        if isinstance(calls := self._aligned[key], Mismatch):
            raise Mismatch(*calls.args)
        return [*zip(ranges, calls, strict=True), *((each, None) for each in unknown)]

    def _align_names(
        self, names: Sequence[str], schedule: Schedule, is_replay: bool, extra: bool
    ) -> list[Call | None]:
        if is_replay:
            return align_replay(names, schedule.calls)
        shows_cpp = any(name.startswith("cpp_") for name in names)
        calls = [call for call in schedule.calls if shows_cpp or not call.is_cpp]
        found = align(names, calls, extra)
        self.lacks_cpp_kernels |= len(calls) < len(schedule.calls) and not self._on_gpu
        return found

    def _search(self, execution: Execution) -> _Pairs:
        """Eager code, among which an inference graph or a `make_fx` graph may have run without a
        range of its own.
        """
        operators = execution.operators
        phase = BACKWARD if execution.in_backward else FORWARD
        calls: list[Call | None] = [_nobody(OUTSIDE, phase)] * len(operators)
        names = [each.name for each in operators]
        is_found = False
        for schedule, is_certain in self._unmarked(execution):
            for span in occurrences(names, schedule.calls):
                found = align(names[span.start : span.stop], schedule.calls)
                calls[span.start : span.stop] = found if is_certain else [None] * len(span)
                names[span.start : span.stop] = [""] * len(span)
                self.runs[schedule] += 1
                is_found = True
        if not is_found and (missing := self._missing_from_region(execution)):
            self.not_joined[missing] += 1
            return [(each, None) for each in operators]
        pairs = zip(operators, calls, strict=True)
        return [pair for each, call in pairs for pair in self._users_replay(each) or [(each, call)]]

    def _users_replay(self, operator: Range) -> _Pairs:
        """A CUDA graph that the program captured itself may hold eager code and any number of
        compiled graphs.
        """
        if not is_graph_launch(operator) or not any(
            each.name.startswith("triton_") for each in operator.children
        ):
            return []
        self.has_users_replays = True
        names = tuple(each.name for each in operator.children)
        if names not in self._replayed:
            self._replayed[names] = find_in_replay(names, self.recorded)
        calls, schedules = self._replayed[names]
        self.runs.update(schedules)
        return list(zip(operator.children, calls, strict=True))

    def _unmarked(self, execution: Execution) -> Iterator[tuple[Schedule, bool]]:
        """The longest first, each with whether all the graphs that make the same calls have the
        same owners.
        """
        by_calls: dict[tuple[str | None, ...], list[Schedule]] = {}
        for schedule in self.recorded.schedules if execution.operators else ():
            if schedule.is_inductor or schedule.purpose in ("forward", "backward"):
                continue
            is_long = _MIN_CALLS_TO_RECOGNISE <= len(schedule.calls) <= len(execution.operators) * 2
            if schedule.compile_id == execution.compile_id if schedule.compile_id else is_long:
                by_calls.setdefault(tuple(call.name for call in schedule.calls), []).append(
                    schedule
                )
        for _, alike in sorted(by_calls.items(), key=lambda each: -len(each[0])):
            yield alike[-1], all(other.has_owners_of(alike[-1]) for other in alike[:-1])

    def _missing_from_region(self, execution: Execution) -> NotJoined | None:
        """Dynamo also makes regions that hold no graph, and only run eager code."""
        if execution.kind != "region" or any(inner.kind != "region" for inner in execution.inner):
            return None
        if execution.compile_id not in self.recorded.compiles:
            return NotJoined(execution.compile_id, None)
        expected = [
            s for s in self.recorded.schedules if s.compile_id == execution.compile_id and s.calls
        ]
        return NotJoined(execution.compile_id, "the trace lacks its calls") if expected else None


def _was_recording(recorded: RecordedProcess, trace: Trace) -> bool:
    """Whether the trace is of the very process that wrote the log, while it did.

    Process ids repeat in containers.
    """
    firsts = [ranges[0] for ranges in trace.threads]
    start = min((each.ts for each in firsts), default=0) + trace.epoch
    return (
        any(each.pid == recorded.process.pid for each in firsts)
        and recorded.started <= start <= recorded.finished
    )


def _same_compile(one: Schedule, other: Schedule) -> bool:
    """Two graphs of one purpose and compile id are from before and after torch.compiler.reset()."""
    return one is other or one.purpose != other.purpose or not one.compile_id
