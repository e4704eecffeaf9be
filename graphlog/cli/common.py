"""What the commands share: their options, reading a run, and saying what was not seen of it."""

from __future__ import annotations

import argparse
import gc
import json
import sys
from collections.abc import Callable, Iterable, Sequence

from graphlog.analysis.coverage import Coverage
from graphlog.logs.run import Files, Run
from graphlog.reporters.text.terminal import ProgressBar
from graphlog.reporters.text.terminal import painter as painter
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import say


def add_logs(parser: argparse.ArgumentParser, default_rank: str = "all") -> None:
    text = (
        "a run's folder, a folder of runs (the newest is taken), files, or - for stdin; default: "
        "GRAPHLOG_DIR"
    )
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=text)
    parser.add_argument("--rank", type=int, help=f"only this rank; default: {default_rank}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_allow_partial(parser: argparse.ArgumentParser) -> None:
    """A command that has this option exits with 3 when its answer has a gap."""
    text = (
        "exit with 0 instead of 3 when only a part of the run was seen, and nothing is wrong "
        "with that part"
    )
    parser.add_argument("--allow-partial", action="store_true", help=text)


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


class Reading:
    """Opens the runs that a command reads, and keeps what limits its answer."""

    def __init__(self, rank: int | None = None, allow_partial: bool = False) -> None:
        self.runs: list[Run] = []
        self._rank, self._allow_partial = rank, allow_partial
        self._gaps: list[str] | None = None
        self._are_printed = False

    def open(self, paths: Sequence[str], *, all_ranks: bool = False) -> Run:
        files = Files.find(paths, allow_earlier=self._allow_partial)
        size = sum(file.stat().st_size for file in files.paths if file.is_file())
        run = Run.read(files, ProgressBar(size) if sys.stderr.isatty() else None)
        for problem in run.problems:
            say(f"warning: {problem}")
        self.runs.append(run if all_ranks else run.only(self._rank))
        return self.runs[-1]

    def open_if_any(self, paths: Sequence[str]) -> Run:
        """For a trace, which needs no log for its eager code. It keeps all ranks."""
        try:
            return self.open(paths, all_ranks=True)
        except GraphlogError:
            if paths:
                raise
            return Run.of_events([])

    def answered(self, gaps: Iterable[object], *, printed: bool = False) -> None:
        """For an answer that has gaps of its own, beside those of its runs: these are all."""
        self._gaps, self._are_printed = list(map(str, gaps)), printed

    def finish(self) -> list[str]:
        """Prints the gaps that the command has not printed, and returns all."""
        for run in self.runs:
            run.progress.show("")
        if self._are_printed:
            return self._gaps or []
        coverages = [Coverage(run) for run in self.runs]
        for coverage in coverages:
            for note in coverage.notes_on_caches():
                say(note)
        if self._gaps is None:
            self._gaps = [str(gap) for coverage in coverages for gap in coverage.gaps()]
        for gap in self._gaps:
            say(f"incomplete: {gap}")
        return self._gaps


def reads_runs(
    command: Callable[[argparse.Namespace, Reading], ExitStatus],
) -> Callable[[argparse.Namespace], int]:
    """Makes a command say what was not seen, and set its exit status by that."""

    def run(args: argparse.Namespace) -> int:
        allow_partial = getattr(args, "allow_partial", None)
        reading = Reading(getattr(args, "rank", None), bool(allow_partial))
        thresholds = gc.get_threshold()
        # A graph's objects live and die together, so collecting often only walks them again.
        gc.set_threshold(100_000)
        try:
            status = command(args, reading)
            sys.stdout.flush()
            gaps = reading.finish()
        except GraphlogError:
            for each in reading.runs:
                each.progress.show("")
            raise
        finally:
            gc.set_threshold(*thresholds)
        return ExitStatus.NO_ANSWER if gaps and allow_partial is False and not status else status

    return run
