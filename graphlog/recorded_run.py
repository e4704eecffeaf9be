"""Asking questions of a run from Python.

`capture` uses this module too, so the analysis is imported on first use.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphlog.analysis.coverage import Coverage
from graphlog.format.events import Event
from graphlog.logs.run import Files, Run
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import printable

if TYPE_CHECKING:
    import duckdb

    from graphlog.analysis.check.findings import Finding
    from graphlog.analysis.nodes import NodeRow

_Path = str | os.PathLike[str]


class RecordedRun:
    """A run that `read` opened or that `capture` records.

    Every question warns of the gaps in its answer.
    """

    def __init__(self, saved: Run | None = None) -> None:
        self._saved = saved
        self._database: duckdb.DuckDBPyConnection | None = None

    @cached_property
    def events(self) -> list[Event]:
        """The lines of the log as dicts. For a capture, the list grows while the block runs."""
        return list(self._saved.events()) if self._saved else []

    def findings(self) -> list[Finding]:
        """What `graphlog check --json` would report."""
        from graphlog.analysis.check.checker import Check

        run = self._run()
        _warn(Coverage(run).gaps_or_no_graph())
        return list(Check().findings(run))

    @property
    def caveats(self) -> list[str]:
        """A sentence for each gap in `findings()`, and for each note on them."""
        from graphlog.analysis.check.checker import Check

        check, coverage = Check(), Coverage(self._run())
        list(check.findings(coverage.run))
        no_graph = [] if coverage.gaps() else coverage.gaps_or_no_graph()
        return [*check.caveats(coverage), *(f"nothing to check: {gap}" for gap in no_graph)]

    def nodes(self) -> list[NodeRow]:
        """One dict for each node: what it ends up with, its true owner, and its finding."""
        from graphlog.analysis.nodes import node_rows

        return list(node_rows(self._run_with_warnings()))

    def why(
        self, query: str, *, graph: str | None = None, rank: int | None = None, limit: int = 20
    ) -> str:
        """What `graphlog why` would print. The keywords are its options."""
        from graphlog.analysis.why import explain
        from graphlog.reporters.text.why import render

        return render(explain(query, self._run_with_warnings(rank), graph, max(limit, 1)))

    def why_data(
        self, query: str, *, graph: str | None = None, rank: int | None = None, limit: int = 20
    ) -> dict[str, Any]:
        """What `graphlog why --json` would print, as a dict."""
        from graphlog.analysis.why import explain

        return explain(query, self._run_with_warnings(rank), graph, max(limit, 1)).data()

    def memory(
        self,
        by: str = "module",
        depth: int | None = None,
        *,
        rank: int | None = None,
        graph: str | None = None,
        trace: Any = None,
        fit: int | None = None,
    ) -> dict[str, Any]:
        """What `graphlog memory --json` would print. `trace` is as in `profile`; `fit` is bytes."""
        from graphlog.analysis.breakdown import Grouping
        from graphlog.analysis.memory.answer import memory_of
        from graphlog.logs.profiler_trace import exported

        run = self._run()
        with nullcontext() if trace is None else exported(trace) as path:
            memory = memory_of(run, rank, graph, path)
        if fit is not None:
            memory.add_advice(run, fit)
        _warn(memory.saved.gaps)
        return memory.data(Grouping(by, depth))

    def profile(
        self,
        trace: Any = None,
        by: str = "module",
        depth: int | None = None,
        *,
        rank: int | None = None,
    ) -> dict[str, Any]:
        """What `graphlog profile --json` would print.

        `trace` is a finished `torch.profiler.profile`, or a path. The default is the traces that
        `run --profile` kept.
        """
        from graphlog.analysis.breakdown import Grouping
        from graphlog.analysis.profile.result import profile, traces_of
        from graphlog.logs.profiler_trace import exported

        grouping = Grouping(by, depth)
        run = self._run()
        with exported(traces_of(run) if trace is None else trace) as path:
            result = profile(path, run, rank)
        _warn(result.gaps)
        for note in result.notes:
            warnings.warn(printable(f"graphlog: {note}"), stacklevel=2)
        return result.data(grouping)

    def query(self, sql: str) -> duckdb.DuckDBPyRelation:
        """Runs one SELECT over the table `events` or `nodes`.

        As in `graphlog query`, it can reach no other file.
        """
        from graphlog.analysis.sql import database

        database.require_one_select(sql)
        run = self._run_with_warnings()
        if self._database is None or not self._saved:  # a capture may have grown
            self._database = database.lasting_database(run)
        return database.relation(self._database, sql)

    def _run(self) -> Run:
        if not self._saved:  # the block may still be running, and may have changed a graph
            from graphlog import session

            session.read_graphs_again()
        return self._saved or Run.of_events(self.events)

    def _run_with_warnings(self, rank: int | None = None) -> Run:
        run = self._run().only(rank)
        _warn(Coverage(run).gaps(), stacklevel=4)
        return run


def _warn(gaps: Iterable[object], stacklevel: int = 3) -> None:
    if lines := [printable(f"graphlog: incomplete: {gap}") for gap in gaps]:
        warnings.warn("\n".join(lines), stacklevel=stacklevel)


def read(*logs: _Path | Iterable[_Path]) -> RecordedRun:
    """Opens a saved run: its folder, a folder of runs (the newest is taken), or files.

    The default is GRAPHLOG_DIR.
    """
    paths = [
        path for each in logs for path in ([each] if isinstance(each, str | os.PathLike) else each)
    ]
    if logs and not paths:
        raise GraphlogError("the list of logs is empty")
    files = Files.find([os.path.expanduser(path) for path in paths])
    if stream := next((file for file in files.paths if not file.is_file()), None):
        raise GraphlogError(f"cannot read {stream}: it is not a regular file")
    # The working folder and `latest` can change before a cache hit is looked up.
    run = Run.read(Files([file.resolve() for file in files.paths]))
    if run.problems:
        warnings.warn("\n".join(printable(f"graphlog: {p}") for p in run.problems), stacklevel=2)
    return RecordedRun(run)
