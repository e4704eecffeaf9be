"""Loggers for a user's own artifacts."""

import logging
import threading

import pytest
import structlog

import graphlog
from support import named, warnings_in


@pytest.fixture
def log():
    graphlog.register_artifact("bucketing", "How collectives are grouped", off_by_default=True)
    return graphlog.get_artifact_logger("my.module", "bucketing")


def test_off_by_default_means_not_in_the_default_set(log):
    with graphlog.capture("1") as run:
        log.error("unheard")
        assert not log.is_enabled_for(logging.ERROR)
    assert run.events == []


def test_it_is_a_structlog_logger(log):
    assert isinstance(log, structlog.typing.BindableLogger)
    with graphlog.capture("bucketing") as run, structlog.contextvars.bound_contextvars(request=7):
        log.bind(a=1, b=2).unbind("a").log(logging.WARNING, "%d buckets", 3)
        try:
            raise KeyError("gone")
        except KeyError:
            log.exception("failed")
    (event,) = named(run.events, "3 buckets", level="warning", b=2, request=7)
    assert "a" not in event
    assert "KeyError: 'gone'" in named(run.events, "failed")[0]["exception"]


def test_a_field_keeps_one_type_and_ours_cannot_be_forged(log):
    with graphlog.capture("bucketing") as run:
        log.info("meta.copied", node="mm", line="forty", rank=9)
    (event,) = named(run.events, "meta.copied_")
    assert (event["node"], event["line_"], event["rank_"], event["rank"]) == ("mm", "forty", 9, 0)


def test_the_applications_own_structlog_is_neither_used_nor_changed(log):
    theirs = structlog.testing.LogCapture()
    structlog.configure(
        processors=[theirs], wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR)
    )
    try:
        before = structlog.get_config()
        with graphlog.capture("bucketing") as run:
            log.debug("ours")
            structlog.get_logger().error("theirs")
        assert structlog.get_config() == before
    finally:
        structlog.reset_defaults()
    assert ([e["event"] for e in theirs.entries], run.events[1]["event"]) == (["theirs"], "ours")


def test_a_bad_call_is_counted_and_does_not_raise(log, capsys):
    with graphlog.capture("bucketing") as run:
        log.info("fine")
        log.info("%d", "not a number")
    assert run.events[-1]["dropped"] == 1
    assert "TypeError" in warnings_in(capsys.readouterr().err)[0]


def test_events_from_many_threads_all_arrive(log):
    with graphlog.capture("bucketing") as run:
        threads = [
            threading.Thread(target=lambda n=n: [log.info("tick", n=n, i=i) for i in range(200)])
            for n in range(8)
        ]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert (
        len({(e["n"], e["i"]) for e in named(run.events, "tick")})
        == run.events[-1]["counts"]["tick"]
        == 1600
    )


def test_names_are_checked():
    with pytest.raises(ValueError, match="Did you mean 'annotation'"):
        graphlog.get_artifact_logger(__name__, "anotation")
    for name in ("annotation", "all", "a,b", "torch:x"):
        with pytest.raises(ValueError, match="artifact name"):
            graphlog.register_artifact(name, "")


def test_captures_nest(log):
    with graphlog.capture("bucketing") as outer:
        with graphlog.capture("bucketing", events="second") as inner:
            log.info("first"), log.info("second")
        log.info("third")
    assert [e["event"] for e in outer.events[1:-1]] == ["first", "second", "third"]
    assert ([e["event"] for e in inner.events[1:-1]], inner.events[-1]["filtered"]) == (
        ["second"],
        1,
    )


def test_a_loggers_own_processors_can_change_and_drop_events(log):
    def only_large(logger, level, event):
        if event["size"] < 10:
            raise structlog.DropEvent
        return event | {"large": True}

    processors = [structlog.processors.add_log_level, structlog.stdlib.add_logger_name, only_large]
    filtered = graphlog.get_artifact_logger("other", "bucketing", processors=processors).bind(
        step=1
    )
    with graphlog.capture("bucketing") as run:
        (
            filtered.info("bucket", size=1),
            filtered.info("bucket", size=64),
            log.info("bucket", size=2),
        )
    large, unfiltered = named(run.events, "bucket")
    assert large.keys() - unfiltered.keys() == {"large", "step"}
    assert (large["size"], unfiltered["size"], run.events[-1]["dropped"]) == (64, 2, 0)


def test_a_renderer_among_a_loggers_processors_is_explained(log, capsys):
    rendered = graphlog.get_artifact_logger(
        "other", "bucketing", processors=[structlog.processors.JSONRenderer()]
    )
    with graphlog.capture("bucketing"):
        rendered.info("bucket")
    assert "leave out any renderer" in warnings_in(capsys.readouterr().err)[0]
