import logging
import threading

import pytest
import structlog
import torch

import graphlog
from support import named, warnings_in


@pytest.fixture
def log():
    graphlog.register_artifact("bucketing", "How collectives are grouped", off_by_default=True)
    return graphlog.get_artifact_logger("my.module", "bucketing")


def test_an_event_takes_the_same_route_with_its_compile(log):
    def backend(graph, inputs):
        log.bind(step=1).debug("bucket.formed", nodes=list(graph.graph.nodes)[1:2], size=4096)
        return graph

    with graphlog.capture("bucketing") as run:
        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1))
    first, event, last = run.events
    assert (first["event"], last["counts"]["bucket.formed"]) == ("run.started", 1)
    expected = {"artifact": "bucketing", "compile_id": "0/0", "nodes": ["sin"], "size": 4096, "step": 1, "v": 1}
    assert event | expected | {"level": "debug", "logger": "my.module"} == event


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
    structlog.configure(processors=[theirs], wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))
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


def test_a_call_in_compiled_code_does_not_break_the_graph(log, capsys):
    def model(x):
        log.debug("inside", tensor=x)
        return x.sin()

    with graphlog.capture("bucketing"):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        compiled(torch.ones(1))
    assert "not recorded" in warnings_in(capsys.readouterr().err)[0]
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(torch.ones(1))


def test_a_call_in_the_eager_part_of_a_compiled_region_is_recorded(log):
    @torch.compiler.disable(recursive=False)
    def eager(x):
        log.debug("between", tensor=x)

    def model(x):
        eager(x.sin())
        return x.cos()

    with graphlog.capture("bucketing,annotation") as run:
        torch.compile(model, backend="eager")(torch.ones(1))
    assert named(run.events, "between")[0]["tensor"] == "<Tensor torch.float32 [1]>"
    assert not [e for e in named(run.events, "compile.started") if "structlog" in e["file"] or "values" in e["file"]]


def test_events_from_many_threads_all_arrive(log):
    with graphlog.capture("bucketing") as run:
        threads = [
            threading.Thread(target=lambda n=n: [log.info("tick", n=n, i=i) for i in range(200)]) for n in range(8)
        ]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len({(e["n"], e["i"]) for e in named(run.events, "tick")}) == run.events[-1]["counts"]["tick"] == 1600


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
    assert ([e["event"] for e in inner.events[1:-1]], inner.events[-1]["filtered"]) == (["second"], 1)
