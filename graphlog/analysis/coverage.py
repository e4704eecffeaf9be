"""What was not seen of a run. Every command, the Python API and the pytest plugin ask here.

A gap makes an answer incomplete. A note says something about it, and does not.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, TypeVar

from graphlog.analysis import wording
from graphlog.format.ranks import recording_ranks
from graphlog.logs.index import ProcessLog
from graphlog.logs.model import Hit
from graphlog.logs.run import Outlined, Run

FRESH = (
    "record again with GRAPHLOG_FRESH=1 or `graphlog run --fresh`, which bypass PyTorch's caches"
)
_DOCTOR = "`graphlog doctor` shows which probes work on this torch"
_WHOLE_LOG = "give the whole log"
_CACHES = {"dynamo": "Dynamo", "aot_autograd": "AOTAutograd", "fx_graph": "FX graph"}
_MAX_FALLBACKS = 5

_Fact = TypeVar("_Fact")


class Gap(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


class Coverage:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.ranks = set(run.ranks)
        self.expects_all_ranks = run.chosen_rank is None and not run.is_capture

    @cached_property
    def _compiles(self) -> list[Outlined]:
        return self.run.outlines()

    @cached_property
    def graphs(self) -> int:
        """How many graphs have all their nodes in the log."""
        complete = [
            compile.process_log
            for compile in self._compiles
            for graph in compile.graphs
            if graph.is_complete or compile.process_log.is_filtered
        ]
        # watch_pass can be given a graph whose trace is not in the log.
        watched = {
            compile.process_log
            for compile in self._compiles
            if not compile.graphs
            and any(event["compile_stage"] == "user" for event in compile.events("stage.reached"))
        }
        return len(complete) + len(watched - set(complete))

    @cached_property
    def _partial_graphs(self) -> list[ProcessLog]:
        """For each graph that lacks nodes, its process."""
        return [
            compile.process_log
            for compile in self._compiles
            if "error" not in compile.last("compile.finished")
            for graph in compile.graphs
            if not graph.is_complete and not compile.process_log.is_filtered
        ]

    @property
    def cache_hits(self) -> dict[tuple[str, str], set[int]]:
        """The ranks, by compile id and cache."""
        return _ranks_by(
            (log.process_log, (log.compile_id or "?", event["cache"]))
            for log in self.run.logs()
            for event in log.outline.events("cache.hit")
        )

    @cached_property
    def unseen_hits(self) -> dict[tuple[str | None, str, str], set[int]]:
        """The ranks, by compile id, by the cache whose work is not in the log, and by why not."""
        return _ranks_by(
            (compile.process_log, (compile.compile_id, *unseen))
            for compile in self._compiles
            for hit in compile.hits
            if (unseen := _what_is_unseen(hit, compile.process_log.records_passes))
        )

    @cached_property
    def fallbacks(self) -> dict[str, list[str]]:
        """The functions that ran eagerly, by Dynamo's reason."""
        functions: dict[str, dict[str, None]] = {}
        for compile in self._compiles:
            if reason := compile.last("compile.finished").get("fallback_reason"):
                started = compile.last("compile.started")
                name = f"{started['function']} ({wording.line_of(started)})" if started else ""
                functions.setdefault(reason.rstrip("."), {})[name or "a function"] = None
        return {reason: list(names) for reason, names in functions.items()}

    @cached_property
    def _failures(self) -> dict[str, set[int]]:
        return _ranks_by(
            (compile.process_log, f"compile {compile.compile_id} failed: {finished['error']}")
            for compile in self._compiles
            for finished in compile.events("compile.finished")
            if "error" in finished and "fallback_reason" not in finished
        )

    def gaps(self) -> list[Gap]:
        """The parts of the run that are not in the log, with the one to act on first."""
        gaps = [*self._gaps_in_processes(), *self._gaps_in_files(), *self._gaps_from_hits()]
        partial = [log for log in self._partial_graphs if log not in self._restarted]
        if partial and not gaps:
            cause = f"only part of {wording.plural(len(partial), 'graph')} is in the log"
            gaps.append(Gap(cause, _DOCTOR))
        without_owners = _ranks_by(
            (compile.process_log, graph.id)
            for compile in self._compiles
            for graph in compile.graphs
            if graph.lacks_owners
        )
        if without_owners:
            names = wording.some([name + self._on(ranks) for name, ranks in without_owners.items()])
            cause = f"no evidence of ownership was gathered for the backward nodes of {names}"
            gaps.append(Gap(cause, _DOCTOR))
        return gaps

    def _gaps_in_processes(self) -> Iterator[Gap]:
        logs = self.run.processes
        if headless := [log.process.rank for log in logs if not log.started]:
            cause = f"the log is an excerpt: it has no run.started line{self._on(headless)}"
            yield Gap(cause, _WHOLE_LOG)
        faults = _ranks_by((log, gap) for log in logs if log.started for gap in _faults(log))
        for fault, ranks in faults.items():
            yield Gap(fault.cause + self._on(ranks), fault.remedy)
        unfinished = [
            log.process.rank for log in logs if _ends_early(log) and log not in self._restarted
        ]
        if unfinished and not self.run.is_capture:
            yield Gap(
                f"the log has no run.finished line{self._on(unfinished)}: it was cut, the disk "
                "was full, or the process was killed or is still running",
                "check the whole log of a job that has exited by itself",
            )
        if self.expects_all_ranks and (missing := _missing_ranks(logs)):
            yield Gap(
                f"the log has nothing from {wording.ranks(missing)} of the job",
                "gather the files of all ranks, or name the ranks that record in GRAPHLOG_RANKS",
            )

    def _gaps_in_files(self) -> Iterator[Gap]:
        if names := [file.name for file in self.run.empty_files]:
            remedy = "check that the disk had room and that the copy is complete"
            yield Gap(f"no event could be read from {wording.some(names, 3)}", remedy)
        if self.run.later_run:
            cause = f"a later run, {self.run.later_run}, recorded nothing"
            yield Gap(cause, "see what it printed, and record it again")

    def _gaps_from_hits(self) -> Iterator[Gap]:
        compiles: dict[tuple[str, str], list[str]] = {}
        for (compile_id, cache, why), ranks in self.unseen_hits.items():
            name = compile_id and compile_id + self._on(ranks)
            compiles.setdefault((cache, why), []).extend([name] if name else [])
        for (cache, why), names in compiles.items():
            hit = f"{_compiles(names)} had a cache hit ({_CACHES.get(cache, cache)})"
            yield Gap(f"{hit}, and {why}", FRESH)

    @cached_property
    def _restarted(self) -> list[ProcessLog]:
        """The processes that the launcher ended and replaced. Their successors' logs count."""
        return [
            log
            for log in self.run.processes
            if log.started
            and not log.finished
            and (same := [o for o in self.run.processes if o.process.run == log.process.run])
            and any(_restart(other) > _restart(log) for other in same)
            and any(
                other.process.rank == log.process.rank and other.first_time > log.first_time
                for other in same
            )
        ]

    def _on(self, ranks: Iterable[int]) -> str:
        return f" ({wording.ranks(ranks)})" if len(self.ranks) > 1 else ""

    def why_no_graph(self) -> Gap | None:
        """Why the log has no complete graph; None if it has one."""
        logs = self.run.processes
        is_filtered = any(log.is_filtered for log in logs)
        if self.graphs and (self._has_nodes or not is_filtered):
            return None
        if self.unseen_hits:
            return Gap("every compile was served from a cache", FRESH)
        if self._partial_graphs or any(not log.started or _faults(log) for log in logs):
            return Gap("no graph is complete in the log", _WHOLE_LOG)
        if is_filtered:
            cause = "the `events` or `modules` setting left no node to check"
            return Gap(cause, "record again without it")
        if self.fallbacks:
            return Gap("Dynamo compiled no graph to check", "change the code that it gave up on")
        if self._failures:
            return Gap("the compile failed", "record again once it succeeds")
        if any(e["purpose"] == "dynamo" for c in self._compiles for e in c.events("graph.started")):
            remedy = "backward nodes come from a backend such as inductor or aot_eager"
            return Gap("only Dynamo traced a graph", remedy)
        return Gap(
            "nothing was traced with the `annotation` artifact on",
            "code that this process compiled earlier is traced again only after "
            "torch.compiler.reset()",
        )

    @property
    def _has_nodes(self) -> bool:
        return any(graph.has_nodes for compile in self._compiles for graph in compile.graphs)

    @property
    def saw_a_graph(self) -> bool:
        """Whether there was a graph to check, or at least a part of one."""
        return not self.why_no_graph() or bool(self._partial_graphs and self._has_nodes)

    def gaps_or_no_graph(self) -> list[Gap]:
        """For a question about graphs, to which a run without any has no answer."""
        return self.gaps() or list(filter(None, [self.why_no_graph()]))

    def notes(self) -> list[str]:
        notes = self.notes_on_caches()
        if filtered := [log.process.rank for log in self.run.processes if log.is_filtered]:
            on_ranks = self._on(filtered)
            notes.append(f"the log was filtered by the `events` or `modules` setting{on_ranks}")
        if ranks := [log.process.rank for log in self._restarted]:
            who = wording.ranks(ranks)
            notes.append(f"the launcher restarted {who}, whose earlier log ends early")
        notes += [failure + self._on(ranks) for failure, ranks in self._failures.items()]
        return notes + self.not_compiled()

    def notes_on_caches(self) -> list[str]:
        borrowed: dict[str, dict[str | None, None]] = {}
        for compile in self._compiles:
            for hit in compile.hits:
                if hit.run and not hit.other_labels and not hit.was_rearranged:
                    source = "this run" if hit.run in self.runs() else f"run {hit.run}"
                    borrowed.setdefault(source, {})[compile.compile_id] = None
        return [
            f"{_compiles(filter(None, compile_ids))} had a cache hit; the graphs are those that "
            f"{source} compiled into that cache"
            for source, compile_ids in borrowed.items()
        ]

    def not_compiled(self) -> list[str]:
        """The functions that Dynamo gave up on, in one sentence for each of its reasons."""
        functions = self.fallbacks
        lines = [f"{wording.some(names, 3)} ran eagerly: {why}" for why, names in functions.items()]
        if more := sum(map(len, list(functions.values())[_MAX_FALLBACKS:])):
            rest = f"{wording.plural(more, 'more function')} ran eagerly; see `graphlog summary`"
            lines[_MAX_FALLBACKS:] = [rest]
        return lines

    def caveats(self) -> list[str]:
        """The notes and the gaps together, which the JSON output has under this name."""
        return [*self.notes(), *(f"not seen: {gap}" for gap in self.gaps())]

    def runs(self) -> dict[str, str]:
        """The runs that were judged, each with the local time of its first line."""
        times: dict[str, list[int]] = {}
        for log in self.run.processes:
            times.setdefault(log.process.run, []).append(log.first_time)
        return {run: _local_time(min(microseconds)) for run, microseconds in times.items()}


