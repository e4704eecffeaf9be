"""The `graphlog` fixture and the `--graphlog` option.

Until one is used, nothing else of graphlog is imported.

Every pytest run in the environment loads this module, so it uses nothing that pytest 7.0 or pluggy
1.0 lacks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from graphlog.recorded_run import RecordedRun

_ARTIFACTS = "graphlog_artifacts"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("graphlog")
    group.addoption(
        "--graphlog", action="store_true", help="fail tests whose compiles have attribution errors"
    )
    group.addoption(
        "--graphlog-baseline",
        metavar="FILE",
        help="as --graphlog, but allow the findings in this file",
    )
    parser.addini(_ARTIFACTS, "the artifacts that graphlog records in tests", default="annotation")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "graphlog_ignore(*rules): with --graphlog, allow these rules, or else all"
    )
    if config.getoption("graphlog") or config.getoption("graphlog_baseline") is not None:
        from graphlog.pytest_plugin.gate import FailOnErrors

        config.pluginmanager.register(
            FailOnErrors(config, config.getini(_ARTIFACTS)), "graphlog-gate"
        )


@pytest.fixture
def graphlog(request: pytest.FixtureRequest) -> Iterator[RecordedRun]:
    """Records the test. It has `events`, `findings()`, `caveats`, `why(node)` and `query(sql)`."""
    from graphlog.api import capture
    from graphlog.session import bypassing_caches

    with capture(request.config.getini(_ARTIFACTS)) as run, bypassing_caches():
        yield run
