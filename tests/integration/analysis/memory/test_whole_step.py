"""`memory` on a graph in which make_fx traced the forward and the backward together."""

import copy

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils.checkpoint import checkpoint

import graphlog
from saving_programs import Stack

ROWS, WIDTH = 6, 8
ACTIVATION = ROWS * WIDTH * 4


def saved_in_eager(forward, free):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    free = {tensor.untyped_storage()._cdata for tensor in free}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in free)


def two_layers(weight, x, around=lambda function, x: function(x)):
    with annotate({"layer": 0}):
        hidden = around(lambda x: (x @ weight).exp().sin(), x)
    with annotate({"layer": 1}):
        loss = (hidden @ weight).tanh().sum()
    return torch.autograd.grad(loss, weight)


def traced(step=two_layers):
    with preserve_node_meta():
        inputs = nn.Parameter(torch.randn(WIDTH, WIDTH)), torch.randn(ROWS, WIDTH)
        return make_fx(lambda weight, x: step(weight, x), tracing_mode="fake")(*inputs)


def rows(answer):
    return {row["name"]: (row["saved"], row["recomputed"]) for row in answer["rows"]}


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_the_total_is_what_eager_saves(mode):
    model, x = Stack(), torch.randn(2, 5, 8)
    weights = dict(model.named_parameters())

    def step(weights, x):
        loss = torch.func.functional_call(model, weights, (x,)).sum()
        return torch.autograd.grad(loss, list(weights.values()))

    with graphlog.capture("annotation") as run:
        make_fx(step, tracing_mode=mode)(weights, x)
    answer = run.memory()
    assert answer["total"] == saved_in_eager(lambda: model(x), [x, *weights.values()])
    assert (answer["inputs"], answer["parameters"]) == (x.nbytes, 2 * (8 + 8 + 8 * 16 + 8 * 8) * 4)
    assert all(
        tensor["owner"]["file"].endswith("saving_programs.py") for tensor in answer["tensors"]
    )


def test_a_checkpoint_moves_bytes_from_saved_to_recomputed():
    with graphlog.capture("annotation") as plain:
        traced()
    with graphlog.capture("annotation") as run:
        traced(
            lambda weight, x: two_layers(
                weight, x, lambda f, x: checkpoint(f, x, use_reentrant=False)
            )
        )
    assert rows(plain.memory("label:layer")) == {
        "layer=0": (2 * ACTIVATION, 0),
        "layer=1": (ACTIVATION, 0),
    }
    assert rows(run.memory("label:layer")) == {
        "layer=0": (ACTIVATION, ACTIVATION),
        "layer=1": (ACTIVATION, 0),
    }


@graphlog.watch_pass
def recompute_sin(module):
    graph = module.graph
    (sin,) = graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    reader = list(sin.users)[-1]
    with graph.inserting_before(reader):
        reader.replace_input_with(sin, graph.node_copy(sin))
    return module


@graphlog.watch_pass
def copy_graph(module):
    return copy.deepcopy(module)


@graphlog.watch_pass
def retrace(module):
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with preserve_node_meta():
        return make_fx(lambda *args: torch.fx.Interpreter(module).run(*args), tracing_mode="fake")(
            *inputs
        )


@pytest.mark.parametrize(
    "passes", [[recompute_sin], [copy_graph, recompute_sin], [retrace, recompute_sin, copy_graph]]
)
def test_the_graph_counts_as_the_last_watched_pass_left_it(passes):
    with graphlog.capture("passes") as run:
        module = traced()
        for each in passes:
            module = each(module)
    answer = run.memory("label:layer")
    assert [graph["pass"] for graph in answer["graphs"]] == [passes[-1].__name__]
    assert rows(answer) == {"layer=0": (ACTIVATION, ACTIVATION), "layer=1": (ACTIVATION, 0)}


def test_a_pass_that_is_not_watched_counts_once_the_graph_is_recompiled():
    with graphlog.capture("annotation") as run:
        recompute_sin(traced()).recompile()
    assert run.memory()["total"] == 2 * ACTIVATION


def test_two_steps_are_not_added_up():
    with graphlog.capture("annotation") as run:
        traced()
        traced(lambda weight, x: torch.autograd.grad((x @ weight).tanh().sum(), weight))
    answer = run.memory()
    assert [(graph["saved"], graph["counted"]) for graph in answer["graphs"]] == [
        (3 * ACTIVATION, True),
        (ACTIVATION, False),
    ]
