"""Turns log files into events.

It holds one block at a time, and counts the lines that it cannot read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from graphlog import settings
from graphlog.format.events import ENVELOPE, FORMAT_VERSION, KINDS, Event
from graphlog.format.schema import field_types
from graphlog.logs.cache_hits import CacheHits
from graphlog.logs.files import (
    CutShort,
    Unreadable,
    blocks,
    empty_latest_run,
    find_files,
    is_named_like_a_log,
)
from graphlog.logs.line_counts import LineCounts
from graphlog.logs.read_event import AboutCacheHits
from graphlog.runtime.errors import ExitStatus, GraphlogError

Decode = Callable[[bytes], list[Any]]

decode_plain = msgspec.json.Decoder().decode_lines
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_HIT = b'"cache.hit"'
_LINE_START = re.compile(rb'\{ ?"v": ?\d')
_VERSION = re.compile(rb'"v": ?(\d{1,9})\b')
_REQUIRED = {kind.name: frozenset(kind.required) for kind in KINDS.values()}
_NONE: frozenset[str] = frozenset()


@cache
def _types() -> dict[str, Any]:
    return field_types() | {"v": Literal[1]}


@cache
def _event_decoder() -> Any:
    declare: Any = TypedDict
    envelope = declare("Envelope", {name: _types()[name] for name in ENVELOPE})
    rest = declare(
        "Rest", {name: kind for name, kind in _types().items() if name not in ENVELOPE}, total=False
    )
    return msgspec.json.Decoder(type(envelope)("Line", (envelope, rest, AboutCacheHits), {}))


@cache
def row_type(fields: tuple[str, ...], closed: bool = False) -> Any:
    """A struct of the envelope and `fields`.

    A closed one refuses a line that has any other field.
    """
    envelope = [(name, _types()[name]) for name in ENVELOPE]
    rest = [(name, _types()[name] | None, None) for name in fields if name not in ENVELOPE]
    return msgspec.defstruct("Row", [*envelope, *rest], gc=False, forbid_unknown_fields=closed)


class Progress:
    """Receives the progress of long work on a log. This base class shows nothing."""

    def advance(self, size: int) -> None:
        """`size` more bytes have been read."""

    def show(self, step: str, percent: int | None = None) -> None:
        """Other work is under way. An empty `step` means that it is over."""


class Log:
    """A run's events. After a whole pass, `problems()` says what could not be read.

    In `events` and `rows`, a cache hit is followed by the events of the compile that made the
    cache's entry, if an earlier run recorded it. `whole_events` and `scan` give only the lines that
    this run logged.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self.later_run: str | None = None  # a run that began after this one and recorded nothing
        self.empty_files: list[Path] = []  # those that gave no event, known after a whole pass
        self.progress = Progress()
        self.has_events = False  # known after a whole pass
        self._kept: list[Event] | None = None
        self._memory: bytes | None = None
        self._problems: dict[Path, list[str]] = {}
        self._unreadable: list[Path] = []
        self.cache_hits = CacheHits(self.files, self._read_aside)

    @classmethod
    def find(cls, paths: Sequence[str | os.PathLike[str]], allow_earlier_run: bool = False) -> Log:
        """With no paths, the newest run in the folder that the settings name.

        If the newest run recorded nothing, that is an error, unless the run before it may be taken
        instead.
        """
        wanted = [Path(path) for path in paths or [settings.load({}, os.environ)[0].dir]]
        later_run = None
        for place, path in enumerate(wanted):
            if empty := empty_latest_run(path):
                if not allow_earlier_run or not empty.earlier:
                    raise GraphlogError(str(empty), ExitStatus.NO_ANSWER)
                wanted[place], later_run = empty.folder, empty.run
        log = cls(find_files(wanted))
        log.later_run = later_run
        return log

    @classmethod
    def of_events(cls, events: Sequence[Event]) -> Log:
        log = cls([Path("<capture>")])
        log._memory = msgspec.json.Encoder().encode_lines(events)
        return log

    def problems(self) -> list[str]:
        return [
            f"{file}: {problem}"
            for file, problems in self._problems.items()
            for problem in problems
        ]

    def events(self, containing: str | None = None) -> Iterator[Event]:
        """The valid events, with only their declared fields.

        `containing` is a quick filter: lines that lack that text are neither decoded nor counted.
        """
        if self._kept is not None and not containing:
            return iter(self._kept)
        if containing:
            return chain.from_iterable(self._batches(_decode_events, containing.encode()))
        return chain.from_iterable(map(LineCounts().add, self._batches(_decode_events, None)))

    def events_of(self, file: Path) -> Iterator[Event]:
        """The same events, of one file that holds whole processes."""
        return chain.from_iterable(
            map(LineCounts().add, self.scan(file, _decode_events, borrow=True))
        )

    def keep_events(self) -> None:
        """Decodes the events once for all later passes, which suits a small log."""
        self._kept = list(self.events())

    def whole_events(self) -> Iterator[Event]:
        """This run's own lines, with users' own fields too. This takes about twice as long."""
        return chain.from_iterable(self._batches(_decode_whole, None, borrow=False))

    def rows(self, *fields: str, borrow: bool = True) -> Iterator[list[Any]]:
        """The fastest way to read: batches of objects with the envelope and `fields`, None where
        absent.
        """
        return self._batches(msgspec.json.Decoder(row_type(fields)).decode_lines, None, borrow)

    def scan(
        self, file: Path, decode: Decode, text: bytes | None = None, borrow: bool = False
    ) -> Iterator[list[Any]]:
        """Decodes one file, a block at a time.

        A block that `decode` refuses is tried again line by line.
        """
        damage = _Damage(file)
        try:
            pieces = (
                blocks(file, self.progress.advance)
                if self._memory is None
                else iter([self._memory])
            )
            for block in self._with_borrowed_lines(pieces, file) if borrow else pieces:
                yield damage.read(b"\n".join(_lines_with(text, block)) if text else block, decode)
        except CutShort:
            damage.cut_short = True
        except Unreadable as error:
            if len(self.files) == 1:
                raise
            damage.unreadable = error.reason  # the other ranks can still be checked
            self._unreadable.append(file)
        # `rows` checks fewer fields, and must not hide what `events` skipped.
        if not text and self._kept is None:
            self._problems[file] = damage.messages()

    def _with_borrowed_lines(self, pieces: Iterator[bytes], file: Path) -> Iterator[bytes]:
        for block in pieces:
            if _HIT not in block:
                yield block
                continue
            for mentions_hit, lines in groupby(
                block.splitlines(keepends=True), lambda line: _HIT in line
            ):
                for piece in lines if mentions_hit else [b"".join(lines)]:
                    events = _Damage(file).read(piece, _decode_events) if mentions_hit else []
                    is_hit = [event["event"] for event in events] == ["cache.hit"]
                    yield from self.cache_hits.lines_for(events[0], file) if is_hit else [piece]

    def _read_aside(self, file: Path, containing: str | None) -> Iterator[Event]:
        """Reads any file without counting its progress or its problems.

        A file that cannot be read has no events.
        """
        log = Log([file])
        log._memory = self._memory
        with suppress(GraphlogError):
            yield from chain.from_iterable(
                log.scan(file, _decode_whole, containing.encode() if containing else None)
            )

    def is_damaged(self, file: Path) -> bool:
        return bool(self._problems.get(file))

    def require_events(self, events: int) -> None:
        """Raises an error if a whole pass found only lines that cannot be read."""
        self.has_events = events > 0
        if not events and (problems := self.problems()):
            raise GraphlogError(f"no graphlog event was found. {problems[0]}")

    def _batches(
        self, decode: Decode, text: bytes | None, borrow: bool = True
    ) -> Iterator[list[Any]]:
        sizes = dict.fromkeys(self.files, 0)
        for file in self.files:
            for batch in self.scan(file, decode, text, borrow):
                sizes[file] += len(batch)
                yield batch
        if not text:
            empty = [file for file, size in sizes.items() if not size and is_named_like_a_log(file)]
            self.empty_files = list(dict.fromkeys([*empty, *self._unreadable]))
            self.require_events(sum(sizes.values()))


