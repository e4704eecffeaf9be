"""Turns log files into events. What it cannot read it counts, and it never holds more than a block."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from graphlog.analysis.files import CutShort, LogError, blocks, find_files
from graphlog.events import ENVELOPE, FORMAT_VERSION, KINDS, Event
from graphlog.schema import field_types

Decode = Callable[[bytes], list[Any]]

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LINE_START = re.compile(rb'\{ ?"v": ?\d')
_VERSION = re.compile(rb'"v": ?(\d{1,9})\b')
_REQUIRED = {kind.name: frozenset(kind.required) for kind in KINDS.values()}
_NONE: frozenset[str] = frozenset()


@cache
def _types() -> dict[str, Any]:
    return field_types() | {"v": Literal[1]}


@cache
def _event_type() -> Any:
    declare: Any = TypedDict
    envelope = declare("Envelope", {name: _types()[name] for name in ENVELOPE})
    rest = declare("Rest", {name: kind for name, kind in _types().items() if name not in ENVELOPE}, total=False)
    return type(envelope)("Line", (envelope, rest), {})


@cache
def row_type(fields: tuple[str, ...], closed: bool = False) -> Any:
    """A struct of the envelope and `fields`. A closed one refuses a line that has any other field."""
    envelope = [(name, _types()[name]) for name in ENVELOPE]
    rest = [(name, _types()[name] | None, None) for name in fields if name not in ENVELOPE]
    return msgspec.defstruct("Row", [*envelope, *rest], gc=False, forbid_unknown_fields=closed)


class Log:
    """A run's events. After a whole pass, `problems()` says what could not be read."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = list(files)
        self.advance: Callable[[int], None] | None = None  # told of bytes read, for a progress line
        self.tell: Callable[[str], None] = lambda text: None  # and of other long work; "" when that is over
        self._memory: bytes | None = None
        self._problems: dict[Path, list[str]] = {}

    @classmethod
    def find(cls, paths: Sequence[str | os.PathLike[str]]) -> Log:
        return cls(find_files(paths))

    @classmethod
    def of_events(cls, events: Sequence[Event]) -> Log:
        log = cls([Path("<capture>")])
        log._memory = msgspec.json.Encoder().encode_lines(events)
        return log

    def problems(self) -> list[str]:
        return [f"{file}: {problem}" for file, problems in self._problems.items() for problem in problems]

    def events(self, containing: str | None = None) -> Iterator[Event]:
        """Events with their declared fields, each of its declared type and with those that its kind requires.

        `containing` is a quick filter: lines that lack that text are neither decoded nor counted.
        """
        decode = msgspec.json.Decoder(_event_type()).decode_lines

        def checked(block: bytes) -> list[Event]:
            return _complete(decode(block))

        for batch in self._batches(checked, containing.encode() if containing else None):
            yield from batch

    def whole_events(self) -> Iterator[Event]:
        """The same events with users' own fields too, for passing a log on. About half as fast."""
        decode, plain = msgspec.json.Decoder(_event_type()).decode_lines, msgspec.json.Decoder().decode_lines

        def checked(block: bytes) -> list[Any]:
            _complete(decode(block))
            return plain(block)

        for batch in self._batches(checked, None):
            yield from batch

    def rows(self, *fields: str) -> Iterator[list[Any]]:
        """The fastest way through: batches of objects with the envelope and `fields`, None where absent."""
        return self._batches(msgspec.json.Decoder(row_type(fields)).decode_lines, None)

    def scan(self, file: Path, decode: Decode, needle: bytes | None = None) -> Iterator[list[Any]]:
        """One file through `decode`, a block at a time. A block that it refuses is tried again line by line."""
        damage = _Damage(file)
        try:
            for block in blocks(file, self.advance) if self._memory is None else [self._memory]:
                if needle:
                    block = b"\n".join(_lines_with(needle, block))
                try:
                    batch = decode(block)
                except UNREADABLE:
                    batch = damage.salvage(block, decode)
                yield batch
        except CutShort:
            damage.cut_short = True
        if not needle:
            self._problems[file] = damage.messages()

    def is_damaged(self, file: Path) -> bool:
        return bool(self._problems.get(file))

    def refuse_if_no_log(self, events: int) -> None:
        """For the end of a whole pass that found so many events."""
        if not events and (problems := self.problems()):
            raise LogError(f"no graphlog event was found. {problems[0]}")

    def _batches(self, decode: Decode, needle: bytes | None) -> Iterator[list[Any]]:
        total = 0
        for file in self.files:
            for batch in self.scan(file, decode, needle):
                total += len(batch)
                yield batch
        if not needle:
            self.refuse_if_no_log(total)


def _complete(events: list[Event]) -> list[Event]:
    for event in events:
        if not _REQUIRED.get(event["event"], _NONE) <= event.keys():
            raise msgspec.ValidationError("a required field is missing")
    return events


def _lines_with(needle: bytes, block: bytes) -> Iterator[bytes]:
    end = 0
    while (found := block.find(needle, end)) >= 0:
        end = block.find(b"\n", found) + 1 or len(block)
        yield block[block.rfind(b"\n", 0, found) + 1 : end]


class _Damage:
    """Goes through a block line by line, when it does not decode as a whole."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.torn = self.foreign = 0
        self.cut_short = False
        self.reformatted = False
        self.example = ""

    def salvage(self, block: bytes, decode: Decode) -> list[Any]:
        batch = []
        for line in block.splitlines():
            if not (line := line.strip(b" \t\0\x1a").removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                batch += decode(line)
                continue
            except UNREADABLE as error:
                self._refuse_if_newer(line)
                fault = str(error).replace("$[0]", "$") if isinstance(error, msgspec.ValidationError) else ""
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
                    self.example = self.example or f"{line[:60].decode(errors='replace')!r}{fault and f' ({fault})'}"
        return batch

    def _refuse_if_newer(self, line: bytes) -> None:
        match = _VERSION.search(line)
        if match and int(match[1]) > FORMAT_VERSION and b'"event"' in line and b'"artifact"' in line:
            raise LogError(
                f"{self.file} has format version {int(match[1])}, and this graphlog reads up to version "
                f"{FORMAT_VERSION}: upgrade graphlog to read it"
            )

    def messages(self) -> list[str]:
        messages = []
        if self.reformatted and self.torn:
            messages.append(
                "a log has one object a line, and this looks indented or like an array; `jq -c` undoes that"
            )
        if self.torn:
            messages.append(f"skipped {self.torn:,} torn line{'s' * (self.torn > 1)}")
        if self.foreign:
            lines = "line that is" if self.foreign == 1 else "lines that are"
            messages.append(f"skipped {self.foreign:,} foreign {lines} no valid graphlog event, such as {self.example}")
        if self.cut_short:
            messages.append("the compressed data ends early; what came before was read")
        return messages


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line)
    except UNREADABLE:
        return False
    return True
