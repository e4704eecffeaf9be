"""Each profiled step as a span, with its modules nested under it.

A module runs in many pieces, so its span has the length of their sum, and follows its sibling's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from graphlog.analysis.breakdown import FLOPS, Grouping, Item, Sums
from graphlog.analysis.memory.answer import memory_of
from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.result import costs_of, joins
from graphlog.analysis.profile.shares import PHASES
from graphlog.format import trace_marks
from graphlog.logs.model import Process
from graphlog.logs.run import Run

# It takes a parent's id, a name, the start and end, and attributes, and returns the span's id.
AddSpan = Callable[[str | None, str, tuple[int, int], Mapping[str, Any]], str]


def step_spans(run: Run) -> Iterator[tuple[Process, Callable[[AddSpan], None]]]:
    """For each process that kept a trace, a function that adds its spans."""
    if (traces := run.kept_traces(trace_marks.TIME_FOLDER)) is None:
        return
    peaks = memory_of(run).peaks if run.kept_traces(trace_marks.MEMORY_FOLDER) else {}
    for rank, join in joins(traces, run, run.chosen_rank):
        yield join.recorded.process, partial(_add_steps, join, peaks.get(rank))


def _add_steps(join: Join, peak: int | None, add: AddSpan) -> None:
    costs, steps = list(costs_of(join)), join.steps.kept
    for index, step in enumerate(steps):
        modules: dict[tuple[str, ...], Sums] = {(): Sums()}
        for cost in costs:
            name = Grouping().name_of(Item(cost.owner, {}, row=cost.share.row))
            parts = tuple(name.split("."))
            values = {cost.phase: cost.by_step.get(index, 0), FLOPS: cost.flops / len(steps)}
            for length in range(len(parts) + 1):
                modules.setdefault(parts[:length], Sums()).add(values)
        start, end = (round(join.trace.epoch + time) for time in (step.start, step.end))
        about: dict[str, Any] = {"step.contents": step.contents, "device": join.trace.device}
        if peak is not None:
            about["peak_bytes"] = peak
        number = step.name.removeprefix(trace_marks.STEP) or index + 1
        span = add(None, f"{join.steps.unit} {number}", (start, end), _figures(modules[()]) | about)
        # By path, its span and where its next child begins. A parent comes before its children.
        placed: dict[tuple[str, ...], tuple[str, int]] = {(): (span, start)}
        for path, sums in list(modules.items())[1:]:
            parent, begin = placed[path[:-1]]
            figures: dict[str, Any] = _figures(sums) | {"module": ".".join(path)}
            finish = begin + round(figures["time_us"])
            placed[path] = add(parent, ".".join(path), (begin, finish), figures), begin
            placed[path[:-1]] = parent, finish


def _figures(sums: Sums) -> dict[str, Any]:
    figures = {f"{phase}_us": float(sums[phase]) for phase in PHASES}
    return figures | {"time_us": sum(figures.values()), "flops": round(sums[FLOPS])}
