"""Fills in what a cache hit hides, from the compile that made the cache's entry.

That is the code which really ran.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

import msgspec

from graphlog.format.events import Event
from graphlog.logs.cache_entries import CompileSoFar, Entry, entries_in, records_passes
from graphlog.logs.files import runs_beside
from graphlog.logs.model import Process
from graphlog.logs.read_event import AboutCacheHits, ReadEvent

# A file's own events; only lines with that text, if one is given.
Read = Callable[[Path, str | None], Iterable[Event]]
_Key = tuple[str, str | None]  # a cache and a key in it
_HitId = tuple[Process, int, str | None, _Key]

_USERS_TEXT = frozenset(
    {"custom", "written", "leaked", "labelled", "overwritten", "text", "message"}
)
_encode_lines = msgspec.json.Encoder().encode_lines


class Replacement(NamedTuple):
    marks: AboutCacheHits  # for the hit's own line
    packed_lines: bytes = zlib.compress(b"")  # the lines that follow it


def _key(event: Event) -> _Key:
    return event["cache"], event.get("cache_key")


def _hit_id(hit: Event) -> _HitId:
    return Process.of(hit), hit["ts"], hit.get("compile_id"), _key(hit)


class CacheHits:
    """Reads nothing until it is asked about a hit."""

    def __init__(self, files: Sequence[Path], read: Read) -> None:
        # By run, the compile ids that it has supplied. Whoever tells the user about them clears
        # this.
        self.untold: dict[str, dict[str, None]] = {}
        self._read = read
        self._entries = _Entries(files, read)
        self._replacements: dict[Path, dict[_HitId, Replacement]] = {}

    def lines_for(self, hit: Event, file: Path) -> tuple[bytes, bytes]:
        """The hit's line with what is known about it, and the lines that are to follow it."""
        if file not in self._replacements:
            self._replacements[file] = _Planner(self._entries, file, self._read).plan()
        marks, packed_lines = self._replacements[file].get(_hit_id(hit), Replacement({}))
        if run := marks.get("hit_served_from_run"):
            self.untold.setdefault(run, {})[hit.get("compile_id", "?")] = None
        return _encode_lines([{**hit, **marks}]), zlib.decompress(packed_lines)


class _Entries:
    """Finds the compile that made a cache's entry: in the same run, or else in the newest run
    before it.
    """

    def __init__(self, files: Sequence[Path], read: Read) -> None:
        self._files = tuple(files)
        self._read = read
        self._misses_in = cache(self._find_misses)
        self._entries_in = lru_cache(maxsize=4)(lambda file: entries_in(read(file, None)))

    @cached_property
    def _runs(self) -> list[tuple[Path, ...]]:
        return [self._files, *runs_beside(self._files)]

    def find(self, hit: Event) -> Entry | None:
        for run in self._runs if "cache_key" in hit else ():
            misses = [
                each
                for each in self._misses_in(run).get(_key(hit), ())
                if _can_have_stored(each[0], hit)
            ]
            # Ranks on different hosts have different caches, and a label is no part of a key.
            misses.sort(
                key=lambda each: (each[0]["rank"] == hit["rank"], each[0]["ts"]), reverse=True
            )
            for miss, file in misses:
                if entry := next(
                    (entry for entry in self._entries_in(file) if entry.miss == miss), None
                ):
                    return entry
        return None

    def _find_misses(self, run: tuple[Path, ...]) -> dict[_Key, list[tuple[Event, Path]]]:
        misses = defaultdict(list)
        for file in run:
            for event in self._read(file, '"cache.missed"'):
                if event["event"] == "cache.missed":
                    misses[_key(event)].append((event, file))
        return misses


def _can_have_stored(miss: Event, hit: Event) -> bool:
    """The clocks of two ranks need not agree."""
    return miss["ts"] <= hit["ts"] or (miss["run"] == hit["run"] and miss["rank"] != hit["rank"])


