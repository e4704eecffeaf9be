"""Turns a log file into events, a block at a time, and counts the lines that it cannot read."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec

from graphlog.format.events import ENVELOPE, FORMAT_VERSION, KINDS, Event
from graphlog.format.schema import field_types
from graphlog.logs.opener import CutShort
from graphlog.runtime.errors import GraphlogError

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_LINE_START = re.compile(rb'\{ ?"v": ?\d')
_VERSION = re.compile(rb'"v": ?(\d{1,9})\b')
_REQUIRED = {kind.name: frozenset(kind.required) for kind in KINDS.values()}
_NONE: frozenset[str] = frozenset()

# Without any check, and with users' own fields.
decode_plain = msgspec.json.Decoder().decode_lines


@cache
def _event_decoder() -> Any:
    types = field_types() | {"v": Literal[1]}
    declare: Any = TypedDict
    envelope = declare("Envelope", {name: types.pop(name) for name in ENVELOPE})
    rest = declare("Rest", types, total=False)
    return msgspec.json.Decoder(type(envelope)("Line", (envelope, rest), {}))


def decode(lines: bytes) -> list[Event]:
    """Events with only their declared fields, whose types have been checked."""
    events: list[Event] = _event_decoder().decode_lines(lines)
    return events


def _decode_complete(lines: bytes) -> list[Event]:
    events = decode(lines)
    for event in events:
        if not _REQUIRED.get(event["event"], _NONE) <= event.keys():
            raise msgspec.ValidationError("a required field is missing")
    return events


class Reader:
    """Reads one file. Afterwards `messages()` says what had to be skipped."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.torn = self.foreign = 0
        self.cut_short = self.reformatted = False
        self.example = self.unreadable = ""

    def batches(self, blocks: Iterable[bytes]) -> Iterator[tuple[list[Event], list[bytes]]]:
        """The valid events of each block, and the line of each event."""
        try:
            for block in blocks:
                try:
                    events, lines = _decode_complete(block), block.splitlines()
                except UNREADABLE:
                    block = b"\n".join(self._valid_lines(block))
                    events, lines = decode(block), block.splitlines()
                if len(lines) != len(events):  # blank lines, or objects that are indented
                    lines = [msgspec.json.encode(each) for each in decode_plain(block)]
                yield events, lines
        except CutShort:
            self.cut_short = True

    def _valid_lines(self, block: bytes) -> Iterator[bytes]:
        for line in block.splitlines():
            line = line.strip(b" \t\0\x1a").removeprefix(b"\xef\xbb\xbf").strip()
            if not line:
                continue
            fault = _fault_in(line)
            if fault is None:
                yield line
                continue
            self._refuse_if_newer(line)
            # grep puts a file name in front, and cat joins a torn line to the next file's first.
            starts = [match.start() for match in _LINE_START.finditer(line, 1)][:8]
            if start := next((start for start in starts if _fault_in(line[start:]) is None), 0):
                self.torn += line.startswith(b"{")
                yield line[start:]
                continue
            if line == b"[" or (line == b"{" and block.count(b'\n  "v": ') > 1):
                self.reformatted = True
            if line.startswith(b'{"v":'[: len(line)]) and not _is_json(line):
                self.torn += 1
            else:
                self.foreign += 1
                self.example = self.example or f"{line[:60].decode(errors='replace')!r}{fault}"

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


def _fault_in(line: bytes) -> str | None:
    """None for a valid event. Otherwise what is wrong, in brackets, or "" if it is not JSON."""
    try:
        _decode_complete(line)
    except msgspec.ValidationError as error:
        return f" ({str(error).replace('$[0]', '$')})"
    except UNREADABLE:
        return ""
    return None
