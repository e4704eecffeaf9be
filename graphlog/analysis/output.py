"""Writes a file whole or not at all, and never over a log."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphlog.analysis.files import LogError, is_log
from graphlog.analysis.reader import Log


@contextmanager
def replacing(output: str | os.PathLike[str], log: Log) -> Iterator[Path]:
    """Gives a path to write, which becomes `output` if the block succeeds."""
    path = Path(output)
    if path.is_dir():
        raise LogError(f"cannot write {output}: it is a folder")
    if path.is_file() and (is_log(path) or any(file.exists() and path.samefile(file) for file in log.files)):
        raise LogError(f"{output} is a log, and is left as it is; name another file with -o")
    is_stream = path.exists() and not path.is_file()  # a pipe or a device, which must not be renamed over
    target = path if is_stream else Path(os.path.realpath(path))
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".graphlog-", dir=None if is_stream else target.parent)
    except OSError as error:
        raise LogError(f"cannot write {output}: {error.strerror}") from None
    with scratch as folder:
        draft = Path(folder, "draft")
        yield draft
        if is_stream:
            with open(draft, "rb") as source, open(target, "wb") as stream:
                shutil.copyfileobj(source, stream)
        else:
            os.replace(draft, target)
