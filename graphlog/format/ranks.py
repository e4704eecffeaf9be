"""Which ranks of a job were to record, as a process's first line gives it."""

from __future__ import annotations

from graphlog.format.events import Event

_MAX_WORLD_SIZE = 2**20  # a damaged number must not make us count for ever


def recording_ranks(started: Event) -> set[int]:
    size = min(started.get("world_size", 1), _MAX_WORLD_SIZE)
    spans = started.get("settings", {}).get("ranks")
    ranks: set[int] = set()
    for span in spans if isinstance(spans, list | tuple) else ():
        match span:
            case [int(first), int(last)]:
                ranks.update(range(max(first, 0), min(last + 1, size)))
    return ranks or set(range(size))
