"""From Dynamo through AOTAutograd, the partitioner and export, against the graphs that PyTorch
really made.
"""

import gc
import sys
import weakref

import jsonschema
import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils.checkpoint import checkpoint

import graphlog
from graphlog.analysis.stages import label_coverage
from graphlog.format.schema import json_schema
from graphlog.logs.run import Run
from support import ROOT, cli, named, write_log


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def train(model, *inputs):
    """Returns the forward and backward graphs that the partitioner handed on."""
    modules = []

    def keep(module, inputs):
        modules.append(module)
        return module

    options = {
        "partition_fn": min_cut_rematerialization_partition,
        "keep_inference_input_mutations": True,
    }
    backend = aot_autograd(fw_compiler=keep, bw_compiler=keep, **options)
    result = torch.compile(model, backend=backend, fullgraph=True)(*inputs).sum()
    if result.requires_grad:
        result.backward()
    return modules


def about_passes(run):
    assert not named(run.events, "probe.failed")
    return [found for found in run.findings() if "pass" in found]


def two_stages(x):
    with annotate({"stage": 0}):
        first = x.sinh() + 1
    with annotate({"stage": 1}):
        return first * x.cosh()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        with annotate({"part": "mix"}):
            mixed = checkpoint(self.linear, self.norm(x), use_reentrant=False)
        with annotate({"part": "gate"}):
            return torch.cond(mixed.sum() > 0, torch.sin, torch.cos, (mixed,))


@pytest.fixture(scope="module")
def block():
    with graphlog.capture("passes") as run:
        modules = train(Block(), leaf(2, 4))
    return run, modules


def test_the_log_has_the_partitioned_graphs_as_they_are(block):
    run, modules = block
    for purpose, module in zip(("forward", "backward"), modules, strict=True):
        real = {
            n.name: n.meta.get("custom", {}).get("part")
            for n in module.graph.nodes
            if n.op == "call_function"
        }
        copies = [
            e
            for e in run.events
            if e.get("purpose") == purpose and e["event"] in ("node.copied", "node.added")
        ]
        assert {e["node"]: e.get("custom", {}).get("part") for e in copies} == real
        assert len(real) > 5


def test_label_coverage_counts_subgraphs_too(block):
    run, (forward, _) = block
    stages = [
        stage for each in Run.of_events(run.events).compiles() for stage in label_coverage(each)
    ]
    assert [stage.name for stage in stages] == [
        "dynamo",
        "joint",
        "partition (forward)",
        "partition (backward)",
    ]
    graphs = [m.graph for m in forward.modules() if isinstance(m, torch.fx.GraphModule)]
    parts = [
        n.meta.get("custom", {}).get("part")
        for g in graphs
        for n in g.nodes
        if n.op == "call_function"
    ]
    assert len(graphs) > 1
    assert stages[2].total == len(parts)
    assert stages[2].labelled == {
        "part": {'"mix"': parts.count("mix"), '"gate"': parts.count("gate")}
    }


def test_the_events_fit_the_schema(block):
    validator = jsonschema.Draft202012Validator(json_schema())
    events = {(e["event"], *e): e for e in block[0].events if e["artifact"] == "passes"}
    assert len(events) > 4
    for event in events.values():
        validator.validate(event)


def test_a_model_that_keeps_its_labels_has_no_finding_about_a_pass(block):
    assert [found for found in about_passes(block[0]) if found["severity"] != "note"] == []


def test_a_merge_across_labels_shows_both():
    with graphlog.capture("passes") as run:
        _, backward = train(two_stages, leaf(4))
    found = {found["node"]: found for found in about_passes(run)}
    assert set(found) == {"sinh_1", "cosh_1"}
    assert not set(found) & {node.name for node in backward.graph.nodes}
    merged = found["sinh_1"]  # the derivative of stage 1's cosh
    assert (merged["rule"], merged["severity"]) == ("merged-across-labels", "warning")
    assert (merged["pass"], merged["owner"]["custom"]) == ("partitioner.fx_graph_cse", {"stage": 1})
    assert "sinh_1 ({stage=1}" in merged["message"]
    assert "into sinh = aten.sinh.default ({stage=0}" in merged["message"]
    assert "merged       by partitioner.fx_graph_cse into sinh" in run.why("sinh_1")


def test_a_merge_within_one_label_is_recorded_and_is_no_finding():
    def model(x):
        with annotate({"stage": 0}):
            return x.sinh().neg() * x.sinh().neg() + 1

    with graphlog.capture("passes") as run:
        train(model, leaf(4))
    merges = {event["node"]: event["into"]["node"] for event in named(run.events, "node.merged")}
    assert {"sinh_1": "sinh", "neg_1": "neg"}.items() <= merges.items()
    assert about_passes(run) == []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("part", [slice(None), slice(1, 3)])
