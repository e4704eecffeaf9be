"""Stretches of time, in which overlap counts once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator

Interval = tuple[float, float]


class Intervals:
    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __iter__(self) -> Iterator[Interval]:
        return zip(self._starts, self._ends, strict=True)

    @property
    def length(self) -> float:
        return sum(end - start for start, end in self)

    def within(self, start: float, end: float) -> Iterator[Interval]:
        index = bisect_right(self._ends, start)
        while index < len(self._starts) and self._starts[index] < end:
            yield max(start, self._starts[index]), min(end, self._ends[index])
            index += 1

    def gaps(self, start: float, end: float) -> Iterator[Interval]:
        for first, last in self.within(start, end):
            if first > start:
                yield start, first
            start = last
        if start < end:
            yield start, end
