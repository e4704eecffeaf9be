"""Finds the turns of the program's loop in a trace."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.profile.executions import Execution, Executions, is_graph_launch
from graphlog.format import trace_marks
from graphlog.logs.profiler_trace import Range, Trace

_CALL, _BACKWARD, _UPDATE = "call", "backward", "update"


class _Part(NamedTuple):
    """The call of a model, a whole backward, or an optimizer's update."""

    start: float
    end: float
    kind: str
    name: str = ""


@dataclass
class Step:
    start: float
    end: float
    name: str = ""  # of its range, where `run --profile` has numbered it
    calls: int = 0
    backwards: int = 0
    updates: Counter[str] = field(default_factory=Counter)  # by the optimizer's class

    @property
    def contents(self) -> str:
        """Such as `8 forward and backward passes, 1 AdamW update`."""
        parts = [wording.plural(count, f"{name} update") for name, count in self.updates.items()]
        if self.backwards:
            passes = "pass" if self.backwards == 1 else "passes"
            return ", ".join([f"{self.backwards:,} forward and backward {passes}", *parts])
        calls = [f"{wording.plural(self.calls, 'call')} without a backward"] if self.calls else []
        return ", ".join([*calls, *parts])


class Steps:
    """`unit` says what they are: each a `step` of a loop, each a `call`, or the whole `trace`."""

    def __init__(self, trace: Trace, executions: Executions) -> None:
        parts = _parts(executions)
        self.backwards = [(part.start, part.end) for part in parts if part.kind == _BACKWARD]
        self.calls = [part.start for part in parts if part.kind == _CALL]  # of a model
        outermost = [each for ranges in trace.threads for each in ranges]
        self._start = min((each.ts for each in outermost), default=0)
        self._end = max((each.end for each in outermost), default=0)
        self.unit, steps = self._divide(trace, executions.profiler_steps, parts)
        self.kept = steps
        self._starts = [step.start for step in steps]
        for part in parts:
            if (index := self.index_at((part.start + part.end) / 2)) is not None:
                steps[index].calls += part.kind == _CALL
                steps[index].backwards += part.kind == _BACKWARD
                steps[index].updates.update([part.name] if part.kind == _UPDATE else [])
        self.kept = _usual(steps)
        self._starts = [step.start for step in self.kept]
        self.left_out = len(steps) - len(self.kept)
        if self.unit == "call" and self.kept[0].calls > 1:
            self.unit = "step"

    def index_at(self, time: float) -> int | None:
        index = bisect_right(self._starts, time) - 1
        return index if index >= 0 and time <= self.kept[index].end else None

    def _divide(
        self, trace: Trace, marks: list[Range], parts: list[_Part]
    ) -> tuple[str, list[Step]]:
        marks = sorted(marks, key=lambda mark: mark.ts)
        if numbers := trace.metadata.get("steps"):
            # The numbers begin again where the program turned out to have longer steps.
            last = {mark.name: mark for mark in marks}
            named = (last.get(f"{trace_marks.STEP}{number}") for number in numbers)
            if steps := [Step(mark.ts, mark.end, mark.name) for mark in named if mark]:
                return "step" if trace.metadata.get("is_training") else "call", steps
        # A profiler that ends just after its step() leaves an empty one.
        marks = [m for m in marks if any(not c.is_launch or c.children for c in m.children)]
        updates = _ends_of_turns(parts, _UPDATE)
        # With gradient accumulation, a program may tell the profiler of each micro-batch.
        if marks and not 0 < len(updates) < len(marks):
            return "step", self._between([mark.ts for mark in marks[1:]])
        if ends := updates or _ends_of_turns(parts, _BACKWARD):
            is_cut_short = parts[-1].start >= ends[-1]
            return "step", self._between(ends if is_cut_short else ends[:-1])
        if starts := [part.start for part in parts if part.name == parts[0].name]:
            return "call", self._between(starts[1:])
        return "trace", self._between([])

    def _between(self, boundaries: list[float]) -> list[Step]:
        return [Step(*pair) for pair in pairwise([self._start, *boundaries, self._end])]


def _ends_of_turns(parts: list[_Part], kind: str) -> list[float]:
    """A turn ends with the optimizer that appears last. Two of one class are told apart only if
    their updates follow each other directly.
    """
    last = next(reversed(dict.fromkeys(part.name for part in parts if part.kind == kind)), None)
    following = [*(part.kind for part in parts[1:]), None]
    return [
        part.end
        for part, next_kind in zip(parts, following, strict=False)
        if (part.kind, part.name) == (kind, last) and next_kind != kind
    ]


def _parts(executions: Executions) -> list[_Part]:
    parts: list[_Part] = []
    forwards = sorted(
        operator.ts
        for execution in executions.all
        if not execution.in_backward
        for operator in execution.operators
        if operator.args.sequence_nr is not None
    )
    found = [part for thread in executions.threads for part in _parts_in(thread, False)]
    replays = (e for thread in executions.threads for e in thread.operators if is_graph_launch(e))
    found += [_Part(each.ts, each.ts, _CALL, each.name) for each in replays]
    for part in sorted(found):
        # The nodes of one backward have no forward code between them.
        last = parts[-1] if parts else None
        if last and last.kind == part.kind == _BACKWARD and _is_one(last, part, forwards):
            parts[-1] = last._replace(end=max(last.end, part.end))
        else:
            parts.append(part)
    return parts


def _is_one(first: _Part, second: _Part, forwards: list[float]) -> bool:
    if second.start < first.end:
        return True
    return bisect_right(forwards, first.end) == bisect_right(forwards, second.start)


def _parts_in(outer: Execution, is_in_a_call: bool) -> Iterator[_Part]:
    for inner in outer.inner:
        assert inner.range
        start, end = inner.range.ts, inner.range.end
        if inner.kind in ("backward", "node"):
            yield _Part(start, end, _BACKWARD)
        elif inner.kind == "update":
            yield _Part(start, end, _UPDATE, inner.optimizer)
            yield from (part for part in _parts_in(inner, True) if part.kind == _BACKWARD)
        elif not inner.row:
            within = list(_parts_in(inner, True))
            if not is_in_a_call and not any(part.kind == _UPDATE for part in within):
                marks = [mark for mark in inner.marks if not mark.startswith(trace_marks.STEP)]
                yield _Part(start, start, _CALL, " ".join([*marks, inner.range.name]))
            yield from within


def _usual(steps: list[Step]) -> list[Step]:
    """Leaves out a step that was cut short, or that also holds an evaluation."""
    by_contents: dict[tuple[object, ...], list[Step]] = {}
    for step in steps:
        by_contents.setdefault((step.backwards, *sorted(step.updates.items())), []).append(step)
    alike = max(
        by_contents.values(),
        key=lambda each: (
            bool(each[0].updates),
            each[0].backwards > 0,
            len(each),
            each[0].backwards,
        ),
    )
    if not alike[0].backwards:
        return alike
    fewest_calls = min((step.calls for step in alike if step.calls), default=0)
    return [step for step in alike if step.calls == fewest_calls]
