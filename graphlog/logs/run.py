"""A run without its nodes, which is several times quicker to read than its graphs."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, cast

import msgspec

from graphlog.format.events import Event
from graphlog.logs.model import Compile, Process
from graphlog.logs.reader import Log

_FIELDS = (
    "source",
    "reason",
    "purpose",
    "compile_id",
    "function",
    "file",
    "line",
    "error",
    "cache",
    "node_count",
    "versions",
    "command",
    "dropped",
    "message",
    "phase",
    "graph",
    "fallback_reason",
)
_DECISIONS = frozenset(
    {"seq_nr.assigned", "node.created", "meta.indexed", "meta.copied", "meta.skipped"}
)
_ABOUT_A_COMPILE = frozenset(
    {
        "compile.started",
        "compile.finished",
        "cache.hit",
        "cache.missed",
        "graph.started",
        "graph.finished",
        "phase.started",
    }
)
_ABOUT_A_PROCESS = frozenset({"run.started", "run.finished", "probe.failed", "log.capped"})

# An event's name, source, reason and purpose.
Decision = tuple[str, str | None, str | None, str | None]


class Run:
    """Reads the log once.

    Its compiles have only a `context`; `logs.compiles` builds them with their graphs.
    """

    def __init__(self, log: Log) -> None:
        self.context: list[Event] = []  # the events about its processes
        self.compiles: dict[int, list[Compile]] = defaultdict(list)  # by rank, like the counters
        self.decisions: dict[int, Counter[Decision]] = defaultdict(Counter)
        self.other_events: dict[int, Counter[str]] = defaultdict(Counter)
        self._latest: dict[tuple[Process, str | None], Compile] = {}
        for rows in log.rows(*_FIELDS, borrow=False):
            counts = Counter(
                [
                    (r.rank, r.event, r.source, r.reason, r.purpose)
                    for r in rows
                    if r.event in _DECISIONS
                ]
            )
            for key, count in counts.items():
                self.decisions[key[0]][key[1:]] += count
            for row in [row for row in rows if row.event not in _DECISIONS]:
                self._add(row)
        self.ranks = sorted({*self.decisions, *self.other_events})

    def _add(self, row: Any) -> None:
        self.other_events[row.rank][row.event] += 1
        if row.event in _ABOUT_A_PROCESS:
            self.context.append(_as_event(row))
        elif row.event in _ABOUT_A_COMPILE:
            key = (Process(row.run, row.rank, row.pid), row.compile_id)
            # Ids repeat after torch.compiler.reset().
            if key not in self._latest or row.event == "compile.started":
                self._latest[key] = Compile(*key)
                self.compiles[row.rank].append(self._latest[key])
            self._latest[key].context.append(_as_event(row))

    def events(self, *names: str) -> list[Event]:
        """The events in `context` with one of these names."""
        return [event for event in self.context if event["event"] in names]


def _as_event(row: Any) -> Event:
    return cast(
        Event,
        {name: value for name, value in msgspec.structs.asdict(row).items() if value is not None},
    )
