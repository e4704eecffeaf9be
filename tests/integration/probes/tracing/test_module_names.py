"""Modules have the paths, and compiles the names, that they have in the user's model."""

import functools
import gc
import weakref

import pytest
import torch
from torch import nn

import graphlog
import models
from graphlog.runtime.errors import GraphlogError
from support import named

SHARED = nn.Tanh()


def passes_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Block(nn.Module):
    def __init__(self, width=2, breaks=False):
        super().__init__()
        self.mlp, self.out, self.breaks = nn.Linear(2, width), nn.Linear(width, 2), breaks

    def forward(self, x):
        x = self.mlp(x).sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.out(x)


class Net(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.layers = nn.ModuleList(blocks)

    @passes_through
    def other(self, x):
        return x.cos()

    @passes_through
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def record(function, backend="eager"):
    with graphlog.capture() as run:
        (torch.compile(function, backend=backend) if backend else function)(
            torch.ones(2, requires_grad=True)
        )
    return run


def modules(run, **fields):
    return {e["module"] for e in run.events if "module" in e and fields.items() <= e.items()}


def test_paths_keep_their_prefix_after_a_graph_break():
    run = record(Net(Block(), Block(3, breaks=True)), "aot_eager")
    assert modules(run, purpose="joint") == {
        "layers.0.mlp",
        "layers.0.out",
        "layers.1.mlp",
        "layers.1.out",
    }
    assert [found for found in run.findings() if found["severity"] == "error"] == []


def test_a_model_in_a_variable_keeps_that_name_after_a_graph_break():
    student = Net(Block(breaks=True))
    run = record(lambda x: student(x))
    assert {path.partition(".layers")[0] for path in modules(run)} == {"student"}
    assert "student.layers.0.out" in modules(run)


@pytest.mark.parametrize("in_place", [True, False])
def test_blocks_that_are_compiled_by_themselves(in_place):
    model = Net(Block(), Block(), Block(3), Block())
    for index in range(3):  # the last block is left eager
        if in_place:
            model.layers[index].compile(backend="eager")
        else:
            model.layers[index] = torch.compile(model.layers[index], backend="eager")
    run = record(model, backend=None)
    assert modules(run, compile_id="0/0") == {"layers.0.mlp", "layers.0.out"}
    assert modules(run, compile_id="0/1") == {"layers.2.mlp", "layers.2.out"}
    started = named(run.events, "compile.started")
    assert [(e["function"], e["compiled_module"]) for e in started] == [
        ("Block.forward", f"layers.{n}") for n in (0, 2)
    ]
    assert [e.get("reusable_by") for e in started] == [["layers.1"], None]
    for query, compile_id in (("layers.0", "0/0"), ("layers.1", "0/0"), ("layers.2", "0/1")):
        nodes = run.why_data(query, graph=compile_id)["nodes"]
        calls = [node["events"][0] for node in nodes if node["events"][0]["op"] != "placeholder"]
        assert [call["target"].rpartition(".")[2] for call in calls] == ["linear", "sin", "linear"]
    assert "traced for layers.0 and has its paths and labels; it also serves layers.1 " in run.why(
        "layers.1.mlp"
    )
    with pytest.raises(GraphlogError, match="no node"):
        run.why("layers.3")


def test_modules_in_a_closure_in_a_global_and_under_two_names():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = layer = nn.Sigmoid()
            self.run = lambda x: layer(x)
            self.act = SHARED
            self.first = self.second = nn.ReLU()

        def forward(self, x):
            return self.second(SHARED(self.run(x)))

    assert modules(record(Model())) == {"a", "act", "second"}


@passes_through
def decorated(x):
    return x.sin()


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Net(Block()), f"{__name__}.Net.forward"),
        (lambda: Net().other, f"{__name__}.Net.other"),
        (lambda: nn.Sequential(nn.Tanh()), "torch.nn.modules.container.Sequential.forward"),
        (lambda: decorated, f"{__name__}.decorated"),
    ],
)
def test_a_compile_is_named_after_what_the_user_compiled(make, name):
    (started,) = named(record(make()).events, "compile.started")
    assert f"{started['function_module']}.{started['function']}" == name
    assert "compiled_module" not in started


def test_finding_the_model_runs_none_of_its_code_and_does_not_keep_it():
    class Touchy(Net):
        def named_modules(self, *args, **kwargs):
            raise AssertionError

        __len__ = __eq__ = named_modules
        __hash__ = object.__hash__

    model = Touchy(Block())
    model.layers[0].compile(backend="eager")
    assert "layers.0.mlp" in modules(record(model, backend=None))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_hugging_face_model_has_only_its_own_names():
    with graphlog.capture() as run:
        models.train_step("llama")
    assert [e["function"] for e in named(run.events, "compile.started")] == [
        "LlamaForCausalLM.forward"
    ]
    assert modules(run) <= dict(models._BUILDERS["llama"]().named_modules()).keys()
    rotations = named(run.events, "seq_nr.assigned", purpose="joint", target="aten.neg.default")
    assert {e["module"] for e in rotations if "role" not in e} == {
        f"model.layers.{n}.self_attn" for n in (0, 1)
    }
