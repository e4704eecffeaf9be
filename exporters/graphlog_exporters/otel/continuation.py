"""Keeps each trace under 5 MB, past which Grafana Tempo silently drops spans by default.

The ranks of a job share one trace, so each gets an equal part of it. What a process has beyond its
part goes to further traces of its own, in which every span links to its place in the first.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from graphlog.format.events import Event

MAX_TRACE_BYTES = 4_500_000  # this leaves room for each request's resource attributes
_MAX_WORLD_SIZE = 2**16


def part_of_shared_trace(first_line: Event) -> int:
    """How many bytes of the job's trace a process may fill."""
    size = max(1, min(first_line.get("world_size", 1), _MAX_WORLD_SIZE))
    ranks: set[int] = set()
    spans = first_line.get("settings", {}).get("ranks")
    for span in spans if isinstance(spans, list | tuple) else ():
        match span:
            case [int(first), int(last)]:
                ranks.update(range(max(first, 0), min(last + 1, size)))
    return MAX_TRACE_BYTES // (len(ranks) or size)


@dataclass
class Continuation:
    """A further trace. Its ids are derived, so that a live run and its replay agree."""

    name: str  # of the process, and the trace's number
    start: int
    end: int
    size: int = 0

    @property
    def trace_id(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()[:32]

    @property
    def root_id(self) -> str:
        return hashlib.sha256(self.name.encode()).hexdigest()[32:48]
