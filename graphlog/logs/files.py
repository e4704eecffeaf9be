"""Finds the files of a run."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from graphlog.logs.opener import STDIN, Unreadable, blocks_of_lines
from graphlog.runtime.errors import GraphlogError

MAX_FOLDER_DEPTH = 5
_SUFFIXES = (".jsonl", ".jsonl.gz", ".ndjson", ".ndjson.gz")
_RUN = re.compile(rb'"run": ?"([^"]*)"')
_TIME = re.compile(rb'"ts": ?(\d{1,20})')


class EmptyRun(NamedTuple):
    """A run that `latest` points to, and that left no log."""

    folder: Path  # of runs
    run: str
    earlier: Path | None  # the folder of the newest run that did leave one

    def __str__(self) -> str:
        cause = (
            f"the latest run in {self.folder}, {self.run}, has no log: it recorded nothing, "
            "or was deleted"
        )
        earlier = f", or name the earlier run: {self.earlier}" if self.earlier else ""
        return f"{cause}. See what it printed and record it again{earlier}"


def empty_latest_run(path: Path) -> EmptyRun | None:
    """`path` is a folder of runs or its `latest`.

    Recording points `latest` at a run before the run has any file.
    """
    link = path if path.name == "latest" else path / "latest"
    if not os.path.islink(link) or any(_logs_under(link)):
        return None
    earlier = max(_logs_under(link.parent), key=start_time, default=None)
    return EmptyRun(link.parent, Path(os.readlink(link)).name, earlier and earlier.parent)


def runs_beside(files: Sequence[Path]) -> list[tuple[Path, ...]]:
    """The other logs in the folders of runs that hold `files`, by run and the newest first."""
    own = {Path(os.path.realpath(file)) for file in files if file.is_file()}
    one_per_folder = {file.parent: file for file in own}.values()
    folders_of_runs = {
        file.parent.parent for file in one_per_folder if _is_in_a_folder_of_runs(file)
    }
    runs: dict[str, list[Path]] = {}
    for folder in sorted(folders_of_runs):
        for file in _logs_under(folder, depth=1):
            if file not in own and file.parent != folder:
                runs.setdefault(file.parent.name, []).append(file)
    return sorted(map(tuple, runs.values()), key=lambda run: start_time(run[0]), reverse=True)


def _is_in_a_folder_of_runs(file: Path) -> bool:
    """A log that was saved elsewhere must not make us search whatever lies around it."""
    run = _RUN.search(_first_line(file))
    return os.path.islink(file.parent.parent / "latest") or bool(
        run and run[1] == os.fsencode(file.parent.name)
    )


def start_time(file: Path) -> int:
    return _time_in(_first_line(file))


def _time_in(line: bytes) -> int:
    return int(match[1]) if (match := _TIME.search(line)) else 0


def find_files(paths: Sequence[str | os.PathLike[str]]) -> list[Path]:
    found: dict[str, Path] = {}
    for path in map(Path, paths):
        try:
            is_folder = path != STDIN and stat.S_ISDIR(path.stat().st_mode)
        except OSError as error:
            raise GraphlogError(f"cannot read {path}: {error.strerror}") from None
        for file in _one_run_in(path) if is_folder else [path]:
            found.setdefault(os.path.realpath(file), file)
    return list(found.values())


def _one_run_in(folder: Path) -> list[Path]:
    """The folder's own files or else its newest run's, with that run's files from other hosts'
    folders.
    """
    by_first_line: dict[bytes, Path] = {}
    for file in _logs_under(folder):
        key = _first_line(file) or os.fsencode(file)
        # A file may be there twice, or beside its own .gz.
        same = by_first_line.setdefault(key, file)
        if file.suffix != ".gz" and (
            same.suffix == ".gz" or file.stat().st_size > same.stat().st_size
        ):
            by_first_line[key] = file
    if not by_first_line:
        raise GraphlogError(
            f"no .jsonl log in {folder}; record one with GRAPHLOG=annotation or `graphlog run`"
        )
    runs = {
        file: (match[1] if (match := _RUN.search(line)) else None)
        for line, file in by_first_line.items()
    }
    latest = Path(os.path.realpath(folder / "latest"))
    chosen = [file for file in runs if Path(os.path.realpath(file.parent)) == latest]
    chosen = chosen or [file for file in runs if file.parent == folder]
    if not chosen:
        newest = by_first_line[max(by_first_line, key=_time_in)]
        # A file without a line belongs to the run in whose folder it lies.
        chosen = [
            newest,
            *(file for file, run in runs.items() if run is None and file.parent == newest.parent),
        ]
    wanted = {runs[file] for file in chosen} - {None}
    return sorted(
        {*chosen, *(file for file, run in runs.items() if run in wanted)}, key=_natural_order
    )


def _logs_under(folder: Path, depth: int = MAX_FOLDER_DEPTH) -> Iterator[Path]:
    for parent, children, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= depth
        children[:] = [] if deep else sorted(name for name in children if not name.startswith("."))
        for name in sorted(names):
            if (
                name.lower().endswith(_SUFFIXES)
                and not name.startswith("._")
                and Path(parent, name).is_file()
            ):
                yield Path(parent, name)


def is_named_like_a_log(file: Path) -> bool:
    """Whether graphlog itself would have given a file this name.

    A run's folder may hold the user's files too.
    """
    return re.match(r"rank\d", file.name) is not None


def is_log(file: Path) -> bool:
    return _first_line(file).startswith(b'{"v":')


def _first_line(file: Path) -> bytes:
    try:
        block = next(filter(bytes.strip, blocks_of_lines(file)), b"")
    except Unreadable:
        return b""
    line = block.lstrip().partition(b"\n")[0].strip()
    return line if _RUN.search(line) else b""


def _natural_order(file: Path) -> list[str]:
    return [
        part.zfill(12) if part.isdigit() else part
        for part in re.split(r"(\d+)", f"{file.name}/{file}")
    ]
