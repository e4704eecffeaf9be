"""Keeps each trace under 5 MB, past which Grafana Tempo silently drops spans by default.

The ranks of a job share one trace, so each gets an equal part of it. What a process has beyond its
part goes to further traces of its own, in which every span links to its place in the first.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from graphlog.format.events import Event
from graphlog.format.ranks import recording_ranks

MAX_TRACE_BYTES = 4_500_000  # this leaves room for each request's resource attributes


def part_of_shared_trace(first_line: Event) -> int:
    """How many bytes of the job's trace a process may fill."""
    return MAX_TRACE_BYTES // max(len(recording_ranks(first_line)), 1)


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
