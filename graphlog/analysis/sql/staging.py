"""Prepares a log's files for DuckDB, whose own reader is stricter than ours and does not count what
it skips.

Our reader checks every file first. DuckDB then reads a well-formed file in place, and a cleaned
copy of any other.
"""

from __future__ import annotations

import gzip
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from graphlog.analysis.sql.columns import Columns, declared
from graphlog.format.events import KINDS
from graphlog.logs.reader import UNREADABLE, Log, decode_plain, row_type

_raw = msgspec.json.Decoder(msgspec.Raw).decode_lines


def stage(log: Log, folder: Path, fields: Collection[str] | None) -> tuple[list[Path], Columns]:
    """Files in `folder` that hold the log's events, and their columns.

    As in every command, a line counts as an event if the fields that are read have their declared
    types. `fields` are those fields; None is all of them, which takes longer.
    """
    columns = Columns()
    checked = [_CheckedFile(log, file, fields, columns) for file in log.files]
    log.require_events(sum(each.events for each in checked))
    staged = []
    for index, each in enumerate(checked):
        # The files get new names, because DuckDB expands `*` and `[` in a path and goes by its
        # suffix.
        path = folder / f"{index}.jsonl"
        suffix = None if columns.overflow else each.suffix_in_place()
        if suffix is not None and _linked(link := folder / f"{path.name}{suffix}", each.file):
            staged.append(link)
        else:
            each.write_clean_copy(path)
            staged.append(path)
    return staged, columns


def _linked(link: Path, file: Path) -> bool:
    try:
        link.symlink_to(file.resolve())
    except OSError:
        return False
    return True


class _CheckedFile:
    """Reads one file, to count its events and to learn their columns."""

    def __init__(
        self, log: Log, file: Path, fields: Collection[str] | None, columns: Columns
    ) -> None:
        self.file, self._log, self._columns = file, log, columns
        read = tuple(name for name in declared() if fields is None or name in fields)
        self._typed = msgspec.json.Decoder(row_type(read)).decode_lines
        self._closed = (
            msgspec.json.Decoder(row_type(read, closed=True)).decode_lines
            if fields is None
            else None
        )
        self._one_a_line = True
        self.events = sum(map(len, log.scan(file, self._check)))

    def _valid(self, block: bytes) -> list[Any]:
        if not block.isascii():
            block.decode()  # msgspec does not look into the strings that it skips
        return self._typed(block)

    def _check(self, block: bytes) -> list[Any]:
        try:
            rows = self._rows(block)
        except UNREADABLE:
            # DuckDB skips a torn last line too, so the log of a killed job needs no copy.
            self._one_a_line &= b"\n" not in block and not block.rstrip().endswith(b"}")
            raise
        line_ends = len(block) - len(block.replace(b"\n", b""))  # quicker than count
        self._one_a_line &= len(rows) == line_ends
        return rows

    def _rows(self, block: bytes) -> list[Any]:
        if self._closed:
            try:
                return self._closed(block)
            except msgspec.ValidationError:
                pass
        rows = self._valid(block)
        if self._closed or not {row.event for row in rows} <= KINDS.keys():
            self._columns.learn(decode_plain(block))
        return rows

    def suffix_in_place(self) -> str | None:
        """The suffix under which DuckDB reads the file as we do; None if it would not."""
        if not (self._one_a_line and self.events and self.file.is_file()):
            return None
        with open(self.file, "rb") as file:
            if (start := file.read(2)) != b"\x1f\x8b":
                return "" if start.startswith(b"{") else None
        if self._log.is_damaged(self.file):
            return None
        with gzip.open(self.file) as unpacked:
            return ".gz" if unpacked.read(1) == b"{" else None

    def write_clean_copy(self, path: Path) -> None:
        def lines(block: bytes) -> list[bytes]:
            self._valid(block)
            if self._columns.overflow:
                return [
                    msgspec.json.encode(self._columns.with_extra(event))
                    for event in decode_plain(block)
                ]
            return [bytes(line).replace(b"\n", b" ") for line in _raw(block)]

        with open(path, "wb") as copy:
            for batch in filter(None, self._log.scan(self.file, lines)):
                copy.write(b"\n".join([*batch, b""]))
