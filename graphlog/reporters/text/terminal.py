"""Colour and the progress bar. rich is slow to import, so that happens only for a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TextIO

from graphlog.logs.run import Progress
from graphlog.runtime.stderr import printable

if TYPE_CHECKING:
    import rich.progress

Paint = Callable[[str, str], str]  # takes text and one of the styles below
_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "note": "bold cyan",
    "bold": "bold",
    "frame": "blue",
    "good": "green",
}
_DELAY = 0.5  # seconds; work that is done sooner shows no progress


def plain(text: str, style: str) -> str:
    return text


def painter(stream: TextIO) -> Paint:
    if not stream.isatty():
        return plain
    from rich.style import Style

    from graphlog.runtime.terminal import wants_colour

    return (
        (lambda text, style: Style.parse(_STYLES[style]).render(text))
        if wants_colour(stream)
        else plain
    )


class ProgressBar(Progress):
    """One line on stderr, which must be a terminal.

    It is erased at the end of each step, since output may follow.
    """

    def __init__(self, total_bytes: int) -> None:
        self._total, self._done = max(total_bytes, 1), 0
        self._start = time.monotonic()
        self._bar: rich.progress.Progress | None = None
        self._shown: tuple[str, int | None] | None = None

    def advance(self, size: int) -> None:
        self._done += size
        if self._done < self._total:
            self.show(f"reading {self._total / 1e6:,.0f} MB", 100 * self._done // self._total)
        else:
            self.show("")

    def show(self, step: str, percent: int | None = None) -> None:
        if (step, percent) == self._shown or time.monotonic() - self._start < _DELAY:
            return
        if self._bar and self._shown and self._shown[0] != step:
            self._bar.stop()
            self._bar = None
        self._shown = (step, percent)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=percent, refresh=True)
        elif step:
            self._bar = _start_bar(step, percent)


def _start_bar(step: str, percent: int | None) -> rich.progress.Progress | None:
    from rich import progress
    from rich.console import Console

    console = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
    if not console.is_interactive:
        return None
    text = progress.TextColumn("{task.description}", markup=False)
    columns = text, progress.BarColumn(), progress.TaskProgressColumn()
    bar = progress.Progress(
        *columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False
    )
    bar.add_task(printable(step), total=None if percent is None else 100, completed=percent or 0)
    bar.start()
    return bar
