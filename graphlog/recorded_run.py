"""Asking questions of a run from Python.

`capture` uses this module too, so the analysis is imported on first use.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from graphlog.format.events import Event
from graphlog.logs.reader import Log
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import printable

if TYPE_CHECKING:
    import duckdb

    from graphlog.analysis.check.coverage import Coverage, Gap
    from graphlog.analysis.check.findings import Finding
    from graphlog.analysis.nodes import NodeRow

_Path = str | os.PathLike[str]


class RecordedRun:
    """A run that `read` opened or that `capture` records.

    Lines that cannot be read are skipped with a warning.
    """

    def __init__(self, saved: Log | None = None) -> None:
        self._saved = saved
        self._database: duckdb.DuckDBPyConnection | None = None

    @cached_property
    def events(self) -> list[Event]:
        """The lines of the log as dicts. For a capture, the list grows while the block runs."""
        events = list(self._saved.whole_events()) if self._saved else []
        self._warn(stacklevel=4)
        return events

    def findings(self) -> list[Finding]:
        """What `graphlog check --json` would report. It warns if the run was not seen whole."""
        found, coverage = self._checked()
        self._warn(gaps=coverage.gaps())
        return found

    @property
    def caveats(self) -> list[str]:
        """A sentence for each limit on `findings()`, such as a part of the run that was
        not seen.
        """
        coverage = self._checked()[1]
        nothing = [] if coverage.unseen_parts() else coverage.gaps()
        return [*coverage.caveats(), *(f"nothing to check: {gap}" for gap in nothing)]

    def _checked(self) -> tuple[list[Finding], Coverage]:
        from graphlog.analysis.check.checker import Check
        from graphlog.analysis.check.coverage import Coverage

        check, log = Check(), self._log()
        check.coverage = Coverage() if self._saved else Coverage.of_a_capture()
        found = list(check.findings(log.events()))
        check.coverage.add_files(log)
        return found, check.coverage

    def nodes(self) -> list[NodeRow]:
        """One dict for each node: what it ends up with, its true owner, and its finding."""
        from graphlog.analysis.nodes import node_rows

        rows = list(node_rows(self._log()))
        self._warn()
        return rows

    def why(
        self, query: str, *, graph: str | None = None, rank: int | None = None, limit: int = 20
    ) -> str:
        """What `graphlog why` would print. The keywords are its options."""
        from graphlog.analysis.why import explain
        from graphlog.reporters.text.why import render

        try:
            return render(explain(query, self._log(), graph, rank, max(limit, 1)))
        finally:  # a node that is not found may be on a line that was skipped
            self._warn()

    def why_data(
        self, query: str, *, graph: str | None = None, rank: int | None = None, limit: int = 20
    ) -> dict[str, Any]:
        """What `graphlog why --json` would print, as a dict."""
        from graphlog.analysis.why import explain

        try:
            return explain(query, self._log(), graph, rank, max(limit, 1)).data()
        finally:
            self._warn()

    def memory(
        self,
        by: str = "module",
        depth: int | None = None,
        *,
        rank: int | None = None,
        graph: str | None = None,
    ) -> dict[str, Any]:
        """What `graphlog memory --json` would print. It warns if the total may not be exact."""
        from graphlog.analysis.breakdown import Grouping
        from graphlog.analysis.memory.answer import memory_of

        try:
            memory = memory_of(self._log(), rank, graph, is_capture=not self._saved)
        finally:
            self._warn()
        for gap in memory.gaps:
            warnings.warn(printable(f"graphlog: not exact: {gap}"), stacklevel=2)
        return memory.data(Grouping(by, depth))

    def profile(
        self, trace: Any, by: str = "module", depth: int | None = None, *, rank: int | None = None
    ) -> dict[str, Any]:
        """What `graphlog profile --json` would print.

        `trace` is a finished `torch.profiler.profile`, or a path.
        """
        from graphlog.analysis.breakdown import Grouping
        from graphlog.analysis.profile.result import profile
        from graphlog.logs.profiler_trace import exported

        grouping = Grouping(by, depth)
        try:
            with exported(trace) as path:
                result = profile(path, self._log(), rank)
        finally:
            self._warn()
        for note in result.notes:
            warnings.warn(printable(f"graphlog: {note}"), stacklevel=2)
        return result.data(grouping)

    def query(self, sql: str) -> duckdb.DuckDBPyRelation:
        """Runs one SELECT over the table `events` or `nodes`.

        As in `graphlog query`, it can reach no other file.
        """
        from graphlog.analysis.sql import database

        database.require_one_select(sql)
        if self._database is None or not self._saved:  # a capture may have grown
            self._database = database.lasting_database(self._log())
        self._warn()
        return database.relation(self._database, sql)

    def _log(self) -> Log:
        if not self._saved:  # the block may still be running, and may have changed a graph
            from graphlog import session

            session.read_graphs_again()
        return self._saved or Log.of_events(self.events)

    def _warn(self, stacklevel: int = 3, gaps: Iterable[Gap] = ()) -> None:
        problems = [
            *(self._saved.problems() if self._saved else ()),
            *(f"not seen: {gap}" for gap in gaps),
        ]
        if problems:
            warnings.warn(
                "\n".join(printable(f"graphlog: {problem}") for problem in problems),
                stacklevel=stacklevel,
            )


def read(*logs: _Path | Iterable[_Path]) -> RecordedRun:
    """Opens a saved run: its folder, a folder of runs (the newest is taken), or files.

    The default is GRAPHLOG_DIR.
    """
    paths = [
        path for each in logs for path in ([each] if isinstance(each, str | os.PathLike) else each)
    ]
    if logs and not paths:
        raise GraphlogError("the list of logs is empty")
    files = Log.find([os.path.expanduser(path) for path in paths]).files
    if stream := next((file for file in files if not file.is_file()), None):
        raise GraphlogError(f"cannot read {stream}: it is not a regular file")
    log = Log([file.resolve() for file in files])  # the working folder and `latest` can change
    next(log.events(), None)  # what is not a log fails here, and not at the first question
    return RecordedRun(log)
