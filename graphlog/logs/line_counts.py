"""Compares the lines that were read with the counts in each process's last line, which shows any
that are missing.
"""

from __future__ import annotations

from collections import Counter
from operator import itemgetter
from typing import cast

from graphlog.format.events import KINDS, Event
from graphlog.logs.read_event import ReadEvent

# No judgement rests on the other artifacts, or on a user's own events.
_NEEDED = frozenset(
    kind.name for kind in KINDS.values() if kind.artifact in ("run", "annotation", "passes")
)
_name = itemgetter("event")
_process_and_name = itemgetter("run", "rank", "pid", "event")


class LineCounts:
    def __init__(self) -> None:
        self._read: Counter[tuple[str, int, int, str]] = Counter()

    def add(self, batch: list[Event]) -> list[Event]:
        """Returns the batch, with `missing_lines` on any run.finished in it."""
        if batch and "borrowed_from_run" in batch[0]:  # such lines come in batches of their own
            return batch
        counted = 0
        if "run.finished" in map(_name, batch):
            for place in [
                place for place, event in enumerate(batch) if event["event"] == "run.finished"
            ]:
                self._read.update(map(_process_and_name, batch[counted:place]))
                counted = place + 1
                self._compare(cast(ReadEvent, batch[place]))
        self._read.update(map(_process_and_name, batch[counted:]))
        return batch

    def _compare(self, finished: ReadEvent) -> None:
        process = finished["run"], finished["rank"], finished["pid"]
        read = {name: self._read.pop((*process, name), 0) for name in _NEEDED}
        missing = sum(
            max(0, count - read[name])
            for name, count in finished["counts"].items()
            if name in _NEEDED
        )
        finished["missing_lines"] = missing