def _decode_events(block: bytes) -> list[Event]:
    events: list[Event] = _event_decoder().decode_lines(block)
    for event in events:
        if not _REQUIRED.get(event["event"], _NONE) <= event.keys():
            raise msgspec.ValidationError("a required field is missing")
    return events


def _decode_whole(block: bytes) -> list[Any]:
    _decode_events(block)
    return decode_plain(block)


def _lines_with(text: bytes, block: bytes) -> Iterator[bytes]:
    end = 0
    while (found := block.find(text, end)) >= 0:
        end = block.find(b"\n", found) + 1 or len(block)
        yield block[block.rfind(b"\n", 0, found) + 1 : end]


class _Damage:
    """Reads what it can of a block that does not decode, and counts the rest."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.torn = self.foreign = 0
        self.cut_short = False
        self.reformatted = False
        self.example = self.unreadable = ""

    def read(self, block: bytes, decode: Decode) -> list[Any]:
        try:
            return decode(block)
        except UNREADABLE:
            return self._read_lines(block, decode)

    def _read_lines(self, block: bytes, decode: Decode) -> list[Any]:
        batch = []
        for line in block.splitlines():
            if not (line := line.strip(b" \t\0\x1a").removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                batch += decode(line)
                continue
            except UNREADABLE as error:
                self._refuse_if_newer(line)
                fault = (
                    str(error).replace("$[0]", "$")
                    if isinstance(error, msgspec.ValidationError)
                    else ""
                )
            # grep puts a file name in front, and cat joins a torn line to the next file's first.
            starts = [match.start() for match in _LINE_START.finditer(line)]
            for start in [start for start in starts if start][:8]:
                try:
                    batch += decode(line[start:])
                    self.torn += line.startswith(b"{")
                    break
                except UNREADABLE:
                    continue
            else:
                if line == b"[" or (line == b"{" and block.count(b'\n  "v": ') > 1):
                    self.reformatted = True
                if line.startswith(b'{"v":'[: len(line)]) and not _is_json(line):
                    self.torn += 1
                else:
                    self.foreign += 1
                    self.example = (
                        self.example
                        or f"{line[:60].decode(errors='replace')!r}{fault and f' ({fault})'}"
                    )
        return batch

    def _refuse_if_newer(self, line: bytes) -> None:
        match = _VERSION.search(line)
        if (
            match
            and int(match[1]) > FORMAT_VERSION
            and b'"event"' in line
            and b'"artifact"' in line
        ):
            raise GraphlogError(
                f"{self.file} has format version {int(match[1])}, and this graphlog reads "
                "up to version "
                f"{FORMAT_VERSION}: upgrade graphlog to read it"
            )

    def messages(self) -> list[str]:
        messages = [f"cannot be read: {self.unreadable}"] if self.unreadable else []
        if self.reformatted and self.torn:
            messages.append(
                "a log has one object a line, and this looks indented or like an array; `jq "
                "-c` undoes that"
            )
        if self.torn:
            messages.append(f"skipped {self.torn:,} torn line{'s' * (self.torn > 1)}")
        if self.foreign:
            lines = "line that is" if self.foreign == 1 else "lines that are"
            messages.append(
                f"skipped {self.foreign:,} foreign {lines} no valid graphlog event, such as "
                f"{self.example}"
            )
        if self.cut_short:
            messages.append("the compressed data ends early; what came before was read")
        return messages


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except UNREADABLE:
        return False
    return True
