"""What the commands share: finding and reading logs, progress, colour and JSON output."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from graphlog import settings
from graphlog.analysis.check_text import Paint
from graphlog.analysis.reader import Log
from graphlog.notices import printable, say

_PATIENCE = 0.5  # seconds
_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "bold": "1", "frame": "34", "good": "32"}


def add_logs(parser: argparse.ArgumentParser) -> None:
    text = "a run's folder, a folder of runs (the newest is taken), files, or - for stdin; default: GRAPHLOG_DIR"
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def painter(stream: TextIO) -> Paint:
    if stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return lambda text, style: f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    return lambda text, style: text


@contextmanager
def opened(paths: Sequence[str]) -> Iterator[Log]:
    """Shows progress on a terminal while the log is read, and afterwards says what could not be read."""
    with ExitStack() as stack:
        paths = paths or [settings.load({}, os.environ)[0].dir]
        log = Log.find([_spooled(path, stack) for path in paths])
        progress = _Progress(sum(file.stat().st_size for file in log.files))
        if sys.stderr.isatty():
            log.advance, log.tell = progress.advance, progress.tell
        try:
            yield log
        finally:
            progress.tell("")
        for problem in log.problems():
            say(f"warning: {problem}")


def _spooled(path: str, stack: ExitStack) -> str | Path:
    """Some commands read a log twice, which a pipe does not allow."""
    if path != "-" and not Path(path).is_fifo():
        return path
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "stdin" if path == "-" else "pipe")
    with open(0 if path == "-" else path, "rb", closefd=path != "-") as source, open(copy, "wb") as target:
        shutil.copyfileobj(source, target)
    return copy


class _Progress:
    """One line on stderr, once the work has taken long enough to wonder about."""

    def __init__(self, total: int) -> None:
        self._total, self._done = max(total, 1), 0
        self._start = time.monotonic()
        self._shown = ""

    def advance(self, size: int) -> None:
        self._done += size
        if self._done >= self._total:  # the end of a pass; output may follow
            self._done = 0
            self.tell("")
        else:
            self.tell(f"reading {self._total / 1e6:,.0f} MB: {self._done / self._total:.0%}")

    def tell(self, text: str) -> None:
        if text != self._shown and time.monotonic() - self._start >= _PATIENCE:
            self._shown = text
            print(f"\r\x1b[K{printable(text)}", end="", file=sys.stderr, flush=True)
