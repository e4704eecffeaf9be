"""Charges time or memory to the code that caused it, and adds it up by module, class, line, op,
kernel or label.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphlog.analysis import wording
from graphlog.format.attributions import value_text
from graphlog.format.events import Place
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean

GROUPINGS = ("module", "class", "line", "op", "kernel")  # and label:KEY
TOP_LEVEL = "(top level)"  # the row of code that is in no submodule
UNKNOWN_OWNER = "(unknown owner)"
# Columns that describe a row, and are no part of its total.
FLOPS, NOISE = "flops", "noise"

Values = Mapping[str, float]  # by column; a column that is left out is zero


class Sums(dict[str, float]):
    """Amounts by name. A name that is missing has 0."""

    def __missing__(self, name: str) -> float:
        return 0

    def add(self, amounts: Values) -> None:
        for name, amount in amounts.items():
            self[name] += amount

    def largest_first(self) -> dict[str, float]:
        return dict(sorted(self.items(), key=lambda each: -each[1]))


@dataclass(frozen=True)
class Item:
    """One cost, such as a kernel's share of a step or a saved tensor."""

    owner: Place | None
    values: Values
    op: str = ""
    kernel: str = ""
    row: str | None = None  # for a cost that has no owner by design


@dataclass(frozen=True)
class Measure:
    """What the values of items mean."""

    columns: tuple[str, ...]
    added: tuple[str, ...]  # the columns that make up a total
    noise: float = 0.0  # the fraction by which layers may differ and still count as identical

    def total(self, values: Values) -> float:
        return sum(values.get(column, 0) for column in self.added)


@dataclass(frozen=True)
class Grouping:
    """What `--by` and `--depth` ask for."""

    by: str = "module"
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.by not in GROUPINGS and not (self.by.startswith("label:") and self.by != "label:"):
            choices = f"Choose one of {', '.join(GROUPINGS)} or label:KEY."
            raise GraphlogError(
                f"cannot group by {self.by!r}.{did_you_mean(self.by, GROUPINGS)} {choices}"
            )
        if self.depth is not None and self.by != "module":
            raise GraphlogError(
                f"a depth cuts module paths, so it does not apply to grouping by {self.by}"
            )
        if self.depth is not None and self.depth < 1:
            raise GraphlogError(f"the depth must be at least 1, not {self.depth}")

    def name_of(self, item: Item) -> str:
        """The row that an item belongs to."""
        if self.by in ("op", "kernel"):
            return getattr(item, self.by) or f"(no {self.by})"
        if item.row:
            return item.row
        owner = item.owner
        if owner is None:
            return UNKNOWN_OWNER
        if self.by == "module":
            return ".".join(owner.get("module", "").split(".")[: self.depth]) or TOP_LEVEL
        if self.by == "class":
            return owner.get("module_class") or (
                "(unknown class)" if "module" in owner else TOP_LEVEL
            )
        if self.by == "line":
            return wording.line_of(owner) or "(unknown line)"
        key, labels = self.by.removeprefix("label:"), owner.get("custom", {})
        if key not in labels:
            return f"(no label {key})"
        return f"{key}={labels[key] if isinstance(labels[key], str) else value_text(labels[key])}"


@dataclass
class Breakdown:
    """Rows that do not overlap.

    By module, a row holds the module's own share, without its children's.
    """

    measure: Measure
    grouping: Grouping
    rows: dict[str, Values] = field(default_factory=dict)  # the largest comes first
    # Parts of the total that are in no row, such as `outside`.
    extras: dict[str, float] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)  # by module path, where known
    # By row, extra or `total`: its longest step less its shortest, times the number of steps.
    noise: dict[str, float] = field(default_factory=dict)
    run_to_run: float = 0.0  # the fraction by which two runs of the same code differ anyway

    @classmethod
    def of(
        cls,
        items: Iterable[Item],
        measure: Measure,
        grouping: Grouping,
        extras: Values | None = None,
    ) -> Breakdown:
        rows: dict[str, Sums] = {}
        classes = {}
        for item in items:
            rows.setdefault(grouping.name_of(item), Sums()).add(item.values)
            if item.owner and "module" in item.owner and "module_class" in item.owner:
                classes[item.owner["module"]] = item.owner["module_class"]
        ordered = sorted(rows.items(), key=lambda row: -measure.total(row[1]))
        return cls(measure, grouping, dict(ordered), dict(extras or {}), classes)

    @property
    def total(self) -> float:
        return sum(map(self.measure.total, self.rows.values())) + sum(self.extras.values())

    def divided_by(self, count: float) -> Breakdown:
        """For example per step, so that traces of different lengths can be compared."""
        rows: dict[str, Values] = {
            n: {c: value / count for c, value in row.items()} for n, row in self.rows.items()
        }
        extras = {name: value / count for name, value in self.extras.items()}
        noise = {name: value / count for name, value in self.noise.items()}
        return replace(self, rows=rows, extras=extras, noise=noise)

    def is_noise(self, now: float, before: float, noise: float) -> bool:
        """`noise` is that of both runs together."""
        return abs(now - before) <= max(noise, self.run_to_run * min(now, before))

    def data(self, against: Breakdown | None = None) -> dict[str, Any]:
        """For `--json`.

        With another run, the whole and each row also have its values and the change since then.
        """
        data: dict[str, Any] = {"total": self.total, **self.extras}
        if against is None:
            return data | {"rows": [{"name": name, **self._row(name)} for name in self.rows]}
        rows = []
        for name in self.rows | against.rows:
            now, before = self._row(name), against._row(name)
            change = self.measure.total(now) - self.measure.total(before)
            rows.append({"name": name, **now, "against": before, "change": change})
            if self.run_to_run:
                totals = self.measure.total(now), self.measure.total(before)
                rows[-1]["is_noise"] = self.is_noise(*totals, self.noise_with(against, name))
        if self.run_to_run:
            noise = self.noise_with(against, "total")
            data["is_noise"] = self.is_noise(self.total, against.total, noise)
        data["against"] = {"total": against.total, **against.extras}
        return data | {"change": self.total - against.total, "rows": rows}

    def noise_with(self, other: Breakdown | None, name: str) -> float:
        return self.noise.get(name, 0) + (other.noise.get(name, 0) if other else 0)

    def _row(self, name: str) -> Values:
        return {column: self.rows.get(name, {}).get(column, 0) for column in self.measure.columns}
