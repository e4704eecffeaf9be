import contextlib

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
import programs
from programs import param
from support import ROOT, named, python, read_log, script, warnings_in


def joint_meta(model, *inputs):
    """Each node's metadata as the partitioner sees it."""
    seen = {}

    def partition(joint, inputs, **options):
        seen.update({node.name: dict(node.meta) for node in joint.graph.nodes})
        return default_partition(joint, inputs, **options)

    torch.compile(
        model, backend=aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=partition)
    )(*inputs)
    return seen


def test_the_three_fields_are_corrected_and_each_change_is_an_event():
    model = programs.Patched()

    def labelled(x, patch):
        with annotate({"stage": 3}):
            return model(x, patch)

    with graphlog.capture() as run, graphlog.repairing():
        meta = joint_meta(labelled, param(3, 2), param(2))
    node, forward = meta["new_empty_strided"], meta["copy"]
    assert node["custom"] == {"stage": 3}
    assert node["fwd_nn_module_stack"] == forward["nn_module_stack"]
    assert node["fwd_source_fn_stack"] == forward["source_fn_stack"]
    (event,) = named(run.events, "meta.repaired", node="new_empty_strided")
    assert "custom" not in event["before"]
    assert (event["after"]["custom"], event["after"]["module"]) == ({"stage": 3}, "model.layers.0")
    assert {(f["rule"], f["severity"]) for f in run.findings()} == {("repaired", "note")}


def test_a_label_written_in_backward_is_kept():
    with graphlog.repairing():
        meta = joint_meta(lambda x: programs.redistribute(x), param(2))
    assert meta["neg"]["custom"] == {"collective": "reduce_scatter"}


def test_pytorchs_own_keys_are_left_alone():
    def model(x):
        with annotate({"stream": 0, "_torchdynamo_mine": 1, "stage": 1}):
            x = x.clone()
            x[0] = 0
        return x

    with graphlog.repairing():
        assert joint_meta(model, param(2))["new_empty_strided"]["custom"] == {"stage": 1}


@contextlib.contextmanager
def enabled_with_repair():
    graphlog.enable("0", repair=True)
    try:
        yield
    finally:
        graphlog.disable()


@pytest.mark.parametrize("repairing", [graphlog.repairing, enabled_with_repair])
def test_dynamos_cache_does_not_answer_across_the_switch(repairing):
    labels = []

    def backward(graph, inputs):
        labels.append(
            {
                node.meta.get("custom", {}).get("stage")
                for node in graph.graph.nodes
                if "copy" in node.name
            }
        )
        return graph

    @torch.compile(backend=aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=backward))
    def model(x):
        with annotate({"stage": 1}):
            x = x.sin()
            x[0] = 0
        return x

    model(param(2)).sum().backward()
    with repairing():
        model(param(2)).sum().backward()
    model(param(2)).sum().backward()
    assert labels == [{None}, {1}, {None}]


@pytest.mark.slow
def test_the_disk_caches_keep_the_two_kinds_apart(tmp_path):
    program = """
        import contextlib, torch, graphlog
        from torch._dynamo.utils import counters

        for repair in (True, False, True, False):
            torch.compiler.reset(), counters.clear()
            with graphlog.repairing() if repair else contextlib.nullcontext():
                product = torch.compile(lambda a, b: a @ b)(*[torch.eye(2, requires_grad=True) for _ in "ab"])
            product.backward(torch.eye(2))  # compiled only now, after repair has ended
            print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"])
    """
    done = script(tmp_path, program, TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")
    assert done.stdout.splitlines() == ["0 0", "0 0", "1 2", "1 2"], done.stderr


@pytest.mark.parametrize("env", [{"GRAPHLOG": "0"}, {"GRAPHLOG_RANKS": "0", "RANK": "1"}])
def test_the_variable_repairs_even_where_nothing_is_recorded(tmp_path, env):
    code = "import regions; print(regions.Compiled([regions.assign]).mislabelled)"
    done = python(tmp_path, "-c", code, GRAPHLOG_REPAIR=1, PYTHONPATH=ROOT / "tests", **env)
    assert done.stdout == "set()\n"
    assert read_log(tmp_path) == []


def test_a_graph_that_was_not_watched_is_left_alone(capsys):
    assert graphlog.repair(programs.whole_step()) == []
    assert "graphlog.repairing()" in warnings_in(capsys.readouterr().err)[0]


def test_a_whole_step_is_repaired_once_even_after_later_traces():
    with graphlog.capture() as run:
        graph = programs.whole_step()
        programs.fan_out()
        changes = graphlog.repair(graph)
    assert {e["node"]: e["after"]["custom"]["part"] for e in changes}["sigmoid_backward"] == "head"
    assert {f["severity"] for f in run.findings()} == {"note"}
    assert "repaired" in run.why("sigmoid_backward")
    assert graphlog.repair(graph) == []


def test_a_whole_step_keeps_labels_that_nothing_proves_wrong():
    def train(x):
        with annotate({"stage": 0, "phase": "forward"}):
            loss = x.sin().sum()
        with annotate({"phase": "backward", "microbatch": 2}):
            return torch.autograd.grad(loss, x)

    with graphlog.repairing(), preserve_node_meta():
        graph = make_fx(train)(param(2))
    (cos,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default)
    cos.meta["custom"]["bucket"] = 3
    graphlog.repair(graph)
    assert cos.meta["custom"] == {"stage": 0, "phase": "backward", "microbatch": 2, "bucket": 3}


class Opaque:
    def __init__(self, number):
        self._number = number


def traced_joint(model):
    joints = []

    def partition(joint, inputs, **options):
        joints.append({node.name: node.meta.get("custom") for node in joint.graph.nodes})
        return default_partition(joint, inputs, **options)

    aot_function(model, lambda graph, _: graph, partition_fn=partition)(param(3))
    return joints[0]


def test_labels_that_look_alike_in_the_log_are_still_told_apart():
    stages = Opaque(0), Opaque(1)

    def model(x):
        with annotate({"stage": stages[0]}):
            x = x.clone()
            head = x[:2]
            x.mul_(2)
        with annotate({"stage": stages[1]}):
            return head.exp()

    with graphlog.repairing():
        assert traced_joint(model)["slice_backward"]["stage"] is stages[0]


def test_a_label_that_changes_during_the_trace_is_not_wrong():
    counter = Opaque(0)

    def model(x):
        with annotate({"counter": counter}):
            x = x.sin()
        counter.calls = getattr(counter, "calls", 0) + 1
        return x

    with graphlog.capture() as run, graphlog.repairing():
        traced_joint(model)
    assert named(run.events, "meta.copied")
    assert (run.findings(), named(run.events, "meta.repaired")) == ([], [])


def test_the_pipeline_example_is_wrong_without_repair_and_right_with_it(tmp_path):
    without, with_repair = python(tmp_path, ROOT / "examples/pipeline_split.py").stdout.split(
        "\n\n"
    )
    assert "in the wrong stage: 0" not in without
    assert "in no stage: 0" not in without
    assert "in the wrong stage: 0" in with_repair
    assert "in no stage: 0" in with_repair
