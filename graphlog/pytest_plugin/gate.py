"""What `pytest --graphlog` does: it fails the tests whose compiles have errors, and says how much
it checked.

The hook wrappers are of pluggy's old kind, which is the only one that pluggy 1.0 has. They cannot
raise, so a test is judged when its report is made.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import pytest

from graphlog import registry, session, settings
from graphlog.analysis import wording
from graphlog.analysis.check import baseline
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import grouped
from graphlog.analysis.coverage import Coverage
from graphlog.api import capture
from graphlog.logs.run import Run
from graphlog.recorded_run import RecordedRun
from graphlog.reporters.text import check as check_text
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean, printable

_RECORDED = pytest.StashKey[RecordedRun]()
_COMPILED_EARLIER = (
    "Code that was compiled before a test is traced again only after torch.compiler.reset()"
)


class FailOnErrors:
    def __init__(self, config: pytest.Config, artifacts: str) -> None:
        self._config, self._artifacts = config, artifacts
        self._graphs_by_test: dict[str, int] = {}
        self._not_compiled: dict[str, None] = {}
        path = config.getoption("graphlog_baseline")
        try:
            self._known = baseline.read(path) if path is not None else set()
        except GraphlogError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection(self) -> Iterator[None]:
        with capture("annotation") as run:
            yield
        if graphs := Coverage(Run.of_events(run.events)).graphs:
            traced = (
                f"{wording.plural(graphs, 'graph')} traced while the tests were imported "
                "went unchecked"
            )
            self._warn(f"{traced}. {_COMPILED_EARLIER}")

    def pytest_collection_finish(self) -> None:
        """Only now have the tests' modules registered their own artifacts."""
        loaded, problems = settings.load({"artifacts": self._artifacts}, {})
        for name in registry.unknown(loaded.artifacts):
            hint = did_you_mean(name, registry.artifacts) or " GRAPHLOG=help lists them."
            problems.append(f"unknown artifact {name!r}.{hint}")
        if problems:
            raise pytest.UsageError(f"graphlog_artifacts: {problems[0]}")

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Iterator[None]:
        yield from self._recorded(item)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        yield from self._recorded(item)

    def _recorded(self, item: pytest.Item) -> Iterator[None]:
        if any(not marker.args for marker in item.iter_markers("graphlog_ignore")):
            yield
            return
        # A cache would hide the graphs that an earlier run of the test has compiled.
        with capture(self._artifacts) as run, session.bypassing_caches():
            yield
        item.stash[_RECORDED] = run

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Iterator[None]:
        checked: list[Coverage] = []
        if run := item.stash.get(_RECORDED, None):
            del item.stash[_RECORDED]
            judged = pytest.CallInfo.from_call(
                lambda: self._judge(item, run, checked), call.when, KeyboardInterrupt
            )
            call.excinfo = call.excinfo or judged.excinfo
        outcome: Any = yield
        # The report is what reaches the main process under pytest-xdist.
        report = outcome.get_result()
        for coverage in checked:
            report.graphlog_graphs, report.graphlog_not_compiled = (
                coverage.graphs,
                coverage.not_compiled(),
            )

    def _judge(self, item: pytest.Item, run: RecordedRun, checked: list[Coverage]) -> None:
        ignored = [rule for mark in item.iter_markers("graphlog_ignore") for rule in mark.args]
        check, coverage = Check(ignore=ignored), Coverage(Run.of_events(run.events))
        findings = check.findings(coverage.run)
        checked.append(coverage)
        if errors := [
            f
            for f in baseline.NewFindings(self._known).filter(findings)
            if f["severity"] == "error"
        ]:
            pytest.fail(check_text.render(grouped(errors), check, coverage), pytrace=False)
        if gaps := coverage.gaps():
            pytest.fail(printable(f"graphlog: incomplete: {gaps[0]}"), pytrace=False)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        graphs = getattr(report, "graphlog_graphs", 0)
        self._graphs_by_test[report.nodeid] = self._graphs_by_test.get(report.nodeid, 0) + graphs
        self._not_compiled |= dict.fromkeys(getattr(report, "graphlog_not_compiled", ()))

    def pytest_sessionfinish(self) -> None:
        is_xdist_worker = hasattr(self._config, "workerinput")
        if self._graphs_by_test and not any(self._graphs_by_test.values()) and not is_xdist_worker:
            self._warn(
                "no graph was checked, because no test traced one beyond Dynamo. "
                f"{_COMPILED_EARLIER}"
            )

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for sentence in self._not_compiled:
            terminalreporter.write_line(printable(f"graphlog: {sentence}"))
        counts = self._graphs_by_test.values()
        tests, with_graphs = wording.plural(len(counts), "test"), sum(map(bool, counts))
        line = (
            f"graphlog: checked {wording.plural(sum(counts), 'graph')} in "
            f"{with_graphs:,} of {tests}"
        )
        terminalreporter.write_line(
            f"{line}. {_COMPILED_EARLIER}" if 0 < with_graphs < len(counts) else line
        )

    def _warn(self, message: str) -> None:
        """Adds a warning that belongs to no test to pytest's summary."""
        warning = warnings.WarningMessage(
            f"graphlog: {message}", pytest.PytestWarning, "--graphlog", 0
        )
        arguments = {"warning_message": warning, "when": "runtest", "nodeid": "", "location": None}
        self._config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)
