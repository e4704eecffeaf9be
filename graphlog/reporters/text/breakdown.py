"""The tree that `profile` and `memory` print, with a bar for each share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import isclose, log10
from typing import NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.breakdown import FLOPS, NOISE, Breakdown, Values
from graphlog.analysis.breakdown_tree import AGAINST, Branch, add_up, tree
from graphlog.reporters.text.table import table

Unit = Callable[[float], str]  # writes a value with its unit, as `duration` does
DEFAULT_LIMIT = 20
_BAR_WIDTH = 16
_EIGHTHS = " ▏▎▍▌▋▊▉"


def duration(microseconds: float) -> str:
    if microseconds < 1000:
        return f"{microseconds:.0f} µs" if microseconds >= 10 else f"{microseconds:.1f} µs"
    return f"{microseconds / 1e3:.2f} ms" if microseconds < 1e6 else f"{microseconds / 1e6:,.2f} s"


def scaled(value: float, unit: str) -> str:
    """Such as `4.03 GFLOP`."""
    power = min(int(log10(max(value, 1))) // 3, 6)
    return f"{value / 1000**power:.3g} {' kMGTPE'[power].strip()}{unit}"


class Line(NamedTuple):
    name: str  # a module's path, or the name of another row
    depth: int
    cells: list[str]  # the title, each figure with its unit, and a bar
    figures: list[float]  # the same figures as numbers


def render(
    breakdown: Breakdown, unit: Unit, against: Breakdown | None = None, limit: int = DEFAULT_LIMIT
) -> list[str]:
    heading, lines = lines_of(breakdown, unit, against, limit)
    rows = [heading, *(["  " * line.depth + line.cells[0], *line.cells[1:]] for line in lines)]
    return list(table(rows, right_aligned=range(1, len(heading) - 1), max_width=72))


def lines_of(
    breakdown: Breakdown, unit: Unit, against: Breakdown | None, limit: int
) -> tuple[list[str], list[Line]]:
    """The heading, and the lines of the tree, of the extra rows and of the total.

    `limit` is the most lines under one parent.
    """
    maker = _Lines(breakdown, unit, against, limit)
    lines = list(maker.of_branches(tree(breakdown, against), 0))
    for name in breakdown.extras | (against.extras if against else {}):
        now, before = breakdown.extras.get(name, 0), against.extras.get(name, 0) if against else 0
        if now or before:
            values = {AGAINST: before, NOISE: breakdown.noise_with(against, name)}
            lines.append(maker.line(name, name, 0, now, values))
    whole = {**add_up(breakdown.rows.values()), AGAINST: against.total if against else 0}
    whole[NOISE] = breakdown.noise_with(against, "total")
    lines.append(maker.line("total", "total", 0, breakdown.total, whole))
    lines[-1].cells[-1] = ""
    return maker.heading(), lines


class _Lines:
    def __init__(
        self, breakdown: Breakdown, unit: Unit, against: Breakdown | None, limit: int
    ) -> None:
        self._by, self._measure, self._total = (
            breakdown.grouping.by,
            breakdown.measure,
            breakdown.total,
        )
        self._unit, self._is_compared, self._limit = unit, against is not None, limit
        self._is_noise = breakdown.is_noise
        added = self._measure.added
        self._total_name = added[0] if len(added) == 1 else "total"
        used = {column for row in breakdown.rows.values() for column, value in row.items() if value}
        self._columns = [
            column
            for column in self._measure.columns
            if column in used and column not in (self._total_name, FLOPS)
        ]
        self._flops = ["FLOPs", "FLOP/s"] if FLOPS in used else []

    def heading(self) -> list[str]:
        compared = ["before", "change"] if self._is_compared else []
        return [self._by, self._total_name, *compared, *self._columns, *self._flops, "share", ""]

    def of_branches(self, branches: list[Branch], depth: int) -> Iterator[Line]:
        shown = branches if len(branches) <= self._limit + 1 else branches[: self._limit]
        for branch in shown:
            total = self._measure.total(branch.values)
            yield self.line(branch.name, _title(branch), depth, total, branch.values)
            yield from self.of_branches(branch.children, depth + 1)
        if rest := branches[len(shown) :]:
            values = add_up(branch.values for branch in rest)
            title = f"({len(rest):,} more; see --limit)"
            yield self.line("", title, depth, self._measure.total(values), values)

    def line(self, name: str, title: str, depth: int, total: float, values: Values) -> Line:
        columns = [(self._value(total), total)]
        if self._is_compared:
            before = values.get(AGAINST, 0)
            columns += [
                (self._value(before), before),
                (self._change(total, values), total - before),
            ]
        columns += [(self._value(values.get(c, 0)), values.get(c, 0)) for c in self._columns]
        if self._flops:
            flops = values.get(FLOPS, 0) if total else 0
            rate = flops and flops / total * 1e6
            columns += [(scaled(each, "").strip() if each else "-", each) for each in (flops, rate)]
        share = total / self._total if self._total else 0
        columns.append((f"{share:.1%}", share))
        cells = [title, *(text for text, _ in columns), _bar(share)]
        return Line(name, depth, cells, [figure for _, figure in columns])

    def _change(self, total: float, values: Values) -> str:
        before = values.get(AGAINST, 0)
        if isclose(total, before):
            return "-"
        if self._is_noise(total, before, values.get(NOISE, 0)):
            return "noise"
        return ("+" if total > before else "-") + self._unit(abs(total - before))

    def _value(self, value: float) -> str:
        return self._unit(value) if value else "-"


def _title(branch: Branch) -> str:
    if branch.is_own_share:
        return f"{branch.name} itself"
    numbers = wording.ranks(branch.layers).removeprefix("ranks ") if branch.layers else ""
    layers = (
        numbers
        and f"{len(branch.layers)} alike: {numbers if len(numbers) <= 24 else numbers[:23] + '…'}"
    )
    notes = ", ".join(filter(None, (branch.module_class, layers)))
    return f"{branch.name} ({notes})" if notes else branch.name


def _bar(share: float) -> str:
    whole, eighths = divmod(round(share * _BAR_WIDTH * 8), 8)
    return "█" * whole + _EIGHTHS[eighths].strip()
