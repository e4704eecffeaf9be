"""How much of a run was seen.

`Coverage.gaps` alone decides whether that is all of it, for every command.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from graphlog.analysis import wording
from graphlog.analysis.check.process_log import DOCTOR, WHOLE_LOG
from graphlog.analysis.check.process_log import Gap as Gap
from graphlog.analysis.check.processes import Processes
from graphlog.logs.model import Compile, Process
from graphlog.logs.reader import Log

_CACHES = {"dynamo": "Dynamo", "aot_autograd": "AOTAutograd", "fx_graph": "FX graph"}
_FRESH = (
    "record again with GRAPHLOG_FRESH=1 or `graphlog run --fresh`, which bypass PyTorch's caches"
)
_MAX_FALLBACKS = 5


@dataclass
class Coverage:
    """Give it every compile with `add`, and then the log with `add_files`.

    Then ask for the `gaps`.
    """

    expects_all_ranks: bool = True  # false when the user chose a rank
    expects_end: bool = True
    nodes: int = 0
    unknown_owners: int = 0
    ranks: set[int] = field(default_factory=set)
    _processes: Processes = field(default_factory=Processes)
    _file_gaps: list[Gap] = field(default_factory=list)

    @classmethod
    def of_a_capture(cls) -> Coverage:
        """A capture is of one process, and can be asked while it still records."""
        return cls(expects_all_ranks=False, expects_end=False)

    @property
    def graphs(self) -> int:
        """Graphs that were seen whole."""
        return sum(len(log.whole_graphs) for log in self._processes.values())

    @property
    def cache_hits(self) -> dict[tuple[str, str], set[int]]:
        """The ranks, by compile id and cache."""
        return self._processes.ranks_by(lambda log: log.hits)

    @property
    def fallbacks(self) -> dict[str, list[str]]:
        """The functions that ran eagerly, by Dynamo's reason."""
        functions: dict[str, list[str]] = {}
        for reason, function in self._processes.ranks_by(lambda log: log.fallbacks):
            functions.setdefault(reason, []).append(function)
        return functions

    def add(self, compile: Compile) -> None:
        self.ranks.add(compile.process.rank)
        self._processes[compile.process].add(compile)

    def add_twin(self, process: Process, original: Process, first_time: int) -> None:
        """Takes in a process whose log says the same as that of one which has been added
        in full.
        """
        self.ranks.add(process.rank)
        self._processes[process] = replace(self._processes[original], first_time=first_time)

    def add_files(self, log: Log) -> None:
        """Takes in what no event can say. Call it after a whole pass over the log."""
        log.cache_hits.untold.clear()  # the caveats name them
        self._file_gaps = [_no_event_in(log.empty_files)] if log.empty_files else []
        if log.later_run:
            cause = f"a later run, {log.later_run}, recorded nothing"
            self._file_gaps.append(Gap(cause, "see what it printed, and record it again"))

    def gaps(self) -> list[Gap]:
        """Why the run was not seen whole, with the gap to act on first.

        An empty list means that it was.
        """
        nothing = self._nothing()
        return self.unseen_parts() or ([nothing] if nothing else [])

    def unseen_parts(self) -> list[Gap]:
        """The `gaps`, except that a run without a graph to check is not one here."""
        gaps = [*self._gaps_in_logs(), *self._file_gaps, *self._gaps_from_hits()]
        restarted = self._processes.restarted()
        partial = sum(
            log.partial_graphs
            for process, log in self._processes.items()
            if process not in restarted
        )
        if partial and not gaps:
            gaps.append(
                Gap(f"only part of {wording.plural(partial, 'graph')} is in the log", DOCTOR)
            )
        if graphs := self._processes.ranks_by(lambda log: log.graphs_without_owners):
            names = wording.some([graph + self._on(ranks) for graph, ranks in graphs.items()])
            gaps.append(
                Gap(
                    f"no evidence of ownership was gathered for the backward nodes of {names}",
                    DOCTOR,
                )
            )
        return gaps

    def _gaps_in_logs(self) -> Iterator[Gap]:
        if headless := [
            process.rank for process, log in self._processes.items() if not log.started
        ]:
            yield Gap(
                f"the log is an excerpt: it has no run.started line{self._on(headless)}", WHOLE_LOG
            )
        for fault, ranks in self._processes.ranks_by(
            lambda log: log.faults if log.started else ()
        ).items():
            yield Gap(fault.cause + self._on(ranks), fault.remedy)
        if self.expects_end and (unfinished := self._processes.unfinished()):
            cause = (
                "the log has no run.finished "
                f"line{self._on(process.rank for process in unfinished)}"
            )
            cause += (
                ": it was cut, the disk was full, or the process was killed or is still running"
            )
            yield Gap(cause, "check the whole log of a job that has exited by itself")
        if self.expects_all_ranks and (missing := self._processes.missing_ranks()):
            remedy = (
                "gather the files of all ranks, or name the ranks that record in GRAPHLOG_RANKS"
            )
            yield Gap(f"the log has nothing from {wording.ranks(missing)} of the job", remedy)

    def _gaps_from_hits(self) -> Iterator[Gap]:
        unseen_hits = self._processes.ranks_by(lambda log: log.unseen_hits)
        # A hit in one cache loads its graphs from the next, which is no news.
        told: set[str] = set()
        for cache in dict.fromkeys([*_CACHES, *(cache for _, cache in unseen_hits)]):
            hits = {
                name: ranks
                for (name, which), ranks in unseen_hits.items()
                if which == cache and name not in told
            }
            if hits:
                told.update(hits)
                subject = _compiles(name + self._on(ranks) for name, ranks in hits.items())
                unseen = "Inductor's passes" if cache == "fx_graph" else "its graphs"
                hit = f"{subject} had a cache hit ({_CACHES.get(cache, cache)})"
                yield Gap(f"{hit}, and no earlier run in the folder recorded {unseen}", _FRESH)

    def _on(self, ranks: Iterable[int]) -> str:
        return f" ({wording.ranks(ranks)})" if len(self.ranks) > 1 else ""

    def _nothing(self) -> Gap | None:
        logs = self._processes.values()
        is_filtered = any(log.is_filtered for log in logs)
        if self.graphs and (self.nodes or not is_filtered):
            return None
        if any(log.unseen_hits for log in logs):
            return Gap("every compile was served from a cache", _FRESH)
        if any(log.partial_graphs or log.faults or not log.started for log in logs):
            return Gap("no graph is in the log whole", WHOLE_LOG)
        if is_filtered:
            return Gap(
                "the `events` or `modules` setting left no node to check", "record again without it"
            )
        if any(log.fallbacks for log in logs):
            return Gap("Dynamo compiled no graph to check", "change the code that it gave up on")
        if any(log.failures for log in logs):
            return Gap("the compile failed", "record again once it succeeds")
        if any(log.dynamo_graphs for log in logs):
            return Gap(
                "only Dynamo traced a graph",
                "backward nodes come from a backend such as inductor or aot_eager",
            )
        remedy = (
            "code that this process compiled earlier is traced again only after "
            "torch.compiler.reset()"
        )
        return Gap("nothing was traced with the `annotation` artifact on", remedy)

    @property
    def saw_a_graph(self) -> bool:
        """Whether there was a graph to check, or at least a part of one."""
        return not self._nothing() or bool(
            self.nodes and any(log.partial_graphs for log in self._processes.values())
        )

    def why_nothing(self) -> str | None:
        """Why there was nothing to check; None if there was something."""
        return nothing.cause if (nothing := self._nothing()) else None

    def caveats(self) -> list[str]:
        """One sentence for each limit on the answer: first those that do not make the run partial,
        then the gaps.
        """
        return [*self._remarks(), *(f"not seen: {gap}" for gap in self.unseen_parts())]

    def _remarks(self) -> Iterator[str]:
        borrowed: dict[str, list[str]] = {}
        for compile_id, run in self._processes.ranks_by(lambda log: log.borrowed):
            borrowed.setdefault(run, []).append(compile_id)
        yield from describe_borrowing(borrowed, self.runs())
        if filtered := [
            process.rank for process, log in self._processes.items() if log.is_filtered
        ]:
            yield f"the log was filtered by the `events` or `modules` setting{self._on(filtered)}"
        if restarted := self._processes.restarted():
            yield (
                f"the launcher restarted {wording.ranks(p.rank for p in restarted)}, whose "
                "earlier log ends early"
            )
        for failure, ranks in self._processes.ranks_by(lambda log: log.failures).items():
            yield failure + self._on(ranks)
        yield from self.not_compiled()
        if self.unknown_owners:
            yield f"the owner of {wording.plural(self.unknown_owners, 'backward node')} is unknown"

    def not_compiled(self) -> list[str]:
        """The functions that Dynamo gave up on, in one sentence for each of its reasons."""
        functions = self.fallbacks
        lines = [
            f"{wording.some(names, 3)} ran eagerly: {reason}" for reason, names in functions.items()
        ]
        if more := sum(map(len, list(functions.values())[_MAX_FALLBACKS:])):
            lines[_MAX_FALLBACKS:] = [
                f"{wording.plural(more, 'more function')} ran eagerly; see `graphlog summary`"
            ]
        return lines

    def runs(self) -> dict[str, str]:
        """The runs that were judged, each with the local time of its first line."""
        times: dict[str, list[int]] = {}
        for process, log in self._processes.items():
            if log.first_time is not None:
                times.setdefault(process.run, []).append(log.first_time)
        return {run: _local_time(min(microseconds)) for run, microseconds in times.items()}


def describe_borrowing(
    borrowed: Mapping[str, Iterable[str]], own_runs: Container[str] = ()
) -> Iterator[str]:
    """`borrowed` has, for each run, the ids of the compiles whose graphs were taken from it."""
    for run, compile_ids in borrowed.items():
        source = "this run" if run in own_runs else f"run {run}"
        yield (
            f"{_compiles(compile_ids)} had a cache hit; the graphs are those that {source} "
            "compiled into that cache"
        )


def _compiles(names: Iterable[str]) -> str:
    """A compile outside torch.compile has no id."""
    listed = wording.some([name for name in names if not name.startswith("?")], 20)
    return f"compile {listed}" if listed else "a compile"


def _no_event_in(files: list[Path]) -> Gap:
    names = wording.some([file.name for file in files], 3)
    return Gap(
        f"no event could be read from {names}",
        "check that the disk had room and that the copy is complete",
    )


def _local_time(microseconds: int) -> str:
    try:
        return (
            datetime.fromtimestamp(microseconds / 1e6).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
        )
    except (OverflowError, ValueError, OSError):
        return "an impossible time"
