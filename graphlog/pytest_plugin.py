"""The `graphlog` fixture and the `--graphlog` option. Until one is used, nothing else of graphlog is imported."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from graphlog.api import Capture

_ARTIFACTS = "graphlog_artifacts"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphlog")
    group.addoption("--graphlog", action="store_true", help="fail tests whose compiles have attribution errors")
    group.addoption("--graphlog-baseline", metavar="FILE", help="with --graphlog, allow the findings in this file")
    parser.addini(_ARTIFACTS, "the artifacts that graphlog records in tests", default="annotation")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "graphlog_ignore(*rules): with --graphlog, allow these rules, or else all")
    if config.getoption("graphlog"):
        config.pluginmanager.register(_Gate(config), "graphlog-gate")


@pytest.fixture
def graphlog(request: pytest.FixtureRequest) -> Iterator[Capture]:
    """Records the test. It has `events`, `findings()` and `why(node)`."""
    from graphlog.api import capture

    with capture(request.config.getini(_ARTIFACTS)) as run:
        yield run


class _Gate:
    def __init__(self, config: pytest.Config) -> None:
        from graphlog.analysis import baseline
        from graphlog.analysis.files import LogError

        path = config.getoption("graphlog_baseline")
        try:
            self._known = baseline.read(path) if path else set()
        except LogError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._guard(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._guard(item))

    def _guard(self, item: pytest.Item) -> Generator[None, object, object]:
        from graphlog.analysis import baseline, check_text
        from graphlog.analysis.check import Check
        from graphlog.analysis.findings import grouped
        from graphlog.api import capture

        markers = list(item.iter_markers("graphlog_ignore"))
        if any(not marker.args for marker in markers):
            return (yield)
        check = Check(ignore=[rule for marker in markers for rule in marker.args])
        with capture(item.config.getini(_ARTIFACTS)) as run:
            result = yield
        findings = check.findings(run.events)
        if errors := [f for f in findings if f["severity"] == "error" and baseline.key_of(f) not in self._known]:
            pytest.fail(check_text.render(grouped(errors), check.coverage), pytrace=False)
        for caveat in check.coverage.caveats() if check.coverage.cache_hits else ():
            item.warn(pytest.PytestWarning(f"graphlog: {caveat}"))
        return result
