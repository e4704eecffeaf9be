"""The most memory that tensors hold at one moment of a step, and what it is made of."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from graphlog.analysis.breakdown import Breakdown, Grouping, Item, Measure, Sums
from graphlog.format.events import Owner, Place

KINDS = ("parameters", "gradients", "optimizer", "activations", "temporaries", "other")
AT_PEAK = Measure(KINDS, KINDS)
INPUTS = "(inputs)"  # the row of what the model is given
_MAX_LISTED = 100


@dataclass(eq=False, slots=True)
class Allocation:
    bytes: int
    kind: str = "other"
    owner: Owner | None = None
    row: str | None = None  # where it goes if it has no owner by design
    op: str = ""
    description: str = ""  # its type and shape, where known
    graph: str | None = None
    node: str | None = None
    start: float = -inf  # microseconds
    end: float = inf

    def item(self, column: str) -> Item:
        return Item(self.owner, {column: self.bytes}, self.op, row=self.row)

    @property
    def module(self) -> str:
        return Grouping().name_of(self.item(""))

    def data(self) -> dict[str, Any]:
        names = ("bytes", "kind", "owner", "op", "description", "graph", "node")
        return {"module": self.module} | {name: getattr(self, name) for name in names}


@dataclass
class Peak:
    live: list[Allocation]
    is_measured: bool
    phase: str  # forward, backward or optimizer
    running: Place  # the module and line at that moment
    device: str = ""
    time: float = 0
    notes: list[str] = field(default_factory=list)
    # Why a limit cannot be checked against it, if it may be far below the real peak.
    why_too_low: str | None = None

    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self.live)

    @property
    def kinds(self) -> Sums:
        sums = Sums(dict.fromkeys(KINDS, 0))
        for each in self.live:
            sums[each.kind] += each.bytes
        return sums

    @property
    def largest_first(self) -> list[Allocation]:
        return sorted(self.live, key=lambda each: -each.bytes)

    def breakdown(self, grouping: Grouping) -> Breakdown:
        return Breakdown.of((each.item(each.kind) for each in self.live), AT_PEAK, grouping)

    def data(self, grouping: Grouping, against: Peak | None = None) -> dict[str, Any]:
        now, before = _rows(self, grouping), _rows(against, grouping)
        rows = [{"name": name, "bytes": now[name]} for name in now | before]
        data: dict[str, Any] = {
            "bytes": self.bytes,
            "measured": self.is_measured,
            "phase": self.phase,
            "module": self.running.get("module", ""),
            "file": self.running.get("file"),
            "line": self.running.get("line"),
            "kinds": self.kinds,
            "rows": rows,
            "tensors": [each.data() for each in self.largest_first[:_MAX_LISTED]],
            "notes": self.notes,
        }
        if against:
            for row, name in zip(rows, now | before, strict=True):
                row |= {"against": {"bytes": before[name]}, "change": now[name] - before[name]}
            data["against"] = {"bytes": against.bytes, "kinds": against.kinds}
            data["change"] = self.bytes - against.bytes
        return data


def _rows(peak: Peak | None, grouping: Grouping) -> Sums:
    rows = peak.breakdown(grouping).rows if peak else {}
    return Sums({name: AT_PEAK.total(row) for name, row in rows.items()})


def totals_over_time(allocations: Sequence[Allocation]) -> list[tuple[float, int]]:
    """The bytes in use from each moment at which they change. The first moment is -inf."""
    changes: dict[float, int] = {-inf: 0}
    for each in allocations:
        changes[each.start] = changes.get(each.start, 0) + each.bytes
        changes[each.end] = changes.get(each.end, 0) - each.bytes
    total = 0
    return [(time, total := total + changes[time]) for time in sorted(changes) if time != inf]


def kinds_over_time(allocations: Sequence[Allocation]) -> Iterator[tuple[float, Sums]]:
    """The bytes of each kind, from each moment at which they change."""
    changes: dict[float, Sums] = {}
    for each in allocations:
        changes.setdefault(each.start, Sums())[each.kind] += each.bytes
        changes.setdefault(each.end, Sums())[each.kind] -= each.bytes
    now = Sums(dict.fromkeys(KINDS, 0))
    for time in sorted(changes):
        now.add(changes[time])
        if abs(time) != inf:
            yield time, Sums(now)
