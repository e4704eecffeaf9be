"""Makes a log's files fit for DuckDB, whose own reader is stricter than ours and does not count what it skips.

Our reader goes through every file first. DuckDB then reads a sound file where it lies, and a mended copy of any other.
"""

from __future__ import annotations

import gzip
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from graphlog.analysis.columns import Columns, declared
from graphlog.analysis.reader import UNREADABLE, Log, row_type
from graphlog.events import KINDS

_plain = msgspec.json.Decoder().decode_lines
_raw = msgspec.json.Decoder(msgspec.Raw).decode_lines


def stage(log: Log, folder: Path, fields: Collection[str] | None) -> tuple[list[Path], Columns]:
    """Files in `folder` that hold the log's events, and their columns.

    As in every command, a line counts as an event if the fields that are read have their declared types. `fields`
    are those fields; None is all of them, which takes longer.
    """
    columns = Columns()
    surveys = [_Survey(log, file, fields, columns) for file in log.files]
    log.refuse_if_no_log(sum(survey.events for survey in surveys))
    staged = []
    for index, survey in enumerate(surveys):
        # Our own names, because DuckDB expands `*` and `[` in a path and goes by its suffix.
        path = folder / f"{index}.jsonl"
        suffix = None if columns.homeless else survey.suffix_in_place()
        if suffix is not None and _linked(link := folder / f"{path.name}{suffix}", survey.file):
            staged.append(link)
        else:
            survey.mend(path)
            staged.append(path)
    return staged, columns


def _linked(link: Path, file: Path) -> bool:
    try:
        link.symlink_to(file.resolve())
    except OSError:
        return False
    return True


class _Survey:
    """One pass over one file."""

    def __init__(self, log: Log, file: Path, fields: Collection[str] | None, columns: Columns) -> None:
        self.file, self._log, self._columns = file, log, columns
        read = tuple(name for name in declared() if fields is None or name in fields)
        self._typed = msgspec.json.Decoder(row_type(read)).decode_lines
        self._closed = msgspec.json.Decoder(row_type(read, closed=True)).decode_lines if fields is None else None
        self._one_a_line = True
        self.events = sum(map(len, log.scan(file, self._look)))

    def _valid(self, block: bytes) -> list[Any]:
        if not block.isascii():
            block.decode()  # msgspec does not look into the strings that it skips
        return self._typed(block)

    def _look(self, block: bytes) -> list[Any]:
        try:
            rows = self._rows(block)
        except UNREADABLE:
            # DuckDB skips a torn last line too, which spares the log of a killed job a copy.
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
            self._columns.learn(_plain(block))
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

    def mend(self, path: Path) -> None:
        def lines(block: bytes) -> list[bytes]:
            self._valid(block)
            if self._columns.homeless:
                return [msgspec.json.encode(self._columns.housed(event)) for event in _plain(block)]
            return [bytes(line).replace(b"\n", b" ") for line in _raw(block)]

        with open(path, "wb") as copy:
            for batch in filter(None, self._log.scan(self.file, lines)):
                copy.write(b"\n".join([*batch, b""]))
