"""What a compile is called, and whether Dynamo gave up on it."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import graphlog
from support import named

SEEN = []


def side_effect_under_checkpoint(x):
    return checkpoint(lambda y: SEEN.append(1) or y.sin(), x, use_reentrant=False)


def break_in_loop(x):
    for _ in range(2):
        x = x.sin()
        torch._dynamo.graph_break()
    return x


def break_that_resumes(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def no_tensor_work(x):
    return x


def refuse(graph, inputs):
    raise ValueError("not\ntoday")


def fallbacks(run):
    return {
        e["compile_id"]: e["fallback_reason"]
        for e in named(run.events, "compile.finished")
        if "fallback_reason" in e
    }


@pytest.mark.parametrize(
    ("function", "options", "config", "reason"),
    [
        (side_effect_under_checkpoint, {}, {}, "Mutating a variable"),
        (break_in_loop, {}, {}, "`torch._dynamo.graph_break()`"),
        (
            break_that_resumes,
            {"backend": refuse},
            {"suppress_errors": True},
            "raised: ValueError: not today",
        ),
        (break_that_resumes, {}, {}, None),
        (no_tensor_work, {}, {}, None),
    ],
)
def test_a_frame_that_runs_eagerly_has_dynamos_reason(function, options, config, reason):
    with graphlog.capture() as run, torch._dynamo.config.patch(config):
        torch.compile(function, **{"backend": "eager", **options})(
            torch.ones(2, requires_grad=True)
        )
    found = fallbacks(run)
    if reason is None:
        assert not found
    else:
        assert reason in found["0/0"]
        assert "\n" not in found["0/0"] and "Hint" not in found["0/0"]


def test_only_the_frame_that_calls_checkpoint_falls_back():
    with graphlog.capture() as run, torch._dynamo.config.patch(nested_graph_breaks=False):
        torch.compile(lambda x: side_effect_under_checkpoint(x).cos(), backend="eager")(
            torch.ones(2)
        )
    assert list(fallbacks(run)) == ["1/0"]


def test_reaching_the_recompile_limit_is_a_fallback():
    compiled = torch.compile(lambda x, text: x + len(text), backend="eager")
    with graphlog.capture() as run, torch._dynamo.config.patch(recompile_limit=1):
        compiled(torch.ones(1), "a")
        compiled(torch.ones(1), "bb")
    assert list(fallbacks(run)) == ["0/1"]
    assert "recompile_limit" in fallbacks(run)["0/1"]


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"fullgraph": True}, contextlib.nullcontext),
        ({"backend": refuse}, contextlib.nullcontext),
        ({}, lambda: torch._dynamo.error_on_graph_break(True)),
    ],
)
def test_an_error_that_reaches_the_user_is_no_fallback(options, context):
    with (
        graphlog.capture() as run,
        context(),
        pytest.raises(torch._dynamo.exc.TorchDynamoException),
    ):
        torch.compile(break_that_resumes, **{"backend": "eager", **options})(torch.ones(2))
    (finished,) = named(run.events, "compile.finished")
    assert "error" in finished and "fallback_reason" not in finished


def test_a_compile_names_the_python_module_of_its_function():
    with graphlog.capture() as run:
        torch.compile(no_tensor_work, backend="eager")(torch.ones(2))
    (started,) = named(run.events, "compile.started")
    assert (started["function_module"], started["function"]) == (__name__, "no_tensor_work")
