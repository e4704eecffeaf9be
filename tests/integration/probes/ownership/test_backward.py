"""The engine is followed however it is called, and however often."""

import contextlib

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from graphlog.probes.ownership import backward
from programs import param
from support import named


@pytest.mark.skipif(
    not hasattr(torch.compiler, "_patch_engine_backward"),
    reason="this torch never swaps the engine",
)
@pytest.mark.parametrize("swapped", ["within the trace", "around the trace"])
def test_owners_are_the_same_when_torch_swaps_the_engines_entry(swapped):
    def owners(where):
        def swap(here):
            return (
                torch.compiler._patch_engine_backward()
                if here == where
                else contextlib.nullcontext()
            )

        def step(x):
            with annotate({"stage": 1}):
                y = x.sin()
                y[0] = x[0] * 2
            with swap("within the trace"):
                return torch.autograd.grad(y.sum(), x)

        with (
            graphlog.capture() as run,
            preserve_node_meta(),
            torch.compiler._non_strict_tracing_context(),
        ):
            with swap("around the trace"):
                make_fx(step)(param(3))
            assert (
                torch.autograd._engine_run_backward
                is torch.autograd.graph._engine_run_backward
                is entry
            )
        return {
            e["node"]: (e["role"], e.get("owner"))
            for e in named(run.events, "seq_nr.assigned")
            if "role" in e
        }

    entry = torch.autograd._engine_run_backward
    assert owners(swapped) == owners("nowhere")
    assert owners(swapped)["cos"][1]["custom"] == {"stage": 1}


@pytest.mark.parametrize("with_respect_to", ["the last result", "a leaf"])
def test_each_of_many_gradients_follows_only_its_own_nodes(monkeypatch, with_respect_to):
    followed, running_grad_fn = [], backward.RunningGradFn
    monkeypatch.setattr(
        backward, "RunningGradFn", lambda *args: followed.append(1) or running_grad_fn(*args)
    )

    def descend(x, *weights):
        for number, weight in enumerate(weights):
            of = weight if with_respect_to == "a leaf" else x
            with annotate({"step": number}):
                loss = (of.sin() * of + x).sum()
            x = x - torch.autograd.grad(loss, of, create_graph=True)[0]
        return x

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(descend)(*[param(2) for _ in range(21)])
    assert len(followed) <= 20 * 8
    cosines = named(run.events, "seq_nr.assigned", target="aten.cos.default")
    assert [event["owner"]["custom"]["step"] for event in cosines] == list(range(20))
    sums = named(run.events, "seq_nr.assigned", role="accumulation")
    assert len(sums) >= 20
    assert {event["target"] for event in sums} == {"aten.add.Tensor"}
    assert not named(run.events, "seq_nr.assigned", role="backward", target="aten.add.Tensor")
