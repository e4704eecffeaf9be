"""Wherever a node's labels differ from its owner's, `check` has a finding or `why` gives the rule
that allows it.
"""

import json

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import aot_function
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
import programs
from programs import param, step
from support import cli, named, write_log


class ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        with torch.enable_grad():
            chunk = hidden.detach().requires_grad_()
            with annotate({"part": "head"}):
                loss = chunk.sin().sum()
            ctx.save_for_backward(*torch.autograd.grad(loss, chunk))
        return loss.detach()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0] * grad


def chunked_loss():
    with preserve_node_meta():
        aot_function(ChunkedLoss.apply, lambda graph, _: graph)(param(2))


def gradient_penalty():
    def energy(x):
        with annotate({"part": "energy"}):
            return x.sin().sum()

    def model(x):
        with annotate({"part": "penalty"}):
            return torch.func.grad(energy)(x).exp()

    step(model, param(2))


def label_around_the_call():
    with annotate({"layer": 0}):
        step(lambda x: x.sin() + x.exp(), param(2))


def label_inside_an_opaque_call():
    @torch.compiler.allow_in_graph
    def opaque(x):
        x = x.sin()
        with annotate({"part": "inner", "more": 1}):
            x = x.exp()
        return x.tanh()

    def model(x):
        with annotate({"part": "outer"}):
            return opaque(x)

    step(model, param(2))


def view_without_a_label():
    def model(x):
        x = x * 2
        head = x[:1]
        x.add_(1)
        with annotate({"part": "reader"}):
            return head.exp()

    torch.compile(model, backend="aot_eager")(torch.ones(2))


OUTER, ENERGY = {"part": "outer"}, {"part": "energy"}


@pytest.mark.parametrize(
    ("program", "wrong", "right"),
    [
        (chunked_loss, {"aten.cos": ("inner-backward", {"part": "head"})}, ["aten.sin"]),
        (
            gradient_penalty,
            {"aten.cos": ("inner-backward", ENERGY), "aten.neg": ("wrong-donor", ENERGY)},
            ["aten.exp."],
        ),
        (
            label_around_the_call,
            {"aten.cos": ("label-around-compile", {}), "aten.add": ("label-around-compile", None)},
            ["aten.sin"],
        ),
        (
            label_inside_an_opaque_call,
            {
                "aten.sin": ("foreign-label", OUTER),
                "aten.tanh.": ("foreign-label", OUTER),
                "aten.cos": ("wrong-donor", OUTER),
            },
            ["aten.exp"],
        ),
        (view_without_a_label, {"aten.slice": ("foreign-label", {})}, ["aten.exp"]),
    ],
)
def test_it_is_found_with_its_owner_and_repaired(program, wrong, right):
    with graphlog.capture() as run:
        program()
    errors = [found for found in run.findings() if found["severity"] == "error"]
    if (
        programs.TORCH > (2, 13)
        and program in (label_around_the_call, label_inside_an_opaque_call)
        and not errors
    ):
        pytest.skip("this torch gives these nodes the right labels")
    for target, expected in wrong.items():
        found = [
            (f["rule"], f["owner"] and f["owner"]["custom"])
            for f in errors
            if target in f["target"]
        ]
        assert found == [expected] * max(len(found), 1)
    assert not [found for found in errors for target in right if target in found["target"]]

    torch.compiler.reset()
    with graphlog.capture() as run, graphlog.repairing():
        program()
    assert {found["severity"] for found in run.findings()} == {"note"}


def test_a_label_around_the_call_is_right_when_the_forward_gets_it_too():
    with graphlog.capture() as run, preserve_node_meta(), annotate({"layer": 0}):
        aot_function(lambda x: x.sin() + x.exp(), lambda graph, _: graph)(param(2))
    assert [found["message"] for found in run.findings()] == [
        "add_1 is real gradient accumulation, and may keep {layer=0}"
    ]


def test_why_gives_the_rule_that_allows_a_difference():
    def train(x):
        loss = x.sin().sum()
        with annotate({"microbatch": 2}):
            return torch.autograd.grad(loss, x)

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(train)(param(2))
    assert run.findings() == []
    assert (
        "allowed      a node may also have labels that were set around the backward call"
        in run.why("cos")
    )


def test_has_shows_only_what_the_node_has():
    model = nn.Sequential(nn.Tanh())
    with graphlog.capture() as run, preserve_node_meta():
        make_fx(lambda x: model(x).square(), record_stack_traces=True)(torch.ones(2))
    lines = {
        name: dict(
            line.strip().split("  ", 1)
            for line in run.why(name).splitlines()[1:]
            if "  " in line.strip()
        )
        for name in ("tanh", "pow_1")
    }
    assert lines["pow_1"]["has"].strip() == "no label, and no source line"
    assert "test_gaps.py" in lines["pow_1"]["traced in"]
    assert ("(Tanh)" in lines["tanh"]["has"], "0 (Tanh)" in lines["tanh"]["traced in"]) == (
        False,
        True,
    )


def test_an_owner_is_never_a_line_of_compiled_autograd():
    with graphlog.capture("passes") as run:
        loss = programs.Patched()(param(3, 2), param(2)).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            loss.backward()
    assert [event for event in run.events if event.get("file", "").endswith("compiled_autograd.py")]
    owners = [each["owner"] for each in (*run.events, *run.findings()) if each.get("owner")]
    assert [owner for owner in owners if "compiled_autograd" in owner.get("file", "")] == []


@pytest.mark.parametrize(
    ("query", "key", "value"), [("a=b", "a=b", None), ("a=b=1", "a=b", "1"), ("a=c", "a", "c")]
)
def test_label_takes_a_key_that_holds_an_equals_sign(tmp_path, query, key, value):
    with graphlog.capture() as run, preserve_node_meta(), annotate({"a=b": 1, "a": "c"}):
        make_fx(lambda x: x.sin())(torch.ones(1))
    assert named(run.events, "seq_nr.assigned", node="sin")
    answer = json.loads(
        cli("label", query, write_log(tmp_path / "log.jsonl", run.events), "--json").stdout
    )
    assert (answer["key"], answer["value"], answer["stages"][0]["labelled"]) == (key, value, 1)
