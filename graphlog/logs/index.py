"""Sorts a run's lines by process and by compile, in one pass over its files.

The lines stay in memory, compressed, so that no file is read twice and a pipe can be read too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import zstandard

from graphlog.format.events import KINDS, Event
from graphlog.logs.files import is_named_like_a_log
from graphlog.logs.model import Process
from graphlog.logs.opener import Unreadable, blocks_of_lines
from graphlog.logs.outline import Outline
from graphlog.logs.reader import Reader, decode

# No judgement rests on the other artifacts, or on a user's own events.
_NEEDED = {kind.name for kind in KINDS.values() if kind.artifact in ("run", "annotation", "passes")}
_STARTS = ("run.started", "compile.started")
_name = itemgetter("event")


@dataclass(eq=False)
class CompileLog:
    """The lines of one compile, or without a compile id, all other lines of a process."""

    process_log: ProcessLog = field(repr=False)
    compile_id: str | None
    outline: Outline = field(default_factory=Outline)
    packed: list[bytes] = field(default_factory=list)

    def events(self, containing: bytes = b"") -> Iterator[Event]:
        """With `containing`, it may leave out the lines that lack that text."""
        for lines in map(zstandard.decompress, self.packed):
            if not containing:
                yield from decode(lines)
            elif containing in lines:
                yield from decode(b"\n".join(e for e in lines.split(b"\n") if containing in e))


@dataclass(eq=False)
class ProcessLog:
    """The lines of one process. In an excerpt, its first or last line can be missing."""

    process: Process
    first_time: int
    started: Event | None = None
    finished: Event | None = None
    faults: list[Event] = field(default_factory=list)  # probe.failed and log.capped
    counts: Counter[str] = field(default_factory=Counter)  # of the lines that were read, by event
    graph_ids: set[str | None] = field(default_factory=set)
    compiles: list[CompileLog] = field(default_factory=list)
    # Compile ids repeat after torch.compiler.reset().
    _latest: dict[str | None, CompileLog] = field(default_factory=dict)

    def add(self, events: list[Event], packed: bytes) -> None:
        """The events are all of one compile, and only the first can be a `compile.started`."""
        compile_id = events[0].get("compile_id")
        if compile_id not in self._latest or events[0]["event"] == "compile.started":
            self._latest[compile_id] = CompileLog(self, compile_id)
            self.compiles.append(self._latest[compile_id])
        compile = self._latest[compile_id]
        compile.packed.append(packed)
        compile.outline.add(events)
        self.counts.update(map(_name, events))
        self.graph_ids.update([event.get("graph") for event in events])
        for event in [event for event in events if event["artifact"] == "run"]:
            if event["event"] == "run.started":
                self.started = event
            elif event["event"] == "run.finished":
                self.finished = event
            elif event["event"] in ("probe.failed", "log.capped"):
                self.faults.append(event)

    def setting(self, name: str) -> list[object]:
        """A setting that is a list. It is empty if the log does not say."""
        value = self.started["settings"].get(name) if self.started else None
        return list(value) if isinstance(value, list | tuple) else []

    @property
    def records_passes(self) -> bool:
        return "passes" in self.setting("artifacts")

    @property
    def is_filtered(self) -> bool:
        return bool(self.setting("events") or self.setting("modules"))

    @property
    def missing_lines(self) -> int:
        """How many of the lines that its last line counts were not read."""
        written = self.finished["counts"] if self.finished else {}
        return sum(max(0, written[name] - self.counts[name]) for name in _NEEDED & written.keys())


class Packed(NamedTuple):
    process_log: ProcessLog
    lines: bytes  # a Zstandard frame
    has_users_events: bool


class Index:
    def __init__(self) -> None:
        self.processes: list[ProcessLog] = []
        self.packed: list[Packed] = []  # all valid lines, in the files' order
        self.problems: list[str] = []  # what could not be read
        self.empty_files: list[Path] = []  # those that gave no event
        self._latest: dict[Process, ProcessLog] = {}  # a process id can be used again
        self._pack = zstandard.ZstdCompressor(level=1).compress

    @classmethod
    def of(cls, files: Sequence[Path], advance: Callable[[int], None] | None = None) -> Index:
        """`advance` is told how many more bytes have been read."""
        index = cls()
        for file in files:
            reader, size_before = Reader(file), len(index.packed)
            try:
                index.add(reader, blocks_of_lines(file, advance))
            except Unreadable as error:
                if len(files) == 1:
                    raise
                reader.unreadable = error.reason  # the other ranks can still be checked
            index.problems += [f"{file}: {message}" for message in reader.messages()]
            is_empty = len(index.packed) == size_before and is_named_like_a_log(file)
            if is_empty or reader.unreadable:
                index.empty_files.append(file)
        return index

    def add(self, reader: Reader, blocks: Iterable[bytes]) -> None:
        for events, lines in reader.batches(blocks):
            start = 0
            for _, group in groupby(_keys(events)):
                end = start + len(list(group))
                self._add_lines(events[start:end], b"\n".join([*lines[start:end], b""]))
                start = end

    def _add_lines(self, events: list[Event], lines: bytes) -> None:
        first, process = events[0], Process.of(events[0])
        log = self._latest.get(process)
        if log is None or (first["event"] == "run.started" and log.started):
            log = self._latest[process] = ProcessLog(process, first["ts"])
            self.processes.append(log)
        packed = bytes(memoryview(self._pack(lines)))  # the original has room for all the lines
        log.add(events, packed)
        self.packed.append(Packed(log, packed, not KINDS.keys() >= set(map(_name, events))))


def _keys(events: list[Event]) -> Iterator[object]:
    """Neighbouring events have equal keys if they belong to the same compile."""
    starts = 0
    for event in events:
        starts += event["event"] in _STARTS
        yield event["run"], event["rank"], event["pid"], event.get("compile_id"), starts
