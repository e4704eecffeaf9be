"""Users' own passes."""

import copy
import textwrap

import pytest
import torch
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from support import cli, named, python, write_log

aten = torch.ops.aten


def model(x):
    with annotate({"zone": "a"}):
        hidden = x.relu().neg()
    with annotate({"zone": "b"}):
        return hidden.exp() + x.relu()


def traced():
    with preserve_node_meta():
        return make_fx(model, record_stack_traces=True)(torch.ones(3))


def node_of(module, name):
    return next(node for node in module.graph.nodes if node.name == name)


def swap(module, name="neg", target=aten.abs.default):
    old = node_of(module, name)
    with module.graph.inserting_after(old):
        new = module.graph.call_function(target, old.args)
    old.replace_all_uses_with(new)
    module.graph.erase_node(old)
    return old, new


@pytest.fixture
def run():
    with graphlog.capture("passes") as run:
        yield run
    assert not named(run.events, "probe.failed")


def summary(run):
    return [(found["rule"], found["node"], found.get("pass")) for found in run.findings()]


def test_a_swap_without_meta_is_named_with_what_it_replaced(run):
    module = traced()
    with graphlog.watch_pass("use_abs", module):
        swap(module)
    assert summary(run) == [("lost-in-pass", "abs_default", "use_abs")]
    (found,) = run.findings()
    assert (found["severity"], found["owner"]["custom"]) == ("warning", {"zone": "a"})
    assert "takes the place of neg = aten.neg.default" in found["message"]
    assert f"made in swap at {__file__}" in found["message"]
    assert "erased       by use_abs, and replaced with abs_default" in run.why("neg")


def test_a_swap_that_copies_meta_is_clean(run):
    module = traced()
    with graphlog.watch_pass("use_abs", module.graph):
        old, new = swap(module)
        new.meta.update(old.meta)
    assert named(run.events, "node.added", node="abs_default")[0]["replaced"][0]["node"] == "neg"
    assert summary(run) == []


def test_rewiring_by_args_and_helper_nodes_are_followed(run):
    module = traced()
    with (
        graphlog.watch_pass("expand", module),
        module.graph.inserting_before(user := node_of(module, "exp")),
    ):
        doubled = module.graph.call_function(aten.mul.Tensor, (node_of(module, "relu"), 2))
        user.args = (module.graph.call_function(aten.div.Tensor, (doubled, -2)),)
        module.graph.eliminate_dead_code()
    replaced = {
        event["node"]: [r["node"] for r in event["replaced"]]
        for event in named(run.events, "node.added")
    }
    assert replaced == {"mul_tensor": ["neg"], "div_tensor": ["neg"]}
    assert [found["owner"]["custom"] for found in run.findings()] == [{"zone": "a"}] * 2


def test_a_fusion_across_labels_is_told_on_the_node_that_lost_its_own(run):
    module = traced()
    with (
        graphlog.watch_pass("fuse", module),
        module.graph.inserting_before(last := node_of(module, "exp")),
    ):
        fused = module.graph.call_function(aten.sigmoid.default, (node_of(module, "relu"),))
        last.replace_all_uses_with(fused, propagate_meta=True)
        module.graph.eliminate_dead_code()
    assert {e["node"]: e["reason"] for e in named(run.events, "node.erased")} == {
        "neg": "fused",
        "exp": "replaced",
    }
    assert summary(run) == [("merged-across-labels", "neg", "fuse")]


def test_a_node_that_stands_for_nothing_has_no_owner(run):
    module = traced()
    with (
        graphlog.watch_pass("assert", module),
        module.graph.inserting_before(node_of(module, "exp")),
    ):
        module.graph.call_function(aten._assert_async.default, (node_of(module, "neg"),))
    (found,) = run.findings()
    assert found["owner"] is None
    assert "what it replaces is unknown" in found["message"]


def test_a_loss_that_a_later_pass_mends_or_erases_is_no_finding(run):
    module = traced()
    with graphlog.watch_pass("careless", module):
        (old, new), (_, doomed) = swap(module), swap(module, "exp", aten.sin.default)
    with graphlog.watch_pass("careful", module):
        new.meta.update(old.meta)
        doomed.replace_all_uses_with(new)
        module.graph.erase_node(doomed)
    assert len([event for event in run.events if "lost" in event]) == 2
    assert summary(run) == []


def test_the_first_pass_keeps_the_blame(run):
    module = traced()
    with graphlog.watch_pass("careless", module):
        swap(module)
    with graphlog.watch_pass("faithful", module):
        old, new = swap(module, "abs_default", aten.sin.default)
        new.meta.update(old.meta)
    assert summary(run) == [("lost-in-pass", "sin_default", "careless")]


def test_a_change_between_passes_is_blamed_on_neither(run):
    module = traced()
    with graphlog.watch_pass("first", module):
        pass
    swap(module)
    with graphlog.watch_pass("second", module):
        pass
    assert summary(run) == [("lost-in-pass", "abs_default", "unknown")]


