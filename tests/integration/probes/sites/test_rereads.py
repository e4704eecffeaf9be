"""A graph is judged by what it ends up with, whoever changed it and whenever."""

import contextlib
import gc
import importlib.util
import json
import sys

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
import programs
import titan
from graphlog.logs.run import Run
from programs import param
from support import cli, named, write_log

aten = torch.ops.aten
needs_torchtitan = pytest.mark.skipif(
    not (
        importlib.util.find_spec("torchtitan") and hasattr(torch.compiler, "_patch_engine_backward")
    ),
    reason="needs torchtitan, and a torch on which its tracer runs",
)


def problems(run):
    return {
        f["node"]: (f["severity"], f["rule"]) for f in run.findings() if f["severity"] != "note"
    }


def labels(module):
    return {node.name: node.meta.get("custom") for node in module.graph.nodes}


def node_of(module, name):
    return next(node for node in module.graph.nodes if node.name == name)


def whole_step(hooks=True):
    def step(x):
        with annotate({"part": "body"}):
            hidden = x.sin() + x.exp()
        with annotate({"part": "head"}):
            loss = hidden.tanh().sum()
        if hooks:
            setup_stacktrace_preservation_hooks([loss.grad_fn])
        return torch.autograd.grad(loss, x)

    # Without the stack traces of anomaly mode, the hooks of torch 2.10 mark most nodes as gradient
    # accumulation.
    with (
        preserve_node_meta(),
        torch.autograd.set_detect_anomaly(programs.TORCH < (2, 13), check_nan=False),
    ):
        return make_fx(step)(param(3))


def copy_by_number(module):
    donors = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and not node.meta.get("is_gradient_acc"):
            donor = donors.setdefault(node.meta["seq_nr"], node)
            node.meta["custom"] = {**donor.meta.get("custom", {}), **node.meta.get("custom", {})}
    return module


MOMENTS = {
    "recompiled": lambda module: module.recompile(),
    "called": lambda module: module(torch.ones(3)),
    "next_trace": lambda module: make_fx(lambda x: x + 1)(torch.ones(1)),
    "final": lambda module: None,
}


@pytest.mark.parametrize("reason", MOMENTS)
def test_a_right_copy_step_of_the_users_is_seen(reason):
    with graphlog.capture() as run:
        MOMENTS[reason](module := copy_by_number(whole_step()))
    assert named(run.events, "graph.reread")[0]["reason"] == reason
    assert (
        named(run.events, "node.updated", node="cos")[0]["custom"]
        == labels(module)["cos"]
        == {"part": "body"}
    )
    assert (problems(run), run.caveats) == ({}, [])
    assert 'has          {part="body"}' in run.why("cos")


def test_a_graph_that_is_freed_is_read_first():
    with graphlog.capture() as run:
        copy_by_number(whole_step())
        gc.collect()
    assert [event["reason"] for event in named(run.events, "graph.reread")] == ["freed"]
    assert problems(run) == {}


def test_a_change_long_after_the_trace_replaces_the_earlier_findings():
    with graphlog.capture() as run:
        module = whole_step()
        make_fx(lambda x: x + 1)(torch.ones(1))
        assert problems(run)["cos"] == ("error", "no-copy-step")
        node_of(copy_by_number(module), "cos").meta["custom"] = {"part": "head"}
    assert problems(run) == {"cos": ("error", "wrong-copy")}


@pytest.mark.parametrize("artifact", ["annotation", "passes"])
@pytest.mark.parametrize("is_watched", [False, True])
def test_watch_pass_only_adds_a_name(artifact, is_watched):
    with graphlog.capture(artifact) as run:
        module = whole_step(hooks=False)
        with graphlog.watch_pass("mine", module) if is_watched else contextlib.nullcontext():
            copy_by_number(module)
            for node in module.graph.nodes:
                node.meta.setdefault("custom", {})["bucket"] = 1
    # Its name depends on torch.
    (saved,) = {"detach_3", "alias_3"} & {node.name for node in module.graph.nodes}
    wrong = dict.fromkeys((saved, "mul", "cos", "mul_1"), ("error", "wrong-copy"))
    assert problems(run) == wrong | {"add_1": ("error", "labelled-accumulation")}
    named_passes = {found.get("pass") for found in run.findings() if found["severity"] == "error"}
    assert named_passes == {"mine" if is_watched and artifact == "passes" else None}


def test_relabelling_code_as_a_whole_is_no_wrong_copy():
    with graphlog.capture() as run:
        module = copy_by_number(whole_step())
        for node in module.graph.nodes:
            if node.meta.get("custom") == {"part": "body"}:
                node.meta["custom"] = {"part": "trunk"}
        graphlog.repair(module)
    assert labels(module)["cos"] == {"part": "trunk"}
    assert set(problems(run).values()) == {("warning", "swapped-in-pass")}


def test_nodes_that_are_replaced_and_removed():
    with graphlog.capture() as run:
        with preserve_node_meta(), annotate({"part": "all"}):
            module = make_fx(lambda x: x.sin().cos())(torch.ones(1))
        with module.graph.inserting_after(old := node_of(module, "sin")):
            old.replace_all_uses_with(module.graph.call_function(aten.abs.default, old.args))
        module.graph.erase_node(old)
    assert problems(run) == {"abs_default": ("warning", "lost-in-pass")}
    assert "in place of sin" in run.why("abs_default")
    assert "erased" in run.why("sin")