class _Planner:
    """Goes through one file, and makes the replacement for each hit in it."""

    def __init__(self, entries: _Entries, file: Path, read: Read) -> None:
        self._entries, self._file, self._read = entries, file, read
        self._compiles: dict[tuple[Process, str | None], CompileSoFar] = defaultdict(CompileSoFar)
        self._records_passes: set[Process] = set()

    @cached_property
    def _graph_ids(self) -> dict[Process, set[str]]:
        """From a pass of its own, because a borrowed graph must not take an id that is used later
        on.
        """
        ids = defaultdict(set)
        for event in self._read(self._file, '"graph"'):
            if "graph" in event:
                ids[Process.of(event)].add(event["graph"])
        return ids

    def plan(self) -> dict[_HitId, Replacement]:
        replacements: dict[_HitId, Replacement] = {}
        # Hits outside Inductor, which may turn out to be steps of AOTAutograd's lookup.
        loose: list[Event] = []
        for event in self._read(self._file, None):
            compile = self._follow(event)
            if event["event"] not in ("cache.hit", "cache.missed"):
                continue
            if event["cache"] == "aot_autograd":
                replacements |= {
                    _hit_id(hit): Replacement({"hit_within_lookup": True}) for hit in loose
                }
                loose.clear()
            if event["event"] == "cache.missed":
                continue
            if event["cache"] == "fx_graph" and "inductor" not in compile.phases:
                loose.append(event)
            elif entry := self._entries.find(event):
                lines = _encode_lines(self._borrow(entry, event))
                replacements[_hit_id(event)] = Replacement(_marks(entry), zlib.compress(lines, 1))
        return replacements

    def _follow(self, event: Event) -> CompileSoFar:
        key = Process.of(event), event.get("compile_id")
        if event["event"] == "compile.started":
            self._compiles.pop(key, None)
        elif event["event"] == "run.started" and records_passes(event):
            self._records_passes.add(key[0])
        self._compiles[key].add(event)
        return self._compiles[key]

    def _borrow(self, entry: Entry, hit: Event) -> Iterator[Event]:
        """The entry's events as the hit's process would have logged them."""
        new_ids = self._new_graph_ids(entry, hit)
        own = {
            name: value
            for name, value in hit.items()
            if name in ("ts", "run", "rank", "pid", "compile_id")
        }
        wants_passes = Process.of(hit) in self._records_passes
        for logged in entry.events():
            if logged["artifact"] == "passes" and not wants_passes:
                continue
            logged.pop("compile_id", None)
            event = cast(
                ReadEvent, {**_renamed(logged, new_ids), **own, "borrowed_from_run": logged["run"]}
            )
            self._follow(event)
            # The compile that made AOTAutograd's entry may itself have been served Inductor's.
            is_inductors_hit = event["event"] == "cache.hit" and event["cache"] == "fx_graph"
            if (
                is_inductors_hit
                and hit["cache"] == "aot_autograd"
                and (inner := self._entries.find(event))
            ):
                yield cast(Event, {**event, **_marks(inner)})
                yield from self._borrow(inner, event)
            else:
                yield event

    def _new_graph_ids(self, entry: Entry, hit: Event) -> dict[str, str]:
        """Graphs from before the lookup become the hit's own.

        The others keep their ids, unless those are taken.
        """
        process = Process.of(hit)
        ours = {
            place: graph
            for graph, place in self._compiles[process, hit.get("compile_id")]
            .graph_places()
            .items()
        }
        new_ids = {
            graph: ours[place] for graph, place in entry.earlier_graphs.items() if place in ours
        }
        taken = self._graph_ids[process]
        for graph in sorted((entry.graphs | entry.earlier_graphs.keys()) - new_ids.keys()):
            new_ids[graph] = next(filter(lambda free: free not in taken, _ids_like(graph)))
            taken.add(new_ids[graph])
        return {old: new for old, new in new_ids.items() if old != new}


def _ids_like(graph: str) -> Iterator[str]:
    yield graph
    yield from (f"{graph}-{copy}" for copy in count(2))


def _marks(entry: Entry) -> AboutCacheHits:
    return {"hit_served_from_run": entry.miss["run"], "hit_has_passes": entry.has_passes}


def _renamed(value: Any, new_ids: dict[str, str]) -> Any:
    """Looks at every field, so that it also serves events that this version does not know."""
    if not new_ids:
        return value
    if isinstance(value, dict):
        return {
            name: each if name in _USERS_TEXT else _renamed(each, new_ids)
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [_renamed(each, new_ids) for each in value]
    return new_ids.get(value, value) if isinstance(value, str) else value
