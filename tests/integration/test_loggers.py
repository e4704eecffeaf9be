import pytest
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
    expected = {
        "artifact": "bucketing",
        "compile_id": "0/0",
        "nodes": ["sin"],
        "size": 4096,
        "step": 1,
        "v": 1,
    }
    assert event | expected | {"level": "debug", "logger": "my.module"} == event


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
    assert not [
        e
        for e in named(run.events, "compile.started")
        if "structlog" in e["file"] or "values" in e["file"]
    ]
