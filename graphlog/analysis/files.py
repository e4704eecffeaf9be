"""Finds a run's files, and reads each as blocks of whole UTF-8 lines however it was saved."""

from __future__ import annotations

import codecs
import gzip
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

MAX_LINE_BYTES = 16 * 2**20
MAX_FOLDER_DEPTH = 5
_BLOCK = 2**16  # larger ones are slower: malloc maps fresh pages for each
_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
_RUN = re.compile(rb'"run": ?"([^"]*)"')
_TIME = re.compile(rb'"ts": ?(\d{1,20})')


class LogError(Exception):
    """Input that cannot be read or a question that cannot be answered. The message names the cause."""


class CutShort(Exception):
    """A compressed file ends early or is damaged. What came before is good."""


def blocks(path: Path, advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """`advance` is told how many bytes of the file on disk each step has consumed."""
    try:
        with open(path, "rb") as file:
            stream: IO[bytes] | gzip.GzipFile = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            rest, position = bytearray(), 0
            try:
                for data in _as_utf8(stream):
                    if advance and file.seekable():
                        advance(file.tell() - position)
                        position = file.tell()
                    end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
                    if len(rest) + (0 if end else len(data)) > MAX_LINE_BYTES:
                        raise LogError(f"{path} is no graphlog log: a line is over {MAX_LINE_BYTES // 2**20} MiB long")
                    if end:
                        yield b"".join((rest, memoryview(data)[:end]))  # one copy, not two
                        rest.clear()
                    rest += data[end:]
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                yield bytes(rest)
                raise CutShort from error
            yield bytes(rest)
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror or error}") from None


def _as_utf8(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    read = getattr(stream, "read1")  # noqa: B009 - unlike read, it hands over what it has before a cut raises
    data = read(_BLOCK)
    is_utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # what PowerShell's > writes
    decoder = codecs.getincrementaldecoder("utf-16")("replace") if is_utf16 else None
    while data:
        yield decoder.decode(data).encode() if decoder else data
        data = read(_BLOCK)


def find_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        try:
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except OSError as error:
            raise LogError(f"cannot read {path}: {error.strerror}") from None
        for file in _one_run_in(path) if is_folder else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _one_run_in(folder: Path) -> list[Path]:
    """The folder's own files or else its newest run's, with that run's files from other hosts' folders."""
    by_first_line: dict[bytes, Path] = {}
    for file in _logs_under(folder):
        key = _first_line(file) or os.fsencode(file)
        twin = by_first_line.setdefault(key, file)  # a file gathered twice, or lying beside its own .gz
        if file.suffix != ".gz" and (twin.suffix == ".gz" or file.stat().st_size > twin.stat().st_size):
            by_first_line[key] = file
    if not by_first_line:
        raise LogError(f"no .jsonl log in {folder}; record one with GRAPHLOG=annotation or `graphlog run`")
    runs = {file: (match[1] if (match := _RUN.search(line)) else None) for line, file in by_first_line.items()}
    latest = Path(os.path.realpath(folder / "latest"))
    chosen = [file for file in runs if Path(os.path.realpath(file.parent)) == latest]
    chosen = chosen or [file for file in runs if file.parent == folder]
    if not chosen:
        newest = max(by_first_line, key=lambda line: int(match[1]) if (match := _TIME.search(line)) else 0)
        chosen = [by_first_line[newest]]
    wanted = {runs[file] for file in chosen} - {None}
    return sorted({*chosen, *(file for file, run in runs.items() if run in wanted)}, key=_natural_order)


def _logs_under(folder: Path) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= MAX_FOLDER_DEPTH
        children[:] = [] if deep else sorted(name for name in children if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("._") and Path(parent, name).is_file():
                yield Path(parent, name)


def is_log(file: Path) -> bool:
    return _first_line(file).startswith(b'{"v":')


def _first_line(file: Path) -> bytes:
    try:
        block = next(filter(bytes.strip, blocks(file)), b"")
    except (CutShort, LogError):
        return b""
    line = block.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    return line if _RUN.search(line) else b""


def _natural_order(file: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", f"{file.name}/{file}")]