def test_label_counts_what_the_graph_ends_up_with(tmp_path):
    with graphlog.capture() as run:
        module = copy_by_number(whole_step())
    history = json.loads(
        cli("label", "part", write_log(tmp_path / "log.jsonl", run.events), "--json").stdout
    )
    assert history["stages"][0]["labelled"] == sum(map(bool, labels(module).values()))
    assert history["dropped"] == []


def test_a_log_that_ends_before_the_graph_is_read_again_only_warns(tmp_path):
    with graphlog.capture() as run:
        whole_step()
    log = write_log(
        tmp_path / "log.jsonl", [event for event in run.events if event["event"] != "graph.reread"]
    )
    findings = json.loads(cli("check", log, "--json").stdout)["findings"]
    assert {found["severity"] for found in findings} == {"warning", "note"}


def test_a_joint_graph_that_the_user_relabels():
    def partition(joint, inputs, **options):
        node_of(joint, "cos").meta["custom"] = {"part": "head"}
        node_of(joint, "new_empty_strided").meta["custom"] = {"part": "head"}
        return default_partition(joint, inputs, **options)

    def model(x):
        with annotate({"part": "body"}):
            x = x.sin()
        with annotate({"part": "head"}):
            x[0] = 0
        return x

    with graphlog.capture() as run:
        torch.compile(
            model, backend=aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=partition)
        )(param(2))
    found = problems(run)
    assert found["cos"] == ("error", "wrong-copy")
    assert "new_empty_strided" not in found
    assert ("error", "orphan-backward") in found.values()


@pytest.mark.parametrize("through", ["its code", "an Interpreter"])
def test_a_retrace(through):
    with graphlog.capture() as run:
        module = copy_by_number(whole_step())
        with preserve_node_meta():
            make_fx(module if through == "its code" else torch.fx.Interpreter(module).run)(
                torch.ones(3)
            )
    found = problems(run)
    if through == "an Interpreter":
        assert found == {}
    else:
        assert (
            {found["sin"], found["cos"]} == set(found.values()) == {("warning", "lost-in-retrace")}
        )


def test_only_the_first_call_of_a_graph_runs_our_code_and_dynamo_never_meets_it():
    def dynamos_graphs(recording):
        torch.compiler.reset()
        graphs = []
        with recording:
            module = make_fx(lambda x: x.sin())(torch.ones(1))
            torch.compile(lambda x: module(x), backend=lambda gm, _: graphs.append(gm.code) or gm)(
                torch.ones(1)
            )
        return graphs

    assert dynamos_graphs(graphlog.capture()) == dynamos_graphs(contextlib.nullcontext()) != []
    files = set()
    with graphlog.capture():
        module = whole_step()
        module(torch.ones(3))
        sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
        try:
            module(torch.ones(3))
        finally:
            sys.setprofile(None)
    assert files
    assert [file for file in files if file.startswith(graphlog.__path__[0])] == []


def test_dynamos_graph_is_logged_as_the_backend_gets_it():
    def model(x, n):
        q = x.sin()
        q = q.cos()
        torch._check(n.item() > 0)
        return q.relu() * x.shape[0]

    handed = {}

    def backend(module, inputs):
        handed.update(
            {node.name: [each.name for each in node.all_input_nodes] for node in module.graph.nodes}
        )
        return module

    with graphlog.capture() as run:
        torch.compile(model, backend=backend, dynamic=True, fullgraph=True)(
            torch.ones(3), torch.tensor(2)
        )
    nodes = [
        node
        for compile in Run.of_events(run.events).compiles()
        for node in compile.nodes()
        if not node.is_dead
    ]
    assert {
        n.name: [each.name for each in n.inputs] for n in nodes if n.graph.purpose == "dynamo"
    } == handed
    assert "renamed      from cos to q_1" in run.why("q_1")


def test_a_repaired_whole_step_has_no_finding_left():
    with graphlog.capture() as run:
        graphlog.repair(programs.whole_step())
    assert problems(run) == {}


@needs_torchtitan
@pytest.mark.parametrize("labelled", [True, False])
def test_torchtitans_right_graph_is_quiet_and_repair_leaves_it_alone(labelled):
    with graphlog.capture() as run, graphlog.repairing():
        titan.trace(labelled=labelled)
    assert {found["rule"] for found in run.findings()} == {"gradient-accumulation"}
    assert run.caveats == []


@needs_torchtitan
@pytest.mark.parametrize("fault", ["no copy step", "in_place", "labelled_loss"])
def test_torchtitans_wrong_graph_is_found_and_repaired(monkeypatch, fault):
    options = {} if fault == "no copy step" else {fault: True}
    if not options:
        monkeypatch.setattr(
            titan.load_tracer(), "_copy_fwd_metadata_to_bw_nodes", lambda module: None
        )
    copy_step = titan.load_tracer()._copy_fwd_metadata_to_bw_nodes
    with graphlog.capture() as run:
        plain = labels(titan.trace(**options))
    with graphlog.repairing():
        repaired = labels(titan.trace(**options))
    assert titan.load_tracer()._copy_fwd_metadata_to_bw_nodes is copy_step

    found = {f["node"]: f for f in run.findings() if f["severity"] == "error"}
    assert found.keys() == {name for name in plain if plain[name] != repaired[name]}
    assert all(repaired[name] == (f["owner"] and f["owner"]["custom"]) for name, f in found.items())
    rule, node, right = {
        "no copy step": ("no-copy-step", "tanh_backward", {"module_fqn": "1"}),
        "in_place": ("orphan-backward", "new_empty_strided", {"module_fqn": "1"}),
        "labelled_loss": ("labelled-accumulation", "add_2", None),
    }[fault]
    assert ({f["rule"] for f in found.values()}, node in found, repaired[node]) == (
        {rule},
        True,
        right,
    )
