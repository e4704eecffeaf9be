"""`check` finds exactly the wrong nodes, with their owners, and repair leaves none."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._higher_order_ops import map as map_over
from torch._higher_order_ops import scan
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils.checkpoint import checkpoint

import graphlog
import models
import programs
import regions
from programs import param, step
from support import named


def errors(run):
    return {f["node"]: f for f in run.findings() if f["severity"] == "error"}


def assert_found_and_repaired(blocks):
    with graphlog.capture() as run:
        plain = regions.Compiled(blocks)
    found = errors(run)
    assert set(found) == plain.mislabelled | plain.untagged
    assert {name: f["owner"]["custom"] for name, f in found.items()} == {
        name: plain.right[name] for name in found
    }

    with graphlog.capture() as run, graphlog.repairing():
        repaired = regions.Compiled(blocks)
    assert repaired.mislabelled == set()
    assert set(errors(run)) == plain.untagged  # repair leaves partitioner_tag alone
    assert repaired.numbers == plain.numbers
    assert all(map(torch.equal, repaired.results, plain.results))
    return found, named(run.events, "meta.repaired")


@pytest.mark.parametrize("block", regions.WRONG)
def test_a_wrong_program(block):
    found, _ = assert_found_and_repaired([block])
    assert found


@pytest.mark.parametrize("block", regions.RIGHT)
def test_a_right_program_has_no_error_and_is_not_changed(block):
    assert assert_found_and_repaired([block]) == ({}, [])


@settings(max_examples=15)
@given(st.lists(st.sampled_from(regions.RIGHT + regions.WRONG), min_size=2, max_size=5))
@pytest.mark.release
def test_random_compositions(blocks):
    assert_found_and_repaired(blocks)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("block", regions.RIGHT + regions.WRONG)
def test_whole_step_traces(block, mode):
    program = regions.compose([regions.views, block, regions.shared_input])
    with graphlog.capture() as run, preserve_node_meta():
        traced = make_fx(
            lambda *inputs: torch.autograd.grad(program(*inputs).sum(), inputs), tracing_mode=mode
        )
        graph = traced(param(4, 4), param(4, 4))
        right = {
            n: labels
            for n, labels in regions.right_labels(graph.graph).items()
            if "aten" in str(n.target)
        }
        found = errors(run)
        assert {
            n.name: found[n.name]["owner"]["custom"] if n.name in found else {} for n in right
        } == {n.name: labels for n, labels in right.items()}
        graphlog.repair(graph)
    assert {n.name: n.meta.get("custom", {}) for n in right} == {
        n.name: labels for n, labels in right.items()
    }
    assert errors(run) == {}


@pytest.mark.parametrize("block", regions.RIGHT + regions.WRONG)
def test_a_pre_dispatch_trace_has_the_same_owners(block):
    def owners(**options):
        program, first = regions.compose([regions.views, block]), torch.autograd._get_sequence_nr()
        with graphlog.capture() as run, preserve_node_meta():
            make_fx(
                lambda *ins: torch.autograd.grad(program(*ins).sum(), ins, allow_unused=True),
                **options,
            )(param(4, 4), param(4, 4))
        backward = named(run.events, "seq_nr.assigned", role="backward")
        return {(e["grad_fn"], e["grad_fn_seq_nr"] - first): e["owner"] for e in backward}

    assert owners(pre_dispatch=True) == owners() != {}


def owner_of(run, target):
    (event,) = [
        e
        for e in run.events
        if "joint" in e and target in e.get("target", "") and not e.get("dead")
    ]
    return event["owner"]


def test_each_link_of_a_stale_chain_belongs_to_its_own_maker():
    def model(x):
        x = x.clone()
        with annotate({"by": "slicer"}):
            rows = x[:2]
        with annotate({"by": "selector"}):
            row = rows[1]
        x.exp_()
        with annotate({"by": "user"}):
            return F.softplus(row)

    with graphlog.capture() as run:
        step(model, param(3, 3))
    owners = [
        owner_of(run, f"{op}_backward")["custom"]["by"] for op in ("slice", "select", "softplus")
    ]
    assert owners == ["slicer", "selector", "user"]


@pytest.mark.parametrize("mutate", [False, True])
def test_the_same_view_taken_twice_is_not_a_rebuilt_one(mutate):
    def model(x):
        x = x.clone()
        with annotate({"by": "first"}):
            first = x[0]
        if mutate:
            x.exp_()
        with annotate({"by": "second"}):
            second = x[0].sin()
        return second * torch.ones(3).mul_(2) * (first > 0)

    with graphlog.capture() as run:
        step(model, param(3, 3))
    assert owner_of(run, "select_backward")["custom"] == {"by": "second"}


@pytest.mark.parametrize("mutated", [False, True])
def test_a_view_of_a_python_number_is_passed_over(mutated):
    def model(x):
        x = x.clone().exp_() if mutated else x
        return torch.autograd.grad((x * 1j).abs().sum(), x, create_graph=True)

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(model)(torch.ones(2, dtype=torch.cfloat, requires_grad=True))
    assert named(run.events, "seq_nr.assigned", target="aten._conj.default")
    assert run.events[-1]["dropped"] == 0


def test_an_op_that_changes_a_list_of_views_has_its_owner():
    def model(x):
        x = x.clone()
        rows = [x[0], x[1]]
        with annotate({"by": "foreach"}):
            torch._foreach_exp_(rows)
        return x.sum()

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(lambda x: torch.autograd.grad(model(x), x))(param(2, 2))
    products = named(run.events, "seq_nr.assigned", role="backward", target="aten.mul.Tensor")
    assert [e["owner"]["custom"] for e in products] == [{"by": "foreach"}] * 2
    assert run.events[-1]["dropped"] == 0


def test_without_labels_the_owner_is_a_module_and_a_line():
    with graphlog.capture() as run:
        step(programs.Patched(), param(3, 2), param(2))
    (line,) = named(run.events, "source.seen", text="hidden[:1] = patch.tanh()", purpose="joint")
    owner = {
        "custom": {},
        "module": "layers.0",
        "module_class": "Patcher",
        "file": programs.__file__,
    }
    assert errors(run)
    assert all(found["owner"] == owner | {"line": line["line"]} for found in errors(run).values())


def test_a_whole_step_has_modules_although_make_fx_keeps_none():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh()))
    with graphlog.capture() as run, preserve_node_meta():
        graph = make_fx(lambda x: torch.autograd.grad(model(x).sum(), x))(param(1, 2))
    assert {name: errors(run)[name]["owner"]["module"] for name in ("tanh_backward", "mm")} == {
        "tanh_backward": "1.0",
        "mm": "0",
    }
    graphlog.repair(graph)
    (node,) = graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten.tanh_backward.default
    )
    assert list(node.meta["fwd_nn_module_stack"].values())[-1] == (
        "1.0",
        "torch.nn.modules.activation.Tanh",
    )


def whole_step(loss_of, *inputs):
    def train(*inputs):
        loss_of(*inputs).sum().backward()
        return [tensor.grad for tensor in inputs]

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(train)(*inputs)
    return run


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_in_a_whole_step_keeps_the_inner_module_and_line(reentrant):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Sigmoid(), programs.Patcher())

        def forward(self, x):
            return checkpoint(
                lambda t: self.block[1](self.block[0](t) * 2, t[0]), x, use_reentrant=reentrant
            )

    found = errors(whole_step(Net(), param(2, 2)))["tanh_backward"]
    assert (found["owner"]["module"], found["text"]) == ("block.1", "hidden[:1] = patch.tanh()")


def test_two_models_in_one_step_do_not_share_paths():
    first, second = nn.Sequential(nn.Tanh()), nn.Sequential(nn.Sigmoid())
    found = errors(whole_step(lambda x: second(first(x)), param(2)))
    assert [found[f"{op}_backward"]["owner"]["module"] for op in ("tanh", "sigmoid")] == [
        "0",
        "Sequential#2.0",
    ]


def test_a_hook_on_a_leaf_is_not_confused_with_adding_to_its_grad():
    x = param(2)
    x.grad = torch.ones(2)
    x.register_hook(lambda grad: grad.abs())
    events = whole_step(torch.sin, x).events
    assert [
        named(events, "seq_nr.assigned", node=name)[0]["role"] for name in ("abs_1", "add_")
    ] == [
        "backward",
        "accumulation",
    ]


SHARING = {
    "one op reads it twice": lambda h: h * h,
    "two ops read it": lambda h: h.cos() * h.tanh(),
    "it is an output and an input": lambda h: (h, h.cos()),
    "one of two results is read twice": lambda h: (lambda a, b: a.cos() * a.exp() * b)(*h.unbind()),
    "one use is broadcast": lambda h: h.cos().sum() + (h * torch.ones(3, 2, 2)).sum(),
}


@pytest.mark.parametrize("shape", SHARING)
def test_accumulation_is_known_however_a_tensor_is_shared(shape):
    with graphlog.capture() as run:
        torch.compile(lambda x: SHARING[shape](x.sin()), backend="aot_eager")(param(2, 2))
    (tagged,) = named(run.events, "gradient_acc.tagged")
    assert [e["node"] for e in named(run.events, "seq_nr.assigned", role="accumulation")] == [
        tagged["node"]
    ]
    assert errors(run) == {}


def _body(t):
    with annotate({"in": "body"}):
        return t.tanh()


_region = torch.compiler.nested_compile_region(lambda t: _body(t))
CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() > 0, _body, lambda t: t * 2, (x,)),
    "cond in cond": lambda x: torch.cond(x.sum() > 0, CONTROL_FLOW["cond"], lambda t: t * 3, (x,)),
    "scan": lambda x: scan(lambda carry, row: (_body(carry + row), row.clone()), x[0].clone(), x)[
        0
    ],
    "map": lambda x: map_over(_body, x),
    "nested region": lambda x: _region(_region(x)),
    "checkpoint": lambda x: checkpoint(_body, x, use_reentrant=False),
}


@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_inside_control_flow(kind):
    def model(x):
        with annotate({"around": 1}):
            return CONTROL_FLOW[kind](x)

    with graphlog.capture() as run, graphlog.repairing():
        step(model, param(2, 2))
    last = [e for e in run.events if "joint" in e and "tanh_backward" in e.get("target", "")][-1]
    assert last["owner"]["custom"] == last["custom"] == {"around": 1, "in": "body"}
    assert errors(run) == {}


def test_a_second_derivative_belongs_to_the_same_forward():
    def train(x):
        with annotate({"part": "wave"}):
            y = x.sin()
        (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        with annotate({"part": "penalty"}):
            penalty = grad.pow(3).sum()
        return torch.autograd.grad(penalty, x)

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(train)(param(3))
    assert named(run.events, "seq_nr.assigned", grad_fn="CosBackward0")[0]["owner"]["custom"] == {
        "part": "wave"
    }
    assert named(run.events, "seq_nr.assigned", grad_fn="PowBackward0")[0]["owner"]["custom"] == {
        "part": "penalty"
    }


def test_a_gradient_that_the_forward_asks_for_is_no_error():
    with graphlog.capture() as run:
        step(lambda x: torch.func.grad(lambda t: t.sin().sum())(x), param(3))
    assert named(run.events, "seq_nr.assigned", role="inner_backward")
    assert errors(run) == {}


def test_a_forward_that_ran_before_the_trace_has_an_unknown_owner():
    x = param(3)
    loss = x.sin().sum()
    with graphlog.capture() as run, preserve_node_meta():
        graph = make_fx(lambda: torch.autograd.grad(loss, x))()
    assert [f["owner"] for f in run.findings() if f["node"] == "cos"] == [None]
    assert graphlog.repair(graph) == []


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert", "resnet"])
@pytest.mark.release
def test_correct_models_have_no_error_and_need_no_repair(name, checkpointing):
    with graphlog.capture() as run, graphlog.repairing():
        models.train_step(name, checkpointing)
    backward = named(run.events, "seq_nr.assigned", role="backward")
    assert len(backward) > 30
    assert all("owner" in event for event in backward)
    assert bool(named(run.events, "graph.started", purpose="dynamo_subgraph")) == checkpointing
    assert {f["rule"] for f in run.findings()} <= {"gradient-accumulation"}
    assert named(run.events, "meta.repaired") == []


def test_blooms_gelu_is_found():
    with graphlog.capture() as run:
        models.train_step("bloom")
    assert {(f["rule"], f["owner"]["module"]) for f in errors(run).values()} == {
        ("untagged-backward", f"transformer.h.{layer}.mlp.gelu_impl") for layer in (0, 1)
    }
