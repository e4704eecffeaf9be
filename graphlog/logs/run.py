"""A recorded run. Every command asks it for compiles and events."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import zstandard

from graphlog import settings
from graphlog.format.events import Event
from graphlog.logs.caches import Caches
from graphlog.logs.files import empty_latest_run, find_files
from graphlog.logs.index import CompileLog, Index, ProcessLog
from graphlog.logs.model import Compile, Hit
from graphlog.logs.outline import Outline, TracedGraph
from graphlog.logs.reader import Reader, decode_plain
from graphlog.runtime.errors import ExitStatus, GraphlogError

# The compiles of a larger log are built again for each question, so that the memory needed depends
# on the largest compile and not on the log.
_MAX_KEPT_EVENTS = 250_000


class Progress:
    """Receives the progress of long work on a log. This base class shows nothing."""

    def advance(self, size: int) -> None:
        """`size` more bytes have been read."""

    def show(self, step: str, percent: int | None = None) -> None:
        """Other work is under way. An empty `step` means that it is over."""


class Outlined(NamedTuple):
    """A compile without its nodes, but with what stands in for its cache hits."""

    process_log: ProcessLog
    compile_id: str | None
    outline: Outline
    hits: list[Hit]
    graphs: list[TracedGraph]

    def events(self, name: str) -> list[Event]:
        return self.outline.events(name)

    def last(self, name: str) -> Event:
        return self.outline.last(name)


class Files(NamedTuple):
    paths: list[Path]
    later_run: str | None = None  # a run that began after this one and recorded nothing

    @classmethod
    def find(cls, paths: Sequence[str | os.PathLike[str]], allow_earlier: bool = False) -> Files:
        """With no paths, the newest run in the folder that the settings name.

        If the newest run recorded nothing, that is an error, unless an earlier one is allowed.
        """
        wanted = [Path(path) for path in paths or [settings.load({}, os.environ)[0].dir]]
        later_run = None
        for place, path in enumerate(wanted):
            if empty := empty_latest_run(path):
                if not allow_earlier or not empty.earlier:
                    raise GraphlogError(str(empty), ExitStatus.NO_ANSWER)
                wanted[place], later_run = empty.folder, empty.run
        return cls(find_files(wanted), later_run)


class Run:
    def __init__(self, files: Files, index: Index) -> None:
        self.files, self.later_run = files
        self.problems, self.empty_files = index.problems, index.empty_files
        self.processes = index.processes
        self.progress = Progress()
        self.chosen_rank: int | None = None
        self.is_capture = False  # a capture is of one process, which may still be recording
        self._index = index
        self._caches = Caches(index, self.files)
        self._outlines: dict[CompileLog, Outlined] = {}
        self._is_small = sum(log.counts.total() for log in self.processes) <= _MAX_KEPT_EVENTS
        self._kept: dict[CompileLog, Compile] = {}

    @classmethod
    def read(cls, files: Files, progress: Progress | None = None) -> Run:
        progress = progress or Progress()
        try:
            index = Index.of(files.paths, progress.advance)
        finally:
            progress.show("")
        if index.problems and not index.processes:
            raise GraphlogError(f"no graphlog event was found. {index.problems[0]}")
        run = cls(files, index)
        run.progress = progress
        return run

    @classmethod
    def of_events(cls, events: Sequence[Event]) -> Run:
        index = Index()
        index.add(Reader(Path("<capture>")), [msgspec.json.Encoder().encode_lines(events)])
        run = cls(Files([]), index)
        run.is_capture = True
        return run

    @property
    def ranks(self) -> list[int]:
        return sorted({log.process.rank for log in self.processes})

    def kept_traces(self, name: str) -> Path | None:
        """The folder of that name in which `run --profile` kept traces, if the run has one."""
        folders = (file.parent / name for file in self.files if file.is_file())
        return next((folder for folder in folders if any(folder.glob("rank*.json*"))), None)

    def only(self, rank: int | None) -> Run:
        """The same run, without the other ranks. None keeps them all."""
        if rank is None:
            return self
        if rank not in self.ranks:
            listed = ", ".join(map(str, self.ranks[:20])) or "none"
            raise GraphlogError(f"rank {rank} is not in the log, whose ranks are: {listed}")
        run = copy(self)
        run.chosen_rank = rank
        run.processes = [log for log in self.processes if log.process.rank == rank]
        return run

    def logs(self) -> list[CompileLog]:
        return [log for process in self.processes for log in process.compiles]

    def compiles(self) -> Iterator[Compile]:
        return map(self.build, self.logs())

    def build(self, log: CompileLog, containing: str = "") -> Compile:
        """A compile that had a cache hit has the graphs of the one that filled the cache.

        With `containing`, it may lack the lines without that text, which is much quicker.
        """
        if containing and not self._is_small and not log.outline.events("cache.hit"):
            part = Compile(log.process_log.process, log.compile_id)
            for event in log.events(containing.encode()):
                part.add(event)
            return part
        compile = self._kept.get(log) or self._caches.build(log)
        if self._is_small:
            self._kept[log] = compile
        return compile

    def outlines(self) -> list[Outlined]:
        for log in self.logs():
            if log not in self._outlines:
                hits = self.build(log).hits if log.outline.events("cache.hit") else []
                outline = log.outline.with_events([event for hit in hits for event in hit.events])
                hits = [replace(hit, events=[]) for hit in hits]
                graphs = list(outline.graphs())
                self._outlines[log] = Outlined(
                    log.process_log, log.compile_id, outline, hits, graphs
                )
        return [self._outlines[log] for log in self.logs()]

    def events(self, near_users_events: bool = False) -> Iterator[Event]:
        """The lines that the run itself logged, in their order, with users' own fields too."""
        for packed in self.packed_lines(near_users_events):
            yield from decode_plain(zstandard.decompress(packed))

    def packed_lines(self, near_users_events: bool = False) -> Iterator[bytes]:
        """The same lines as Zstandard frames."""
        chosen = set(self.processes)
        for each in self._index.packed:
            if each.process_log in chosen and (each.has_users_events or not near_users_events):
                yield each.lines
