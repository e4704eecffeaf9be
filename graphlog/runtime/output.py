"""Writes a command's output completely or not at all, and only over an earlier one of its kind."""

from __future__ import annotations

import gzip
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from graphlog.runtime.errors import GraphlogError

_SAMPLE_BYTES = 2**16


class OutputKind(NamedTuple):
    """A kind of file that a command writes, with patterns that tell it by its contents."""

    name: str
    start: str
    near_the_end: bytes = b""


REPORT = OutputKind("a graphlog report", r"<!doctype html>.*<title>graphlog")
BASELINE = OutputKind("a graphlog baseline", r'\s*\{(\s*"known".*)?\s*"graphlog_baseline"\s*:')
PARQUET = OutputKind("a log exported as Parquet", "PAR1", b"compile_id")
PERFETTO = OutputKind(
    "a log exported for Perfetto", r'\{"displayTimeUnit":"ms","traceEvents":\[\r?\n'
)
ANNOTATED_TRACE = OutputKind("a trace that `profile -o` wrote", r'\{"graphlog_annotated":')


def refuse_to_replace(
    output: str | os.PathLike[str], kind: OutputKind, inputs: Iterable[Path] = ()
) -> None:
    """Raises if writing `output` would destroy an input, or a file of another kind."""
    path = Path(output)
    if path.is_dir():
        raise GraphlogError(f"cannot write {output}: it is a folder")
    if not path.is_file():
        return
    if any(file.exists() and path.samefile(file) for file in inputs):
        raise GraphlogError(
            f"{output} is an input of this command, and is left as it is; name another file"
        )
    if path.stat().st_size and not _is_of_kind(path, kind):
        raise GraphlogError(
            f"{output} exists and is not {kind.name}, so it is left as it is; "
            "name another file, or delete this one first"
        )


def _is_of_kind(path: Path, kind: OutputKind) -> bool:
    with open(path, "rb") as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(max(path.stat().st_size - _SAMPLE_BYTES, 0))
        end = file.read()
    if path.suffix.lower() == ".gz":
        try:
            with gzip.open(path) as packed:
                start = packed.read(_SAMPLE_BYTES)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            pass  # only its name says so
    text = start.decode(json.detect_encoding(start), "replace")
    return bool(re.match(kind.start, text, re.DOTALL)) and kind.near_the_end in end


@contextmanager
def replacing(
    output: str | os.PathLike[str], kind: OutputKind, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Gives a path to write, which becomes `output` if the block succeeds."""
    refuse_to_replace(output, kind, inputs)
    path = Path(output)
    # A pipe or a device, which must not be renamed over.
    is_stream = path.exists() and not path.is_file()
    target = path if is_stream else Path(os.path.realpath(path))
    try:
        scratch = tempfile.TemporaryDirectory(
            prefix=".graphlog-", dir=None if is_stream else target.parent
        )
    except OSError as error:
        raise GraphlogError(f"cannot write {output}: {error.strerror}") from None
    with scratch as folder:
        temporary = Path(folder, "output")
        yield temporary
        if is_stream:
            with open(temporary, "rb") as source, open(target, "wb") as stream:
                shutil.copyfileobj(source, stream)
        else:
            os.replace(temporary, target)