def _ranks_by(facts: Iterable[tuple[ProcessLog, _Fact]]) -> dict[_Fact, set[int]]:
    ranks: dict[_Fact, set[int]] = {}
    for log, fact in facts:
        ranks.setdefault(fact, set()).add(log.process.rank)
    return ranks


def _what_is_unseen(hit: Hit, wants_passes: bool) -> tuple[str, str] | None:
    """The cache whose work is not in the log because of this hit, and why it is not."""
    cache = hit.event["cache"]
    if hit.other_labels:
        return cache, "the code that it served was compiled under other labels"
    if cache == "fx_graph" and not wants_passes:
        return None  # it skips only Inductor's passes
    if hit.was_rearranged:
        return cache, "the code that it served was compiled from other lines or modules"
    if hit.run and (hit.has_passes or not wants_passes):
        return None
    if hit.run or cache == "fx_graph":
        return "fx_graph", "no earlier run in the folder recorded Inductor's passes"
    return cache, "no earlier run in the folder recorded its graphs"


def _faults(log: ProcessLog) -> list[Gap]:
    remedies = {"log.capped": "record again with a larger GRAPHLOG_MAX_SIZE"}
    if log.faults or not log.finished:  # a known fault already explains any loss
        return [
            Gap(event["message"], remedies.get(event["event"], _DOCTOR)) for event in log.faults
        ]
    dropped_by = log.finished.get("dropped_by", {})
    if log.missing_lines:
        cause = f"the log lacks {wording.plural(log.missing_lines, 'line')} that the process wrote"
        was_full = dropped_by.get("json")
        return [Gap(cause, "free some disk space and record again" if was_full else _WHOLE_LOG)]
    # What an exporter dropped matters only if it is missing from this log.
    by_exporters = sum(count for name, count in dropped_by.items() if name in log.setting("export"))
    if (dropped := log.finished["dropped"] - by_exporters) > 0:
        return [Gap(f"{wording.plural(dropped, 'event')} dropped while recording", "record again")]
    return []


