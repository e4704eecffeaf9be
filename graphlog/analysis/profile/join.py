"""Joins one trace to the graphs of one process, so that each piece of its time is charged exactly
once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from graphlog.analysis.profile import shares
from graphlog.analysis.profile.alignment import Mismatch, align, occurrences
from graphlog.analysis.profile.blocks import Blocks
from graphlog.analysis.profile.executions import (
    Execution,
    Executions,
    is_collective,
    is_collective_kernel,
    is_graph_launch,
    operator_name,
)
from graphlog.analysis.profile.flops import flops_of
from graphlog.analysis.profile.gpu_alignment import Alignment, align_kernels, find_in_replay
from graphlog.analysis.profile.intervals import Interval, Intervals
from graphlog.analysis.profile.schedules import RecordedProcess, Schedule
from graphlog.analysis.profile.shares import Call, Share
from graphlog.analysis.profile.steps import Steps
from graphlog.format.events import Owner
from graphlog.logs.profiler_trace import Range, Trace

_MIN_CALLS_TO_RECOGNISE = 3  # for a `make_fx` graph, which nothing marks in a trace
BETWEEN_OPERATORS = "(between operators)"

_Pairs = list[tuple[Range, Call | None]]


class Charge(NamedTuple):
    """An operator, the time between two, or a kernel, and the call that it belongs to."""

    range: Range
    call: Call
    execution: Execution
    step: int | None  # None for what is not within a step
    flops: int = 0

    def phase_of(self, share: Share) -> str:
        return share.phase_if(self.execution.in_backward)


class NotJoined(NamedTuple):
    """Why a graph in the trace has no owners."""

    compile_id: str | None
    reason: str | None  # how it differs from the log's graph; None if the log has no such graph


class Join:
    def __init__(self, trace: Trace, recorded: RecordedProcess) -> None:
        self.trace, self.recorded = trace, recorded
        self.on_cpu: list[Charge] = []  # they cover each thread that works, without overlap
        self.on_gpu: list[Charge] = []
        self.runs: Counter[Schedule] = Counter()
        self.not_joined: Counter[NotJoined] = Counter()
        self.lacks_cpp_kernels = self.has_users_replays = self.has_ambiguous_graphs = False
        self.lost_kernels = 0
        # The name for them all, by the block that was traced.
        self.blocks_not_told_apart: dict[str, str] = {}
        self.is_same_process = _was_recording(recorded, trace)
        self._aligned: dict[tuple[Schedule, bool, tuple[str, ...]], Alignment | Mismatch] = {}
        self._replayed: dict[tuple[str, ...], tuple[list[Call | None], list[Schedule]]] = {}
        self._eager_calls: dict[tuple[object, ...], Call] = {}
        self.executions = Executions(trace, recorded.optimizers)
        self.steps = Steps(trace, self.executions)
        # Gloo runs collectives on threads of its own, while the program waits in no operator.
        helpers = [
            thread
            for thread in self.executions.threads
            if thread.operators and not thread.inner and len(self.executions.threads) > 1
            if any(each.name.startswith("gloo:") for each in thread.operators)
        ]
        self._collectives = Intervals((e.ts, e.end) for each in helpers for e in each.operators)
        for execution in self.executions.all:
            if execution not in helpers:
                self._join(execution)

    @property
    def charges(self) -> list[Charge]:
        """The work of the device within the steps."""
        charges = self.on_cpu if self.trace.device == "cpu" else self.on_gpu
        return [charge for charge in charges if charge.step is not None]

    def _join(self, execution: Execution) -> None:
        if execution.range and self._is_outside_the_steps(execution.range):
            return
        is_one_graph = execution.kind == "inductor" or (
            execution.kind == "autograd" and self._is_fx(execution)
        )
        between = self._eager_call(execution)
        pairs: _Pairs
        if execution.row:
            pairs = [(each, between) for each in execution.operators]
        elif is_one_graph:
            pairs, is_complete = self._join_graph(execution)
            between = self._in_row(
                shares.OVERHEAD if is_complete else shares.UNATTRIBUTED, execution
            )
        else:
            pairs = self._search(execution)
            if execution.kind == "autograd" or _only_runs_graphs(execution):
                between = self._in_row(shares.OVERHEAD, execution)
        unknown = self._in_row(shares.UNATTRIBUTED, execution)
        calls = {each: call or unknown for each, call in self._in_block(execution, pairs)}
        for operator in execution.operators:
            self._charge(operator, calls, execution)
        for start, end in self._between_operators(execution):
            self._charge_gap(start, end, between, execution)

    def _is_outside_the_steps(self, each: Range) -> bool:
        return not any(step.start < each.end and each.ts <= step.end for step in self.steps.kept)

    def _between_operators(self, execution: Execution) -> Iterator[Interval]:
        inside = [*execution.operators, *(inner.range for inner in execution.inner if inner.range)]
        busy = Intervals((each.ts, each.end) for each in inside)
        if execution.range:
            return busy.gaps(execution.range.ts, execution.range.end)
        steps = self.steps.kept if execution is self.executions.threads[0] else []
        return (gap for step in steps for gap in busy.gaps(step.start, step.end))

    def _charge_gap(self, start: float, end: float, call: Call, execution: Execution) -> None:
        waiting = self._in_row(shares.COMMUNICATION, execution)
        like = execution.range or self.trace.threads[0][0]
        for parts, owner in (
            (self._collectives.within(start, end), waiting),
            (self._collectives.gaps(start, end), call),
        ):
            for first, last in parts:
                gap = Range(BETWEEN_OPERATORS, "", "X", first, last - first, like.pid, like.tid)
                gap.index = -1
                step = self.steps.index_at((first + last) / 2)
                self.on_cpu.append(Charge(gap, owner, execution, step))

    def _charge(self, operator: Range, calls: dict[Range, Call], execution: Execution) -> None:
        """`calls` has the operator, or else each of its kernels."""
        step = self.steps.index_at(operator.ts + operator.dur / 2)
        call = calls.get(operator) or self._in_row(shares.OVERHEAD, execution)
        communication = self._in_row(shares.COMMUNICATION, execution)
        # In the backward, only a checkpoint's second forward records autograd nodes.
        if execution.kind == "node" and not execution.row and _is_forward(operator):
            call = self._eager_call(execution, shares.RECOMPUTE)
        flops = flops_of(operator) or call.flops
        own = communication if is_collective(operator.name) else call
        self.on_cpu.append(Charge(operator, own, execution, step, flops))
        if self.trace.device == "cpu":
            return
        launches = (each for each in operator.with_descendants() if each.is_launch)
        if step is not None:
            self.lost_kernels += sum("Launch" in e.name and not e.children for e in launches)
        counted: set[Call] = set()
        for kernel, is_communication in _kernels_in(operator, False):
            owner = calls.get(kernel, call)
            if owner is not call:  # in a replay
                flops = 0 if owner in counted else owner.flops
                is_communication |= is_collective(owner.name or "")
                counted.add(owner)
            owner = communication if is_communication else owner
            self.on_gpu.append(Charge(kernel, owner, execution, step, flops))
            flops = 0

    def _eager_call(self, execution: Execution, phase: str | None = None) -> Call:
        if execution.row or execution.module is None:
            return self._in_row(execution.row or shares.OUTSIDE, execution)
        key = (phase or execution.phase, *execution.module.values())
        if key not in self._eager_calls:
            share = Share(phase or execution.phase, execution.module)
            self._eager_calls[key] = Call(None, False, [share])
        return self._eager_calls[key]

    def _in_row(self, row: str, execution: Execution) -> Call:
        if (key := (row, execution.phase, None)) not in self._eager_calls:
            self._eager_calls[key] = Call(None, False, [Share(execution.phase, None, row)])
        return self._eager_calls[key]

    def _in_block(self, execution: Execution, pairs: _Pairs) -> _Pairs:
        blocks = self.recorded.blocks.get(execution.compile_id)
        if not blocks or not any(call and call.shares[0].graph for _, call in pairs):
            return pairs
        block = self._block_of(execution, blocks)
        return [
            (each, blocks.as_run_by(block, call) if call and call.shares[0].graph else call)
            for each, call in pairs
        ]

    def _block_of(self, execution: Execution, blocks: Blocks) -> str:
        if execution.module is not None and execution.has_path:
            return execution.module.get("module", "")
        if (named := blocks.named_by(execution.marks)) is not None:
            return named
        return self.blocks_not_told_apart.setdefault(blocks.traced_for, blocks.together)

    def as_run_in(self, execution: Execution, owner: Owner) -> Owner | None:
        """The owner of a node, with the path that it has in the block that ran its graph."""
        call = Call(None, False, [Share(shares.FORWARD, owner)])
        if blocks := self.recorded.blocks.get(execution.compile_id):
            call = blocks.as_run_by(self._block_of(execution, blocks), call)
        return call.shares[0].owner

    def _is_fx(self, execution: Execution) -> bool:
        """Whether the graph's operators lie directly in this range, and not in one of Inductor's
        within it.
        """
        is_inductor = any(inner.kind == "inductor" for inner in execution.inner)
        return not is_inductor or bool(execution.compile_id and self._candidates(execution))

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

    def _join_graph(self, execution: Execution) -> tuple[_Pairs, bool]:
        """Also returns whether the trace shows all the graph's work.

        Of the graphs that fit best, it is the one that was compiled last before it ran, or else the
        only one.
        """
        ranges, copies = _operators_and_replayed_kernels(execution)
        fitting, reason = self._fitting(execution, ranges)
        if self.is_same_process and execution.compile_id and execution.range:
            end = execution.range.end + self.trace.epoch
            earlier = [each for each in fitting if each.ts <= end]
            kept = [each for each in earlier if _same_compile(each, earlier[-1])]
            fitting = {each: fitting[each] for each in kept} or fitting
        pairs: _Pairs = [(each, self._in_row(shares.INPUT_COPIES, execution)) for each in copies]
        schedule = next(iter(fitting), None)
        if schedule and all(other.has_owners_of(schedule) for other in fitting):
            self.runs[schedule] += 1
            execution.compile_id = execution.compile_id or schedule.compile_id
            alignment = fitting[schedule]
            self.lost_kernels += len(alignment.missing)
            lacks_cpp = any(call.is_cpp for call in schedule.calls) and not any(
                call and call.is_cpp for call in alignment.calls
            )
            self.lacks_cpp_kernels |= lacks_cpp and self.trace.device == "cpu"
            return [*pairs, *zip(ranges, alignment.calls, strict=True)], not lacks_cpp
        if fitting:
            self.has_ambiguous_graphs = True
        else:
            self.not_joined[NotJoined(execution.compile_id, execution.compile_id and reason)] += 1
        return [*pairs, *((each, None) for each in ranges)], False

    def _fitting(
        self, execution: Execution, ranges: list[Range]
    ) -> tuple[dict[Schedule, Alignment], str | None]:
        """If there is none, also how the last one differs."""
        names, reason = tuple(map(operator_name, ranges)), None
        is_replay = any(each.is_gpu_work for each in ranges)
        fitting: dict[Schedule, Alignment] = {}
        for is_lenient in (False, True):
            for schedule in [] if fitting else self._candidates(execution):
                keys = schedule.cache_keys
                if execution.cache_key and keys and execution.cache_key not in keys:
                    reason = "the two have different cache keys, so their code, input sizes or "
                    reason += "settings differ"
                    continue
                is_certain = self.is_same_process and bool(execution.compile_id)
                if is_lenient and not is_certain and self.trace.device == "cpu":
                    continue
                if (key := (schedule, is_lenient, names)) not in self._aligned:
                    try:
                        self._aligned[key] = self._align(names, schedule, is_replay, is_lenient)
                    except Mismatch as mismatch:
                        self._aligned[key] = mismatch
                if isinstance(aligned := self._aligned[key], Mismatch):
                    reason = reason if is_lenient else str(aligned)
                else:
                    fitting[schedule] = aligned
        fewest = min((each.surprises for each in fitting.values()), default=0)
        return {key: each for key, each in fitting.items() if each.surprises == fewest}, reason

    def _align(
        self, names: tuple[str, ...], schedule: Schedule, is_replay: bool, is_lenient: bool
    ) -> Alignment:
        if not is_replay:
            shows_cpp = any(name.startswith("cpp_") for name in names)
            calls = [call for call in schedule.calls if shows_cpp or not call.is_cpp]
            try:
                return Alignment(align(names, calls, is_lenient and self.is_same_process), [], [])
            except Mismatch:
                if not is_lenient or self.trace.device == "cpu" or not schedule.is_inductor:
                    raise
        aligned = align_kernels(names, schedule.calls)
        # In another process, a kernel in the place of another means another program.
        surprises = aligned.surprises + (0 if is_replay else aligned.calls.count(None))
        is_alike = not (aligned.missing and aligned.strangers)
        is_alike &= surprises <= max(1, len(names) // 10) and any(aligned.calls)
        if not aligned.surprises and is_replay:
            return aligned
        if is_lenient and (self.is_same_process or is_alike):
            return aligned
        if aligned.missing:
            raise Mismatch(f"the trace lacks {aligned.missing[0]}")
        stranger = (aligned.strangers or ["an operator"])[0]
        raise Mismatch(f"the trace has a call of {stranger} that the log lacks")

    def _search(self, execution: Execution) -> _Pairs:
        """Eager code, among which an inference graph or a `make_fx` graph may have run without a
        range of its own.
        """
        operators = execution.operators
        calls: list[Call | None] = [self._eager_call(execution)] * len(operators)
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
        if not is_graph_launch(operator) or not operator.children:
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
        if execution.kind != "region" or any(
            inner.kind != "region" and not inner.row for inner in execution.inner
        ):
            return None
        if execution.compile_id not in self.recorded.compiles:
            return NotJoined(execution.compile_id, None)
        expected = [
            s for s in self.recorded.schedules if s.compile_id == execution.compile_id and s.calls
        ]
        return NotJoined(execution.compile_id, "the trace lacks its calls") if expected else None


def _only_runs_graphs(execution: Execution) -> bool:
    """After a graph break, a region also runs the user's Python, whose time is its module's."""
    has_graph_break = any(inner.kind in ("region", "module") for inner in execution.inner)
    return execution.kind == "region" and not has_graph_break


def _is_forward(operator: Range) -> bool:
    return operator.args.sequence_nr is not None and not operator.args.forward_thread


def _operators_and_replayed_kernels(execution: Execution) -> tuple[list[Range], list[Range]]:
    """Also returns the copies of inputs that come just before a replay."""
    ranges: list[Range] = []
    copies: list[Range] = []
    for each in execution.operators:
        if is_graph_launch(each):
            while ranges and ranges[-1].name == "aten::_foreach_copy_":
                copies.append(ranges.pop())
            ranges += each.children
        elif not each.is_launch or each.children:
            ranges.append(each)
    return ranges, copies


def _kernels_in(outer: Range, in_collective: bool) -> Iterator[tuple[Range, bool]]:
    """Each with whether it communicates. The copies and products within a collective do not."""
    in_collective = is_collective(outer.name) or (in_collective and "::" not in outer.name)
    for each in outer.children:
        if each.is_gpu_work:
            yield each, in_collective or is_collective_kernel(each.name)
        else:
            yield from _kernels_in(each, in_collective)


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
