"""What `check` and `diff` print stays short, and advises only on what ran."""

import functools

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from graphlog.analysis.nodes import node_rows
from graphlog.logs.run import Files, Run
from support import cli, named, write_log


class Layers(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(nn.Tanh() for _ in range(count))

    def forward(self, x, angle):
        for index, layer in enumerate(self.layers):
            with annotate({"layer": index}):
                x = layer(x) * angle.unsqueeze(0)
                x = x * angle.cos()
        return x


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("layers"), {}
    for count in (2, 12):
        torch.compiler.reset()
        with graphlog.capture("passes") as run:
            compiled = torch.compile(Layers(count), backend="aot_eager_decomp_partition")
            compiled(torch.ones(2, 2, requires_grad=True), torch.ones(2))
        found[count] = write_log(folder / f"{count}.jsonl", run.events)
    return found


def test_a_merged_view_is_a_note_and_a_merged_computation_is_a_line(logs):
    rows = [
        row
        for row in node_rows(Run.read(Files([logs[12]])))
        if row["rule"] == "merged-across-labels"
    ]
    assert {(row["target"], row["severity"]) for row in rows} == {
        ("aten.unsqueeze.default", "note"),
        ("aten.cos.default", "warning"),
    }
    text = cli("check", logs[12]).stdout
    (warning,) = [line for line in text.splitlines() if line.startswith("warning[")]
    assert "test_noise.py:" in warning and "{layer=1}" in warning and warning.endswith("(11 nodes)")
    assert "config.cse" in text and "pattern_matcher" not in text and "-->" not in text
    assert "| x = x * angle.cos()" in cli("check", "--notes", logs[12]).stdout


def test_diff_folds_layers_whose_labels_differ_only_in_a_number(logs):
    text = cli("diff", logs[2], logs[12]).stdout
    assert (
        "in layers.* (10 modules): 10 torch.tanh: from {layer=2} in layers.2 to {layer=11} "
        "in layers.11" in text
    )
    assert "layer=5" not in text


def test_a_users_pass_has_its_own_name_and_its_own_advice(tmp_path):
    def bucket(gm, size):
        next(node for node in gm.graph.nodes if node.op == "call_function").meta.pop("custom")

    with graphlog.capture("passes") as run:
        with preserve_node_meta(), annotate({"stage": 0}):
            gm = make_fx(lambda x: x.view(1, 3).cos())(torch.ones(3))
        graphlog.watch_pass(functools.partial(bucket, size=2))(gm)
    assert [event["pass"] for event in named(run.events, "pass.ran")] == ["bucket"]
    text = cli("check", write_log(tmp_path / "log.jsonl", run.events)).stdout
    assert (
        "warning[lost-in-pass]" in text
        and "before bucket runs" in text
        and "partitioner" not in text
    )
    (view,) = [row for row in node_rows(Run.of_events(run.events)) if row["node"] == "view"]
    assert (view["custom"], view["owner"]["custom"]) == ({}, {"stage": 0})
