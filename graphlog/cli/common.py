"""What the commands share: finding and reading logs, progress, colour and JSON output."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from graphlog.analysis.check.coverage import describe_borrowing
from graphlog.logs.reader import Log
from graphlog.reporters.text.terminal import ProgressBar
from graphlog.reporters.text.terminal import painter as painter
from graphlog.runtime.stderr import say


def add_logs(parser: argparse.ArgumentParser) -> None:
    text = (
        "a run's folder, a folder of runs (the newest is taken), files, or - for stdin; default: "
        "GRAPHLOG_DIR"
    )
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_allow_partial(parser: argparse.ArgumentParser) -> None:
    text = (
        "exit with 0 instead of 3 when only a part of the run was seen, and nothing is wrong "
        "with that part"
    )
    parser.add_argument("--allow-partial", action="store_true", help=text)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


@contextmanager
def opened(paths: Sequence[str], allow_earlier_run: bool = False) -> Iterator[Log]:
    """Shows progress on a terminal while the log is read, and afterwards says what could not be
    read.

    It also says which graphs came from other runs, unless the command has told the user by way of a
    Coverage.
    """
    with ExitStack() as stack:
        log = Log.find([_as_file(path, stack) for path in paths], allow_earlier_run)
        if sys.stderr.isatty():
            log.progress = ProgressBar(sum(file.stat().st_size for file in log.files))
        try:
            yield log
        finally:
            log.progress.show("")
            # Without any, the error names the problem.
            for problem in log.problems() if log.has_events else ():
                say(f"warning: {problem}")
            for sentence in describe_borrowing(log.cache_hits.untold):
                say(sentence)


def _as_file(path: str, stack: ExitStack) -> str | Path:
    """Copies a pipe to a file, because some commands read a log twice."""
    if path != "-" and not Path(path).is_fifo():
        return path
    copy = Path(
        stack.enter_context(tempfile.TemporaryDirectory()), "stdin" if path == "-" else "pipe"
    )
    with (
        open(0 if path == "-" else path, "rb", closefd=path != "-") as source,
        open(copy, "wb") as target,
    ):
        shutil.copyfileobj(source, target)
    return copy
