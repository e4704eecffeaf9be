"""The processes of a run taken together: which of them ended early, and which ranks are missing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from graphlog.analysis.check.process_log import ProcessLog
from graphlog.logs.model import Process

_MAX_WORLD_SIZE = 2**20  # a damaged number must not make us count for ever

_Fact = TypeVar("_Fact")


class Processes(dict[Process, ProcessLog]):
    """The processes that have a line in the log."""

    def __missing__(self, process: Process) -> ProcessLog:
        return self.setdefault(process, ProcessLog())

    def ranks_by(self, facts: Callable[[ProcessLog], Iterable[_Fact]]) -> dict[_Fact, set[int]]:
        """Each of the facts that any process has, with the ranks that have it."""
        ranks: dict[_Fact, set[int]] = {}
        for process, log in self.items():
            for fact in facts(log):
                ranks.setdefault(fact, set()).add(process.rank)
        return ranks

    def restarted(self) -> set[Process]:
        """The processes that the launcher ended and replaced.

        Their successors' logs stand in for what they lack.
        """
        last_restart: dict[str, int] = {}
        last_start: dict[tuple[str, int], int] = {}
        for (run, rank, _), log in self.items():
            last_restart[run] = max(last_restart.get(run, 0), log.restart)
            last_start[run, rank] = max(last_start.get((run, rank), 0), log.first_time or 0)
        return {
            process
            for process, log in self.items()
            if log.is_running
            and log.restart < last_restart[process.run]
            and (log.first_time or 0) < last_start[process[:2]]
        }

    def unfinished(self) -> set[Process]:
        """The processes whose logs end early.

        Python itself kills a daemonic worker, such as a DataLoader's.
        """
        running = {process for process, log in self.items() if log.is_running} - self.restarted()
        return {
            p for p in running if self[p].has_traced or not (self[p].started or {}).get("daemonic")
        }

    def missing_ranks(self) -> set[int]:
        """The ranks that were to record and have no line since the job's last restart."""
        missing: set[int] = set()
        for run in {process.run for process in self}:
            logs = {process: log for process, log in self.items() if process.run == run}
            sized = [log for log in logs.values() if "world_size" in (log.started or ())]
            if (
                sized
                and (last := max(sized, key=lambda log: (log.restart, log.first_time or 0))).started
            ):
                # An elastic job's size can change.
                size = min(last.started["world_size"], _MAX_WORLD_SIZE)
                missing |= _recording_ranks(last.setting("ranks"), size) - _ranks_since_restart(
                    logs, last.restart
                )
        return missing


def _ranks_since_restart(logs: dict[Process, ProcessLog], restart: int) -> set[int]:
    """Each node counts only the restarts that it caused, so a lower count can belong to the last
    attempt too.
    """
    before, last = (
        min(log.first_time or 0 for log in logs.values() if log.restart >= count)
        for count in (restart - 1, restart)
    )
    return {
        process.rank
        for process, log in logs.items()
        if not log.started or log.restart >= restart or (log.first_time or 0) > (before + last) / 2
    }


def _recording_ranks(setting: list[object], size: int) -> set[int]:
    ranks: set[int] = set()
    for span in setting:
        match span:
            case [int(first), int(last)]:
                ranks.update(range(max(first, 0), min(last + 1, size)))
    return ranks or set(range(size))