def _ends_early(log: ProcessLog) -> bool:
    """Python itself kills a daemonic worker, such as a DataLoader's."""
    if not log.started or log.finished:
        return False
    return bool(log.graph_ids - {None} or log.compiles[1:]) or not log.started.get("daemonic")


def _restart(log: ProcessLog) -> int:
    return log.started.get("restart", 0) if log.started else 0


def _missing_ranks(processes: list[ProcessLog]) -> set[int]:
    """The ranks that were to record and have no line since the job's last restart."""
    missing: set[int] = set()
    for run in {log.process.run for log in processes}:
        logs = [log for log in processes if log.process.run == run]
        sized = [log for log in logs if "world_size" in (log.started or ())]
        # An elastic job's size can change.
        last = max(sized, key=lambda log: (_restart(log), log.first_time), default=None)
        if last and last.started:
            recording = recording_ranks(last.started)
            missing |= recording - _ranks_since_restart(logs, _restart(last))
    return missing


def _ranks_since_restart(logs: list[ProcessLog], restart: int) -> set[int]:
    """Each host counts only the restarts that it caused, so a lower count can be the last too."""
    before, last = (
        min(log.first_time for log in logs if _restart(log) >= count)
        for count in (restart - 1, restart)
    )
    return {
        log.process.rank
        for log in logs
        if not log.started or _restart(log) >= restart or log.first_time > (before + last) / 2
    }


def _compiles(names: Iterable[str]) -> str:
    """A compile outside torch.compile has no id."""
    listed = wording.some(list(names), 20)
    return f"compile {listed}" if listed else "a compile"


def _local_time(microseconds: int) -> str:
    try:
        time = datetime.fromtimestamp(microseconds / 1e6).astimezone()
    except (OverflowError, ValueError, OSError):
        return "an impossible time"
    return time.strftime("%Y-%m-%d %H:%M:%S %Z")
