"""Reads a log or a trace as UTF-8, however it was compressed or encoded."""

from __future__ import annotations

import codecs
import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import zstandard

from graphlog.runtime.errors import GraphlogError

STDIN = Path("-")
MAX_LINE_BYTES = 16 * 2**20
_CHUNK_BYTES = 2**16  # larger ones are slower: malloc maps fresh pages for each
_OTHER_COMPRESSIONS = {b"\xfd7zXZ\x00": "xz", b"BZh": "bz2", b"PK\x03\x04": "zip"}


class Unreadable(GraphlogError):
    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"cannot read {path}: {reason}")
        self.reason = str(reason)


class CutShort(Unreadable):
    """A compressed file ends early or is damaged. What came before is good."""


def chunks(path: Path, advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """The file's text in pieces. `advance` is told how many more bytes were read from disk."""
    decoder = None
    for number, data in enumerate(_unpacked(path, advance)):
        # A log that was rotated while it was open begins with zeros.
        if number == 0 and (encoding := json.detect_encoding(data.lstrip(b"\0"))) != "utf-8":
            decoder = codecs.getincrementaldecoder(encoding)("replace")
        yield decoder.decode(data).encode() if decoder else data


def whole_text(path: Path, max_bytes: int) -> bytearray | None:
    """None if the text is longer than `max_bytes`."""
    text = bytearray()
    for data in chunks(path):
        text += data
        if len(text) > max_bytes:
            return None
    return text


def blocks_of_lines(path: Path, advance: Callable[[int], None] | None = None) -> Iterator[bytes]:
    """The file's text in pieces that end where a line ends."""
    rest = bytearray()
    try:
        for data in chunks(path, advance):
            end = data.rfind(b"\n") + 1 or data.rfind(b"\r") + 1
            if end:
                yield b"".join((rest, memoryview(data)[:end]))
                rest.clear()
            rest += data[end:]
            if len(rest) > MAX_LINE_BYTES:
                limit = f"{MAX_LINE_BYTES // 2**20} MiB"
                raise Unreadable(path, f"it is no graphlog log, since a line is over {limit} long")
    except CutShort:
        yield bytes(rest)
        raise
    yield bytes(rest)


def _unpacked(path: Path, advance: Callable[[int], None] | None) -> Iterator[bytes]:
    try:
        with open(0 if path == STDIN else path, "rb", closefd=path != STDIN) as file:
            stream, position = _decompressor(file, path), 0
            # Unlike read, read1 returns the data that comes before a damaged end.
            while data := stream.read1(_CHUNK_BYTES):
                if advance and file.seekable():
                    advance(file.tell() - position)
                    position = file.tell()
                yield data
    except (EOFError, zlib.error, gzip.BadGzipFile, zstandard.ZstdError) as error:
        raise CutShort(path, f"the compressed data is damaged ({error})") from None
    except OSError as error:
        raise Unreadable(path, error.strerror or error) from None


def _decompressor(file: Any, path: Path) -> Any:
    start = file.peek(6)
    for magic, name in _OTHER_COMPRESSIONS.items():
        if start.startswith(magic):
            raise Unreadable(path, f"it is compressed with {name}; decompress it first")
    if start.startswith(zstandard.FRAME_HEADER):
        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True)
    return gzip.GzipFile(fileobj=file) if start.startswith(b"\x1f\x8b") else file