def test_labels_changed_in_place_are_seen_once_a_node(run):
    module = traced()
    with graphlog.watch_pass("relabel", module):
        node_of(module, "exp").meta["custom"] = labels = {"zone": "b"}  # equal, so no change
    assert not named(run.events, "meta.changed")
    with graphlog.watch_pass("relabel", module):
        labels["zone"] = "c"
    traced()
    with graphlog.watch_pass("strip", module):
        del node_of(module, "exp").meta["custom"]
    assert [event["before"]["custom"] for event in named(run.events, "meta.changed")] == [
        {"zone": "b"},
        {"zone": "c"},
    ]
    assert summary(run) == [("lost-in-pass", "exp", "strip")]


def test_a_users_own_merge_is_a_merge(run):
    module = traced()
    with graphlog.watch_pass("dedupe", module):
        node_of(module, "relu_1").replace_all_uses_with(node_of(module, "relu"))
        module.graph.eliminate_dead_code()
    assert summary(run) == [("merged-across-labels", "relu_1", "dedupe")]


def test_the_decorator_follows_a_copy_that_is_returned(run):
    @graphlog.watch_pass
    def on_a_copy(module):
        swap(result := copy.deepcopy(module))
        return result

    original = traced()
    assert on_a_copy(original) is not original
    assert summary(run) == [("lost-in-pass", "abs_default", "on_a_copy")]
    assert run.findings()[0]["owner"]["custom"] == {"zone": "a"}


@pytest.mark.parametrize("rebuild", ["split", "transform"])
def test_a_rebuilt_graph_is_linked_to_the_original(run, rebuild):
    @graphlog.watch_pass("rebuild")
    def rebuilt(module):
        if rebuild == "split":
            return split_module(
                module, module, lambda node: int(node.meta["custom"]["zone"] == "b")
            )
        return torch.fx.Transformer(module).transform()

    rebuilt(traced())
    assert {e["from_node"] for e in named(run.events, "node.copied")} == {
        "relu",
        "neg",
        "exp",
        "relu_1",
        "add",
    }
    assert summary(run) == []


def test_a_retrace_that_drops_labels_is_named(run):
    module = traced()
    with graphlog.watch_pass("retrace", module):
        make_fx(module)(torch.ones(3))
    assert {(found["pass"], found["owner"]["custom"]["zone"]) for found in run.findings()} == {
        ("retrace", "a"),
        ("retrace", "b"),
    }


@pytest.mark.parametrize("hooks", [True, False])
def test_a_users_forward_to_backward_copy_is_judged_by_the_true_owner(run, hooks):
    def step(x):
        with annotate({"zone": "a"}):
            hidden = x.sin()
        with annotate({"zone": "b"}):
            loss = hidden.cosh().sum()
        if hooks:
            setup_stacktrace_preservation_hooks([loss.grad_fn])
        return torch.autograd.grad(loss, x)

    with preserve_node_meta():
        module = make_fx(step)(torch.ones(3, requires_grad=True))
    assert "no-copy-step" in {found["rule"] for found in run.findings()}
    with graphlog.watch_pass("my_copy", module):
        donors = {}
        for node in module.graph.nodes:
            if node.op == "call_function":
                donor = donors.setdefault(node.meta["seq_nr"], node)
                node.meta["custom"] = node.meta.get("custom") or donor.meta.get("custom", {})
    expected = [] if hooks else [("wrong-copy", name, "my_copy") for name in ("cos", "mul_1")]
    assert summary(run) == expected


def test_a_pass_that_raises_is_recorded_and_its_error_goes_on(run):
    module = traced()
    with pytest.raises(KeyError, match="boom"), graphlog.watch_pass("fragile", module):
        swap(module)
        raise KeyError("boom")
    assert "boom" in named(run.events, "pass.ran")[-1]["error"]
    assert summary(run) == [("lost-in-pass", "abs_default", "fragile")]


def test_a_label_is_never_compared_or_printed(run):
    class Touchy:
        def __eq__(self, other):
            raise AssertionError("compared")

        __repr__ = __hash__ = __bool__ = __eq__

    module = traced()
    for _ in range(2):
        with graphlog.watch_pass("tag", module):
            node_of(module, "exp").meta["custom"] = {
                "zone": "b",
                "object": Touchy(),
                "tensor": torch.ones(3),
            }
    assert len(named(run.events, "meta.changed")) == 1


def test_a_graph_that_was_never_traced_can_be_checked(run, tmp_path):
    graph = torch.fx.Graph()
    node = graph.call_function(torch.relu, (graph.placeholder("x"),))
    node.meta["custom"] = {"zone": "a"}
    graph.output(node)
    with graphlog.watch_pass("strip", graph):
        node.meta.clear()
    done = cli("check", write_log(tmp_path / "log.jsonl", run.events), "--allow-partial")
    assert done.returncode == 0
    assert "strip took the label of relu" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.fx.Graph(),), "name of the pass first"),
        (("name", 3), "not int"),
        ((dict,), "dict.__call__"),
    ],
)
def test_a_wrong_call_says_what_is_wanted(arguments, message):
    with pytest.raises(TypeError, match=message):
        graphlog.watch_pass(*arguments)


def test_off_it_imports_no_dependency(tmp_path):
    source = """
        import sys, graphlog
        with graphlog.watch_pass("block"):
            print(graphlog.watch_pass(lambda x: x + 1)(1))
        print(sorted({"torch", "structlog", "msgspec", "opentelemetry", "graphlog.probes"} & set(sys.modules)))
    """
    assert python(tmp_path, "-c", textwrap.dedent(source)).stdout.split() == ["2", "[]"]
