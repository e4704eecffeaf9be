"""The tree that `profile` and `memory` print, with a bar for each share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import isclose, log10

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


def render(
    breakdown: Breakdown, unit: Unit, against: Breakdown | None = None, limit: int = DEFAULT_LIMIT
) -> list[str]:
    """A heading, the tree, the extra rows and the total.

    `limit` is the most lines under one parent.
    """
    lines = _Lines(breakdown, unit, against, limit)
    branches = tree(breakdown, against)
    rows = [lines.heading(), *lines.of_branches(branches, "")]
    for name in breakdown.extras | (against.extras if against else {}):
        now, before = breakdown.extras.get(name, 0), against.extras.get(name, 0) if against else 0
        if now or before:
            rows.append(
                lines.cells(
                    name, now, {AGAINST: before, NOISE: breakdown.noise_with(against, name)}
                )
            )
    whole = {**add_up(breakdown.rows.values()), AGAINST: against.total if against else 0}
    whole[NOISE] = breakdown.noise_with(against, "total")
    rows.append([*lines.cells("total", breakdown.total, whole)[:-1], ""])
    return list(table(rows, right_aligned=range(1, len(rows[0]) - 1), max_width=72))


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

    def of_branches(self, branches: list[Branch], indent: str) -> Iterator[list[str]]:
        shown = branches if len(branches) <= self._limit + 1 else branches[: self._limit]
        for branch in shown:
            yield self.cells(
                indent + _title(branch), self._measure.total(branch.values), branch.values
            )
            yield from self.of_branches(branch.children, indent + "  ")
        if rest := branches[len(shown) :]:
            values = add_up(branch.values for branch in rest)
            yield self.cells(
                f"{indent}({len(rest):,} more; see --limit)", self._measure.total(values), values
            )

    def cells(self, name: str, total: float, values: Values) -> list[str]:
        cells = [name, self._value(total)]
        if self._is_compared:
            before = values.get(AGAINST, 0)
            sign = "+" if total > before else "-"
            change = sign + self._unit(abs(total - before))
            is_noise = self._is_noise(total, before, values.get(NOISE, 0))
            cells += [
                self._value(before),
                "-" if isclose(total, before) else "noise" if is_noise else change,
            ]
        cells += [self._value(values.get(column, 0)) for column in self._columns]
        if self._flops:
            flops = values.get(FLOPS, 0) if total else 0
            cells += [scaled(flops, ""), scaled(flops / total * 1e6, "")] if flops else ["-", "-"]
        share = total / self._total if self._total else 0
        return [
            *cells,
            f"{share:.1%}",
            _bar(share),
        ]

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
