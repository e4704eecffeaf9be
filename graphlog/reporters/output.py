"""Writes a file completely or not at all, and never overwrites a log or a trace."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from graphlog.logs.files import is_log
from graphlog.logs.reader import Log
from graphlog.runtime.errors import GraphlogError


def refuse_to_overwrite(traces: Iterable[Path], output: str | os.PathLike[str]) -> None:
    if os.path.exists(output) and any(
        trace.exists() and trace.samefile(output) for trace in traces
    ):
        raise GraphlogError(
            f"{output} is the trace itself, and is left as it is; name another file with -o"
        )


@contextmanager
def replacing(output: str | os.PathLike[str], log: Log) -> Iterator[Path]:
    """Gives a path to write, which becomes `output` if the block succeeds."""
    path = Path(output)
    if path.is_dir():
        raise GraphlogError(f"cannot write {output}: it is a folder")
    if path.is_file() and (
        is_log(path) or any(file.exists() and path.samefile(file) for file in log.files)
    ):
        raise GraphlogError(f"{output} is a log, and is left as it is; name another file with -o")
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
