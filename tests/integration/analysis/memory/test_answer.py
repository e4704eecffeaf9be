"""`graphlog memory` and `run.memory()`, on models whose saved tensors are known by construction."""

import gc
import json
import weakref

import pytest
import torch
from torch import nn
from torch.fx.traceback import annotate
from torch.utils.checkpoint import checkpoint

import graphlog
from graphlog.runtime.errors import GraphlogError
from support import ROOT, cli, named, read_log, write_log

ROWS, WIDTH = 64, 8
ACTIVATION = ROWS * WIDTH * 4
WEIGHT = WIDTH * WIDTH * 4


class Layer(nn.Module):
    """It saves the result of tanh, and its input, which is the result of the layer before."""

    def __init__(self, wide=False):
        super().__init__()
        self.linear, self.act, self.wide = nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh(), wide

    def forward(self, x):
        x = self.linear(x)
        if self.wide:
            x = (x @ x.T.detach()).softmax(-1) @ torch.ones_like(x)
        return self.act(x)


class Model(nn.Module):
    def __init__(self, wide=None, checkpointed=False):
        super().__init__()
        self.layers = nn.ModuleList(Layer(number == wide) for number in range(4))
        self.checkpointed = checkpointed

    def forward(self, x):
        for number, layer in enumerate(self.layers):
            with annotate({"stage": number // 2}):
                x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return x


def batch(rows=ROWS):
    return torch.randn(rows, WIDTH, requires_grad=True)


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def saved(answer):
    return {row["name"]: row["saved"] for row in answer["rows"] if row["saved"]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {}
    for name, model in {
        "plain": Model(),
        "wide": Model(wide=2),
        "checkpointed": Model(checkpointed=True),
    }.items():
        folders[name] = tmp_path_factory.mktemp(name) / "graphlog-runs"
        torch.compiler.reset()
        graphlog.enable("annotation", dir=folders[name])
        compiled(model)(batch())
        graphlog.disable()
    return folders


def answer_of(*args, status=0):
    done = cli("memory", *args, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((), {f"layers.{number}.act": ACTIVATION for number in range(4)}),
        (("--depth", 1), {"layers": 4 * ACTIVATION}),
        (("--by", "class"), {"Tanh": 4 * ACTIVATION}),
        (("--by", "op"), {"aten.tanh.default": 4 * ACTIVATION}),
        (("--by", "label:stage"), {"stage=0": 2 * ACTIVATION, "stage=1": 2 * ACTIVATION}),
    ],
)
def test_the_rows(runs, options, expected):
    answer = answer_of(runs["plain"], *options)
    assert saved(answer) == expected
    assert (answer["total"], answer["parameters"], answer["inputs"]) == (
        4 * ACTIVATION,
        4 * WEIGHT,
        ACTIVATION,
    )


def test_each_tensor_names_the_backward_nodes_that_read_it(runs):
    run = graphlog.read(runs["plain"])
    answer = run.memory()
    assert answer == answer_of(runs["plain"])
    first = next(
        tensor for tensor in answer["tensors"] if tensor["owner"]["module"] == "layers.0.act"
    )
    assert (first["shape"], first["dtype"], first["device"]) == ([ROWS, WIDTH], "float32", "cpu")
    assert first["code"] == "return self.act(x)"
    made_by = {
        event["node"]: event.get("grad_fn") for event in named(run.events, "seq_nr.assigned")
    }
    assert "MmBackward0" in {made_by[name] for name in first["readers"]}


def test_the_text_folds_layers_unless_one_stands_out(runs):
    plain, wide = (cli("memory", runs[name]).stdout for name in ("plain", "wide"))
    assert "\nSaved for backward: 8.00 KiB (8,192 bytes) in 4 tensors" in plain
    assert "layers.* (4 alike: 0-3)" in plain and "return self.act(x)" in plain
    assert "Parameters and buffers, which are saved at no cost: 1.00 KiB in 4 tensors" in plain
    assert (
        wide.index("layers.2 (Layer)")
        < wide.index("3 alike: 0-1,3")
        < wide.index("float32[64, 64]")
    )


def test_against_shows_where_the_memory_went(runs):
    answer = answer_of(runs["wide"], "--against", runs["plain"], "--depth", 2)
    assert [row["name"] for row in answer["rows"] if row["change"]] == ["layers.2"]
    assert answer["change"] == answer["total"] - 4 * ACTIVATION >= ROWS * ROWS * 4


def test_a_checkpoint_shows_as_recomputed_bytes(runs):
    answer = answer_of(runs["checkpointed"], "--depth", 2)
    assert saved(answer) == {f"layers.{number}": ACTIVATION for number in range(3)}
    assert {row["name"]: row["recomputed"] for row in answer["rows"]}["layers.3"] == ACTIVATION


@pytest.mark.parametrize(
    ("most", "status"), [(8192, 0), (8191, 1), ("8KiB", 0), ("8 kB", 1), ("lots", 2)]
)
def test_max(runs, most, status):
    done = cli("memory", runs["plain"], "--max", most)
    assert done.returncode == status
    assert ("more than the limit" in done.stderr) == (status == 1)


def test_a_cut_log_never_passes_max(runs, tmp_path):
    events = read_log(runs["plain"].parent)
    last = max(
        at for at, event in enumerate(events) if event["event"] == "tensor.saved_for_backward"
    )
    for kept in (events[:last], events[:last] + events[last + 1 :], events[:20], events[1:]):
        assert (
            cli("memory", write_log(tmp_path / "cut.jsonl", kept), "--max", "1GiB").returncode == 3
        )
    assert cli("memory", write_log(tmp_path / "cut.jsonl", events[:-1]), "--max", 1).returncode == 1


def test_an_older_log_says_to_record_again():
    done = cli("memory", ROOT / "tests/data/version-1.jsonl.gz")
    assert (done.returncode, done.stdout) == (3, "")
    assert "no tensor sizes" in done.stderr and "record again" in done.stderr


def test_the_rank_that_saves_most_is_shown(runs, tmp_path):
    for rank, name in enumerate(("plain", "wide")):
        write_log(
            tmp_path / f"rank{rank}.jsonl",
            [e | {"rank": rank, "run": "r"} for e in read_log(runs[name].parent)],
        )
    answer = answer_of(tmp_path)
    assert (answer["rank"], [each["total"] for each in answer["ranks"]]) == (
        1,
        [4 * ACTIVATION, answer["total"]],
    )
    assert answer_of(tmp_path, "--rank", 0)["total"] == 4 * ACTIVATION
    assert "rank 0 saves least, 8.00 KiB" in cli("memory", tmp_path).stdout


@pytest.mark.parametrize(
    "options", [("--by", "kernel"), ("--rank", 5), ("--graph", "9/9"), ("--depth", 0)]
)
def test_a_wrong_call_exits_2(runs, options):
    assert cli("memory", runs["plain"], *options).returncode == 2


def test_why_says_whether_a_node_is_saved_or_recomputed(runs):
    plain, checkpointed = graphlog.read(runs["plain"]), graphlog.read(runs["checkpointed"])
    assert "for the backward: float32[64, 8] on cpu, 2.00 KiB (2,048 bytes)" in plain.why("tanh_1")
    assert "not kept for the backward" in plain.why("mm_1")
    assert "at no cost, since it is a parameter" in plain.why("t_1")
    assert "recomputed   in the backward: float32[64, 8] on cpu, 2.00 KiB" in checkpointed.why(
        "tanh_3"
    )


def test_a_cast_copy_of_a_weight_costs():
    with graphlog.capture("annotation") as run, torch.autocast("cpu"):
        compiled(Layer())(batch())
    casts = [
        (t["bytes"], t["owner"]["module"])
        for t in run.memory()["tensors"]
        if t["kind"] == "weight_cast"
    ]
    assert casts == [(WEIGHT // 2, "linear")]
    assert run.memory()["total"] == WEIGHT // 2 + ACTIVATION


def test_graphs_across_a_break_add_up_and_recompiles_do_not():
    def step(x):
        x = x.tanh() + 1
        torch._dynamo.graph_break()
        return x.exp()

    with graphlog.capture("annotation") as run:
        for rows in (ROWS, 2 * ROWS, 2):
            compiled(step, dynamic=False)(batch(rows))
        assert run.memory()["total"] == 4 * ACTIVATION
        assert run.memory(graph="0/0")["total"] == ACTIVATION
        assert [graph["compile_id"] for graph in run.memory()["graphs"] if graph["counted"]] == [
            "0/1",
            "1/1",
        ]
        torch.compiler.reset()
        compiled(lambda x: x.tanh())(batch())
    assert run.memory()["total"] == 4 * ACTIVATION


def test_a_graph_that_serves_several_blocks_is_given_per_call():
    model = nn.Sequential(*Model().layers)  # without labels, on which a newer torch has guards
    for layer in model:
        layer.compile(backend="aot_eager")
    with graphlog.capture("annotation") as run:
        model(batch())
    answer = run.memory()
    assert answer["total"] == ACTIVATION
    assert "4 calls of it save 8.00 KiB" in " ".join(answer["notes"])


def test_dynamic_sizes_get_an_expression_and_no_guard():
    def guards_of_a_compile():
        guards = []

        def backend(module, inputs):
            function = torch._dynamo.lookup_backend("aot_eager")(module, inputs)
            guards.extend(
                str(guard.expr)
                for guard in torch._guards.TracingContext.get().fake_mode.shape_env.guards
            )
            return function

        torch.compiler.reset()
        torch.compile(Layer(wide=True), backend=backend, dynamic=True)(batch())
        return guards

    with graphlog.capture("annotation") as run:
        guards = guards_of_a_compile()
    assert guards == guards_of_a_compile()
    answer = run.memory()
    (symbol,) = answer["graphs"][0]["symbols"]
    largest = answer["tensors"][0]
    assert (largest["shape"], largest["expression"]) == ([symbol, symbol], f"4*{symbol}**2")
    assert largest["bytes"] == 4 * ROWS**2


def test_a_size_that_depends_on_the_data_is_left_out_and_said():
    with (
        graphlog.capture("annotation") as run,
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    ):
        compiled(lambda x: x[x.sum(1) > 0].tanh())(batch())
    with pytest.warns(UserWarning, match="whose size depends on the data"):
        assert None in [tensor["bytes"] for tensor in run.memory()["tensors"]]


def test_hooks_that_can_drop_the_saved_tensors_are_named():
    with graphlog.capture("annotation") as run:
        checkpoint(compiled(Layer()), batch(), use_reentrant=False)
    assert "under saved-tensor hooks" in " ".join(run.memory()["notes"])


def test_inference_saves_nothing_and_an_empty_run_has_no_answer():
    with graphlog.capture("annotation") as run, torch.no_grad():
        with pytest.raises(GraphlogError, match="nothing was traced"):
            run.memory()
        compiled(Layer())(batch())
    assert (run.memory()["total"], run.memory()["rows"]) == (0, [])


def test_the_probe_keeps_no_graph():
    graphs = []

    def compiler(module, inputs):
        graphs.append(weakref.ref(module))
        return module

    backend = torch._dynamo.backends.common.aot_autograd(fw_compiler=compiler)
    with graphlog.capture("annotation"):
        torch.compile(lambda x: x.tanh(), backend=backend)(batch())
        torch.compiler.reset()
        del backend
        gc.collect()
        assert [graph() for graph in graphs] == [None]
