"""What a checkpoint around each module would do to the memory of a measured step.

It frees what the module saves, keeps the module's inputs, and runs its forward again when its
backward begins.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from statistics import median

from graphlog.analysis.memory.measured import MeasuredStep
from graphlog.analysis.memory.peak import Allocation, totals_over_time
from graphlog.analysis.profile import shares
from graphlog.analysis.profile.executions import Execution

_MAX_CANDIDATES = 500  # the outermost ones are kept


@dataclass
class Candidate:
    module: str
    time: float = 0  # microseconds that it adds to a step
    # What it adds to the memory in use, and with negative bytes, what it takes away.
    changes: list[Allocation] = field(default_factory=list)
    is_estimate: bool = False  # it lies within a compiled graph, which will be partitioned anew


@dataclass(eq=False)
class _Call:
    """One call of a module."""

    module: str
    is_in_graph: bool
    start: float = inf
    end: float = -inf
    backward_start: float = inf
    backward_end: float = -inf
    allocations: list[Allocation] = field(default_factory=list)
    inputs: list[Allocation] = field(default_factory=list)
    outputs: list[Allocation] = field(default_factory=list)


def is_within(module: str, parent: str) -> bool:
    return f"{module}.".startswith(f"{parent}.")


def candidates(step: MeasuredStep, forward_times: Mapping[str, float]) -> list[Candidate]:
    """`forward_times` has each module's own forward time in a step, without its children's."""
    found: dict[str, Candidate] = {}
    for call in _Calls(step).all():
        candidate = found.setdefault(call.module, Candidate(call.module))
        candidate.changes += _changes(call)
        candidate.is_estimate |= call.is_in_graph
    for module, time in forward_times.items():
        for parent in _with_parents(module):
            if parent in found:
                found[parent].time += time
    useful = [each for each in found.values() if sum(c.bytes < 0 for c in each.changes)]
    depth = max((each.module.count(".") for each in useful), default=0)
    while depth and len(useful) > _MAX_CANDIDATES:
        depth -= 1
        useful = [each for each in useful if each.module.count(".") <= depth] or useful
    return useful


def _with_parents(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.rpartition(".")[0]


def _changes(call: _Call) -> Iterator[Allocation]:
    again = call.backward_start
    # What a later module frees in its own backward is this one's result, which stays.
    saved = [each for each in call.allocations if each.end > again and each not in call.outputs]
    if not saved or again == inf:
        return
    for each in saved:
        yield Allocation(-each.bytes, "activations", start=call.end, end=again)
    for each in call.inputs:
        if each.end < call.backward_end:
            yield Allocation(each.bytes, "activations", start=each.end, end=call.backward_end)
    if call.is_in_graph:  # the trace does not show its input, which may not be saved today
        size = int(median(each.bytes for each in saved))
        yield Allocation(size, "activations", start=call.end, end=call.backward_end)
    # The second forward needs as much as the first, and makes a second copy of a saved result.
    forward = [replace(each, end=min(each.end, call.end)) for each in call.allocations]
    extra = max(total for _, total in totals_over_time(forward)) - sum(e.bytes for e in saved)
    copies = [each for each in call.outputs if each.end > again and each in call.allocations]
    for each in copies:
        if each.end > call.backward_end:  # the program still has the first
            yield Allocation(each.bytes, "activations", start=again, end=call.backward_end)
    yield Allocation(max(extra, 0), "temporaries", start=again, end=again + 1e-3)


class _Calls:
    def __init__(self, step: MeasuredStep) -> None:
        self._step = step
        self._calls: dict[tuple[str, Execution], _Call] = {}
        self._around: dict[Execution, list[_Call]] = {}

    def all(self) -> list[_Call]:
        for charge in self._step.join.on_cpu:
            execution, is_backward = charge.execution, charge.execution.in_backward
            for share in charge.call.shares:
                for call in self._holding(execution, share.graph and share.owner):
                    if is_backward:
                        call.backward_start = min(call.backward_start, charge.range.ts)
                        call.backward_end = max(call.backward_end, charge.range.end)
                    else:
                        call.start = min(call.start, charge.range.ts)
                        call.end = max(call.end, charge.range.end)
        for allocation, charge in self._step.made_in.items():
            if not charge.execution.in_backward:
                for call in self._holding(charge.execution, allocation.graph and allocation.owner):
                    call.allocations.append(allocation)
        self._add_inputs_and_outputs()
        return [call for call in self._calls.values() if call.allocations]

    def _holding(self, execution: Execution, owner: object) -> list[_Call]:
        """The calls of modules that a piece of work is part of, or is the backward of."""
        forward = _forward_of(execution)
        if forward is None:
            return []
        if forward not in self._around:
            self._around[forward] = list(self._calls_around(forward))
        calls = self._around[forward]
        if not isinstance(owner, dict):
            return calls
        # Within a graph, only numbered layers are taken, which are always modules that are called.
        called = {call.module for call in calls}
        layers = [
            m for m in _with_parents(owner.get("module", "")) if m.rpartition(".")[2].isdecimal()
        ]
        layer = next((each for each in reversed(layers) if each not in called), None)
        if layer is None or any(is_within(each, layer) for each in called):
            return calls
        return [*calls, self._calls.setdefault((layer, forward), _Call(layer, True))]

    def _calls_around(self, execution: Execution) -> Iterator[_Call]:
        outermost: dict[str, Execution] = {}  # a wrapper has the path of the module within it
        each: Execution | None = execution
        while each:
            path = (each.module or {}).get("module")
            if each.kind == "module" and each.has_path and path and "_checkpoint_wr" not in path:
                outermost[path] = each
            each = each.outer
        for path, call in outermost.items():
            yield self._calls.setdefault((path, call), _Call(path, False))

    def _add_inputs_and_outputs(self) -> None:
        """They are marked first and last within the range of the call."""
        marks = [mark for mark in self._step.marks if mark.role in ("inputs", "outputs")]
        times = [mark.range.ts for mark in marks]
        for (_, execution), call in self._calls.items():
            if not call.is_in_graph and execution.range:
                first = bisect_left(times, execution.range.ts)
                last = bisect_left(times, execution.range.end) - 1
                if first < last:
                    call.inputs = list(filter(None, marks[first].allocations))
                    call.outputs = list(filter(None, marks[last].allocations))


def _forward_of(execution: Execution) -> Execution | None:
    """The execution that stands for one run of a piece of forward code."""
    if not execution.in_backward:
        is_in_function = execution.kind == "inductor" and execution.outer
        return execution.outer if is_in_function else execution
    each: Execution | None = execution
    while each and each.kind != "node":
        each = each.outer
    forward = each.forward if each else None
    return forward if forward and forward.phase == shares.FORWARD else None
