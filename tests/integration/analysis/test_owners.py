"""Owners that PyTorch's own record leaves out or gets wrong. Each model says what is right."""

import json

import pytest
import torch
from functorch.compile import aot_module, nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from support import cli, python, write_log


class Labelled(nn.Module):
    def __init__(self, function, **labels):
        super().__init__()
        self.function, self.labels = function, labels

    def forward(self, x):
        with annotate(self.labels):
            return self.function(x)


def trained(model, backend="aot_eager", size=4):
    torch.compiler.reset()
    with graphlog.capture("annotation,passes") as run:
        x = torch.randn(size, size, requires_grad=True)
        torch.compile(model, backend=backend)(x).sum().backward()
    return run


def owners(run, *names, purposes=("joint", "forward", "backward")):
    rows = [row for row in run.nodes() if row["node"] in names and row["purpose"] in purposes]
    assert {row["node"] for row in rows} == set(names)
    return [row["owner"] for row in rows]


def test_why_and_the_table_of_nodes_give_the_same_owner_in_every_graph():
    run = trained(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    rows = [
        row for row in run.nodes() if row["purpose"] == "backward" and row["op"] == "call_function"
    ]
    assert {row["owner"]["module"] for row in rows} == {"0", "1"}
    for row in rows:
        (answer,) = run.why_data(row["node"], graph=row["graph"])["nodes"]
        assert (answer["owner"], answer["phase"]) == (row["owner"], row["phase"])


def test_a_body_that_serves_two_modules_names_both():
    class Block(nn.Module):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return x.cos() * x

    answers = trained(nn.Sequential(Block(), Block())).why_data("0", limit=500)["nodes"]
    in_body = [each["owner"] for each in answers if each["subgraph"] and each["node"] == "sin"]
    assert in_body
    assert all(owner["modules"] == ["0", "1"] and "module" not in owner for owner in in_body)


def test_a_module_with_two_paths_has_both():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = self.second = nn.Sequential(nn.Tanh())

        def forward(self, x):
            return self.second(self.first(x) * 2)

    for owner in owners(trained(Net()), "tanh_1", "tanh_backward"):
        assert sorted(owner["modules"]) == ["first.0", "second.0"]


def test_a_forward_that_is_called_by_name_belongs_to_its_module():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = nn.Tanh()

        def forward(self, x):
            return self.act.forward(x).exp()

    run = trained(Net())
    assert {owner["module"] for owner in owners(run, "tanh", "tanh_backward")} == {"act"}
    assert not any("module" in owner for owner in owners(run, "exp", "mul"))


def test_export_gives_the_line_in_a_helper():
    class Net(nn.Module):
        def scale(self, x):
            return x.exp()

        def forward(self, x):
            return self.scale(x)

    with graphlog.capture() as run:
        torch.export.export(Net(), (torch.ones(4),), strict=False)
    (owner,) = owners(run, "exp", purposes=["export"])
    assert (owner["line"], owner.get("module")) == (Net.scale.__code__.co_firstlineno + 1, None)


def test_nodes_that_a_backend_makes_belong_to_the_module_of_the_replaced_node():
    def by_hand(x):
        return (x.exp() + 1).log()

    def backend(gm, inputs):
        for old in gm.graph.find_nodes(op="call_function", target=nn.functional.softplus):
            with gm.graph.inserting_after(old):
                old.replace_all_uses_with(gm.graph.call_function(by_hand, old.args[:1]))
            gm.graph.erase_node(old)
        gm.recompile()
        return aot_autograd(fw_compiler=nop)(gm, inputs)

    run = trained(nn.Sequential(nn.Identity(), Labelled(nn.functional.softplus)), backend)
    assert {owner["module"] for owner in owners(run, "exp", "log", "div")} == {"1"}
    assert [row["name"] for row in run.memory()["rows"]] == ["1"]


def test_a_pattern_that_is_replaced_after_export_loses_its_label():
    aten = torch.ops.aten
    with graphlog.capture("annotation,passes") as run:
        with preserve_node_meta():
            model = nn.Sequential(nn.ReLU(), Labelled(lambda x: x * x, part="b"))
            gm = torch.export.export(model, (torch.ones(4),)).module()
        torch.fx.replace_pattern(
            gm, lambda x: aten.mul.Tensor(x, x), lambda x: aten.square.default(x)
        )
    (found,) = run.findings()
    assert (found["severity"], found["pass"]) == ("warning", "replace_pattern")
    assert found["owner"]["module"] == "1"


def test_a_label_on_a_getitem_is_followed_to_the_trace_that_drops_it(tmp_path):
    with graphlog.capture() as run:
        model = Labelled(lambda x: (x.sort()[0].sin(),))
        gm = torch.export.export(model, (torch.ones(4),)).module(check_guards=False)
        next(n for n in gm.graph.nodes if n.name == "getitem").meta["custom"] = {"pin": True}
        with preserve_node_meta():
            x = torch.ones(4, requires_grad=True)
            aot_module(Labelled(torch.fx.Interpreter(gm).run), nop)(x)
    shown = cli("label", "pin", write_log(tmp_path / "log.jsonl", run.events)).stdout
    assert "dropped" in shown.lower()
    assert "tracing the joint graph" in shown


@pytest.mark.slow
def test_a_region_that_goes_to_inductor_keeps_its_owners():
    regional = pytest.importorskip("torch.fx.passes.regional_inductor").regional_inductor
    model = nn.Sequential(nn.Linear(4, 4), Labelled(lambda x: x.sin() * x, compile_with_inductor=0))
    with torch._inductor.config.patch(force_disable_caches=True):
        run = trained(model, aot_autograd(fw_compiler=regional, bw_compiler=regional))
    assert not [caveat for caveat in run.caveats if "not seen" in caveat]
    rows = [r for r in run.nodes() if r["purpose"] == "inference" and r["op"] == "call_function"]
    assert {row["owner"]["module"] for row in rows} == {"1"}
    assert {row["phase"] for row in rows} == {"forward", "backward"}


CACHED = """
import contextlib, os, torch
from torch.fx.traceback import annotate
{padding}
def step(x):
    with annotate({{"stage": {stage}}}):
        return x @ x

with annotate({{"around": 1}}) if {around} else contextlib.nullcontext():
    torch.compile(step)(torch.ones(4, 4, requires_grad=True)).sum().backward()
"""


@pytest.mark.slow
def test_cached_code_is_compared_with_todays(tmp_path):
    def record(stage=0, padding="", around=False):
        (tmp_path / "train.py").write_text(
            CACHED.format(stage=stage, padding=padding, around=around)
        )
        env = {"GRAPHLOG": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
        assert python(tmp_path, "train.py", **env).returncode == 0
        done = cli("check", "--json", tmp_path / "graphlog-runs")
        answer = json.loads(done.stdout)
        return done.returncode, answer, [f for f in answer["findings"] if f["severity"] == "error"]

    def lines():
        rows = graphlog.read(tmp_path / "graphlog-runs").nodes()
        return {row["owner"]["line"] for row in rows if row["target"] == "aten.mm.default"}

    assert (record()[0], lines()) == (0, {7})
    status, answer, _ = record(padding="\n\n")
    assert (status, bool(answer["cache_hits"]), lines()) == (0, True, {9})
    for change in ({"stage": 1}, {"around": True}):
        status, _, (error,) = record(**change)
        assert (status, error["rule"]) == (1, "stale-cache")
        assert cli("memory", tmp_path / "graphlog-runs").returncode == 3