def test_the_write_back_stands_for_the_mutation(training, part):
    seen = torch.zeros(4)

    def model(x):
        with annotate({"job": "count"}):
            (seen if part.start is None else seen[part]).mul_(2)
        with annotate({"job": "main"}):
            return x.tanh()

    with graphlog.capture("passes") as run:
        forward = train(model, torch.ones(4, requires_grad=training))[0]
    bare = {
        n.name
        for n in forward.graph.nodes
        if n.op == "call_function" and "job" not in n.meta.get("custom", {})
    }
    found = about_passes(run)
    assert "copy_" in bare
    assert {each["node"] for each in found} == bare
    for each in found:
        assert (each["pass"], each["severity"]) == ("input_write_back", "warning")
        assert each["owner"]["custom"] == {"job": "count"}
        assert "was traced from mul_" in each["message"]
        assert ".mul_(2)" in each["text"]


class Scaled(nn.Module):
    def forward(self, x):
        with annotate({"job": "range"}), torch.no_grad():
            spread = x.neg().amin()
        with annotate({"job": "act"}):
            return nn.functional.hardswish(x) * spread


def test_run_decompositions_is_named_for_the_ops_under_no_grad(tmp_path):
    with graphlog.capture("passes") as run:
        with preserve_node_meta():
            program = torch.export.export(Scaled(), (torch.ones(2, 4),))
        graph = program.run_decompositions().graph
    bare = {
        n.name
        for n in graph.nodes
        if n.op == "call_function" and "job" not in n.meta.get("custom", {})
    }
    found = about_passes(run)
    assert {each["node"] for each in found} == bare >= {"neg", "amin"}
    for each in found:
        assert (each["pass"], each["owner"]["custom"]) == ("run_decompositions", {"job": "range"})
        assert each["text"] == "spread = x.neg().amin()"
    story = cli(
        "why", "neg", write_log(tmp_path / "log.jsonl", run.events), "--graph", found[0]["graph"]
    ).stdout
    assert "comes from   neg in export-" in story
    assert "code         spread = x.neg().amin()" in story
    assert "comes from   hardswish in export-" in run.why("div")


def test_a_backend_that_edits_the_graph_is_named():
    def forgetful(module, inputs):
        del module.graph.find_nodes(op="call_method", target="cosh")[0].meta["custom"]
        return module

    with graphlog.capture("passes") as run:
        torch.compile(two_stages, backend=forgetful)(torch.ones(4))
    (found,) = about_passes(run)
    assert (found["node"], found["pass"], found["owner"]["custom"]) == (
        "cosh",
        "backend",
        {"stage": 1},
    )
    assert "running forgetful" in found["message"]


def test_lineage_crosses_dynamos_renaming():
    with graphlog.capture("passes") as run:
        train(two_stages, leaf(4))
    story = run.why("add")
    assert "in dynamo-" in story.partition("comes from")[2]
    assert "operator.add, traced: {stage=0}" in story
    assert "becomes      add in forward-" in story


def test_graphs_metadata_and_gradients_are_the_same_on_and_off():
    def compile_once():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model, x = Block(), leaf(2, 4)
        graphs = [
            m.graph
            for top in train(model, x)
            for m in top.modules()
            if isinstance(m, torch.fx.GraphModule)
        ]
        nodes = [
            (
                n.format_node(),
                sorted(n.meta),
                n.meta.get("custom"),
                n.stack_trace,
                sorted(vars(n)),
                sorted(vars(g)),
            )
            for g in graphs
            for n in g.nodes
        ]
        return nodes, x.grad.tolist(), torch.rand(1).item()

    results = []
    for artifact in ("-annotation", "passes"):
        with graphlog.capture(artifact):
            results.append(compile_once())
    assert results[0] == results[1]


def test_turning_it_off_restores_pytorch():
    from torch._functorch import partitioners
    from torch._functorch._aot_autograd import graph_compile

    def functions():
        owners = (
            torch.fx.Graph,
            torch.fx.Node,
            graph_compile,
            partitioners,
            torch.export.ExportedProgram,
        )
        return [value for owner in owners for value in vars(owner).values() if callable(value)]

    before = functions()
    with graphlog.capture("annotation"):
        with graphlog.capture("passes"):
            assert functions() != before
        with graphlog.capture("passes"):
            pass
    with graphlog.capture("passes"):
        train(two_stages, leaf(4))
    assert functions() == before


def test_no_graph_or_label_is_kept_alive():
    with graphlog.capture("passes") as run:
        module = torch.fx.symbolic_trace(lambda x: x.sin().cos())
        label = torch.ones(2)
        with graphlog.watch_pass("tag", module):
            for node in module.graph.nodes:
                node.meta["custom"] = {"weights": label, "home": module}
        alive = [
            weakref.ref(each) for each in (label, node, module.graph, *train(two_stages, leaf(4)))
        ]
        del module, label, node
        torch._dynamo.reset()
        gc.collect()
        assert named(run.events, "meta.changed", node="sin")
        assert [ref() for ref in alive] == [None] * 5


def test_a_step_after_compilation_runs_none_of_our_code():
    files = set()
    with graphlog.capture("passes"):
        step = torch.compile(two_stages, backend="aot_eager_decomp_partition")
        step(leaf(4)).sum().backward()
        sys.setprofile(lambda frame, kind, arg: files.add(frame.f_code.co_filename))
        try:
            step(leaf(4)).sum().backward()
        finally:
            sys.setprofile(None)
    assert any("torch" in file for file in files)
    assert [file for file in files if file.startswith(str(ROOT / "graphlog"))] == []
