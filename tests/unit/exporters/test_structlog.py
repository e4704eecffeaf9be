"""The exporter that hands events to the application's structlog configuration."""

import pytest
import structlog
from structlog.testing import capture_logs

import graphlog


@pytest.fixture
def log():
    graphlog.register_artifact("mine", "")
    graphlog.enable("mine", export="structlog")
    yield graphlog.get_artifact_logger("my.module", "mine")
    graphlog.disable()
    structlog.reset_defaults()


def test_capture_logs_sees_every_event_with_its_level(log):
    with capture_logs() as seen:
        log.warning("bucket.formed", size=4096, text="100%s")
        graphlog.disable()
    levels = [(event["event"], event["log_level"]) for event in seen]
    assert levels == [
        ("run.started", "info"),
        ("bucket.formed", "warning"),
        ("run.finished", "info"),
    ]
    assert (
        seen[1] | {"size": 4096, "text": "100%s", "artifact": "mine", "logger": "my.module"}
        == seen[1]
    )


def test_the_applications_processors_and_renderer_apply(log, capsys):
    processors = [
        lambda logger, level, event: {"job": 7, "event": event["event"]},
        structlog.processors.JSONRenderer(),
    ]
    structlog.configure(processors=processors, logger_factory=structlog.PrintLoggerFactory())
    log.info("tick")
    assert capsys.readouterr().out.splitlines()[-1] == '{"job": 7, "event": "tick"}'
