"""Chooses the modules to checkpoint so that a step fits, at the least cost in time."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from math import inf
from typing import Any

from graphlog.analysis.breakdown import Sums
from graphlog.analysis.memory.checkpoints import Candidate, candidates, is_within
from graphlog.analysis.memory.measured import MeasuredStep
from graphlog.analysis.memory.peak import Allocation, totals_over_time

# How much room a plan leaves, as a fraction of the bytes that it changes.
_MARGIN, _MARGIN_IN_GRAPH = 0.005, 0.05
_SOLVER_SECONDS = 0.6
_LEVELS = 4  # of the trade-off, beside no checkpointing


@dataclass
class Plan:
    modules: list[str]
    peak: int
    added_time: float
    time_of_peak: float = 0

    def data(self) -> dict[str, Any]:
        return {"checkpoint": self.modules, "peak": self.peak, "added_time": self.added_time}


@dataclass
class Advice:
    limit: int | None
    plan: Plan | None  # None if checkpointing cannot get there
    trade_off: list[Plan]  # from no checkpointing to the lowest peak
    unsafe: list[str]  # modules that change their buffers, and would do so twice
    # At the lowest peak, the bytes by kind, and the largest tensor that no checkpoint frees.
    remaining: Sums = field(default_factory=Sums)
    largest: Allocation | None = None

    def data(self) -> dict[str, Any]:
        lowest = self.trade_off[-1]
        plan = self.plan or Plan([], lowest.peak, 0.0)
        return {
            "limit": self.limit,
            **plan.data(),
            "fits": self.plan is not None,
            "updates_buffers": self.unsafe_in(plan),
            "trade_off": [each.data() for each in self.trade_off],
        }

    def unsafe_in(self, plan: Plan) -> list[str]:
        return [each for each in self.unsafe if any(is_within(each, m) for m in plan.modules)]


def advise(step: MeasuredStep, forward_times: Mapping[str, float], limit: int | None) -> Advice:
    """Without a limit, it gives only the trade-off."""
    unsafe = step.join.trace.metadata.get("updates_buffers", [])
    choices = candidates(step, forward_times)
    search, nothing = _Search(step, choices), Plan([], step.peak().bytes, 0.0, step.peak().time)
    lowest = search.lowest() or nothing
    plans = {tuple(lowest.modules): lowest, (): nothing}
    for level in range(1, _LEVELS):
        between = nothing.peak - (nothing.peak - lowest.peak) * level / _LEVELS
        if plan := search.cheapest(between):
            plans.setdefault(tuple(plan.modules), plan)
    advice = Advice(limit, None, sorted(plans.values(), key=lambda plan: -plan.peak), unsafe)
    if limit is not None and nothing.peak <= limit:
        advice.plan = nothing
    elif limit is not None:
        safe = [each for each in choices if not any(is_within(u, each.module) for u in unsafe)]
        advice.plan = _Search(step, safe).cheapest(limit) if len(safe) < len(choices) else None
        advice.plan = advice.plan or search.cheapest(limit)
    live = step.live_at(lowest.time_of_peak)
    changes = [c for each in choices if each.module in lowest.modules for c in each.changes]
    for each in (*live, *(c for c in changes if c.start <= lowest.time_of_peak < c.end)):
        advice.remaining[each.kind] += each.bytes
    kept = [
        each
        for each in live
        if each.kind == "temporaries"
        or (
            each.kind == "activations"
            and not any(is_within(each.module, m) for m in lowest.modules)
        )
    ]
    advice.largest = max(kept, key=lambda each: each.bytes, default=None)
    return advice


class _Search:
    """An integer program. Between two moments at which a checkpoint changes anything, only the most
    that the step holds there matters.
    """

    def __init__(self, step: MeasuredStep, choices: Sequence[Candidate]) -> None:
        self._step, self._choices = step, choices
        moments = {time for each in choices for c in each.changes for time in (c.start, c.end)}
        self._moments = sorted(moments - {inf} | {-inf})
        self._most = [0] * len(self._moments)
        totals, index = step.totals, 0
        for place, moment in enumerate(self._moments):
            following = self._moments[place + 1] if place + 1 < len(self._moments) else inf
            while index + 1 < len(totals) and totals[index + 1][0] <= moment:
                index += 1
            end = bisect_left(totals, following, key=lambda each: each[0])
            self._most[place] = max(total for _, total in totals[index : max(end, index + 1)])
        self._unit = max(*self._most, 1) / 1000  # the solver wants numbers of a moderate size
        # For each moment, by candidate, the change in bytes from then on.
        self._steps: list[dict[int, float]] = [{} for _ in self._moments]
        for number, choice in enumerate(choices):
            margin = _MARGIN_IN_GRAPH if choice.is_estimate else _MARGIN
            for change in choice.changes:
                size = (change.bytes + abs(change.bytes) * margin) / self._unit
                for time, amount in ((change.start, size), (change.end, -size)):
                    if time != inf:
                        row = self._steps[bisect_left(self._moments, time)]
                        row[number] = row.get(number, 0) + amount

    def cheapest(self, limit: float) -> Plan | None:
        plan = self._solve(limit)
        return plan if plan and plan.peak <= limit else None

    def lowest(self) -> Plan | None:
        return self._solve(None)

    def _solve(self, limit: float | None) -> Plan | None:
        """The columns are the candidates, the change at each moment, and the peak."""
        highspy: Any = import_module("highspy")  # only here, since it loads NumPy

        count, moments = len(self._choices), len(self._moments)
        if not count:
            return None
        solver = highspy.Highs()
        for option in (
            ("output_flag", False),
            ("mip_rel_gap", 0.01),
            ("time_limit", _SOLVER_SECONDS),
        ):
            solver.setOptionValue(*option)
        whole_time = sum(each.time for each in self._choices) or 1
        for number, each in enumerate(self._choices):
            # In the search for the lowest peak, time only decides between equal peaks.
            cost = (each.time / whole_time + 1e-6) * (1 if limit is None else 1000)
            solver.addCol(cost, 0, 1, 0, [], [])
            solver.changeColIntegrality(number, highspy.HighsVarType.kInteger)
        for _ in range(moments):
            solver.addCol(0, -inf, inf, 0, [], [])
        peak = count + moments
        solver.addCol(
            float(limit is None), 0, inf if limit is None else limit / self._unit, 0, [], []
        )

        def require(low: float, high: float, terms: Mapping[int, float]) -> None:
            solver.addRow(low, high, len(terms), list(terms), list(terms.values()))

        for place, changes in enumerate(self._steps):
            before = {count + place - 1: 1.0} if place else {}
            require(0, 0, {**changes, **before, count + place: -1.0})
            require(-inf, -self._most[place] / self._unit, {count + place: 1.0, peak: -1.0})
        numbers = {each.module: number for number, each in enumerate(self._choices)}
        for module in numbers:  # no checkpoint lies within another
            parts = module.split(".")
            parents = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
            require(0, 1, {numbers[each]: 1.0 for each in parents if each in numbers})
        solver.run()
        solution = solver.getSolution()
        if not solution.value_valid:
            return None
        return self._plan(
            [c for c, x in zip(self._choices, solution.col_value, strict=False) if x > 0.5]
        )

    def _plan(self, chosen: list[Candidate]) -> Plan:
        changes = [change for each in chosen for change in each.changes]
        totals = totals_over_time([*self._step.allocations, *changes])
        time, peak = max(totals, key=lambda each: each[1])
        return Plan([each.module for each in chosen], peak, sum(each.time for each in chosen), time)
