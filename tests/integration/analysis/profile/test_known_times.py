import json
from collections import Counter

import pytest
import torch
import torch._inductor.config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import graphlog
from graphlog.runtime.errors import GraphlogError
from support import cli, write_log
from timed_model import LAYERS, UNIT, Block, Model, units

PHASES = ("forward", "backward", "recompute")
STEPS = 2
CUDA = [pytest.mark.cuda, pytest.mark.slow]


def profiled(step, warm_up=1):
    for _ in range(warm_up):
        step()
    with torch.profiler.profile() as profiler:
        for _ in range(STEPS):
            step()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return profiler


def record(folder, step, warm_up=1):
    """The run, and the path of its trace."""
    with (
        graphlog.capture("annotation,passes") as run,
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        profiled(step, warm_up).export_chrome_trace(str(folder / "trace.json"))
    return run, folder / "trace.json"


def modules_in(rows):
    return {name for name in rows if not name.startswith("(")}


def rows_of(result):
    return {row["name"]: row for row in result["rows"]}


def true_times(trace):
    """By the number of units, the time of the calls that said from within that they wait for so
    long.
    """
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event["ph"] == "X"]
    times = Counter()
    for mark in (event for event in events if event["name"].startswith("waits for")):
        around = [
            e["dur"]
            for e in events
            if e["name"] == "timed::wait" and 0 <= mark["ts"] - e["ts"] < e["dur"]
        ]
        times[int(mark["name"].split()[-1])] += max(around)
    return times


def assert_known_times(result, trace, recomputed=(), phases=("forward", "backward")):
    rows = rows_of(result)
    exact = true_times(trace) if result["device"] == "cpu" else None
    if exact:
        events = json.loads(trace.read_text())["traceEvents"]
        ranges = [event for event in events if event.get("cat") in ("cpu_op", "user_annotation")]
        wall = max(e["ts"] + e["dur"] for e in ranges) - min(e["ts"] for e in ranges)
        in_rows = sum(row[phase] for row in rows.values() for phase in PHASES)
        assert in_rows + result["unattributed"] + result["outside"] == pytest.approx(wall, rel=1e-3)
    for layer in range(LAYERS):
        row = rows[f"layers.{layer}.wait"]
        assert (row["recompute"] > 0) == (layer in recomputed)
        for phase in phases:
            count = units(layer, phase)
            found = row[phase] + (row["recompute"] if phase == "forward" else 0)
            runs = 2 if phase == "forward" and layer in recomputed else 1
            if exact:
                assert found == pytest.approx(exact[count])
                assert found >= count * UNIT * STEPS * runs
            else:
                assert found == pytest.approx(
                    rows["layers.0.wait"]["forward"] * count * runs, rel=0.08
                )


@pytest.mark.filterwarnings("ignore:graphlog. Inductor's C")
@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {"backend": "aot_eager"}),
        pytest.param("cpu", {}, marks=pytest.mark.slow),
        pytest.param("cuda", {"backend": "aot_eager"}, marks=CUDA),
        pytest.param("cuda", {}, marks=CUDA),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=CUDA),
    ],
    ids=["aot_eager", "inductor", "cuda-aot_eager", "cuda-inductor", "cuda-graphs"],
)
def test_each_layer_and_direction_gets_its_own_time(tmp_path, device, options):
    model, x = (
        Model(checkpointed=True, graph_break=True).to(device),
        torch.randn(4, 8, device=device),
    )
    compiled = torch.compile(model, **options)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        compiled(x).backward()
        model.zero_grad()

    run, trace = record(tmp_path, step, warm_up=3)
    result = run.profile(trace)
    assert (result["device"], result["steps"]) == (device, STEPS)
    assert_known_times(result, trace, recomputed={1})
    by_label, layer = (
        rows_of(run.profile(trace, "label:stage")),
        rows_of(run.profile(trace, depth=2))["layers.1"],
    )
    assert [by_label["stage=1"][phase] for phase in PHASES] == pytest.approx(
        [layer[phase] for phase in PHASES]
    )
    is_cpp = device == "cpu" and not options
    assert (
        any("TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE=1" in note for note in result["notes"])
        == is_cpp
    )


def test_an_inference_graph_is_told_from_the_eager_code_after_it(tmp_path):
    model, x = Model(graph_break=True), torch.randn(4, 8)
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        run, trace = record(tmp_path, lambda: compiled(x).cos())
    assert_known_times(run.profile(trace), trace, phases=["forward"])
    assert "aten::cos" not in rows_of(run.profile(trace, "kernel"))


def test_a_whole_step_traced_by_make_fx(tmp_path):
    model, x, traced = Model(checkpointed=True), torch.randn(4, 8), []
    weights = dict(model.named_parameters())

    def whole_step(weights, x):
        with torch.nn.utils.stateless._reparametrize_module(model, weights):
            return torch.autograd.grad(model(x), list(weights.values()))

    def step():
        if not traced:
            with torch.fx.traceback.preserve_node_meta():
                traced.append(make_fx(whole_step)(weights, x))
        with torch.no_grad():
            traced[0](weights, x)

    run, trace = record(tmp_path, step)
    assert_known_times(run.profile(trace), trace, recomputed={1})


def test_a_checkpoint_around_compiled_code_is_recomputation(tmp_path):
    compiled, x = torch.compile(Model(), backend="aot_eager"), torch.randn(4, 8)
    run, trace = record(tmp_path, lambda: checkpoint(compiled, x, use_reentrant=False).backward())
    assert_known_times(run.profile(trace), trace, recomputed={0, 1, 2})


class Region(Block):
    @torch.compiler.nested_compile_region
    def forward(self, x):
        return self.wait(self.linear(x)).sin()


@pytest.mark.filterwarnings("ignore:graphlog. Inductor's C")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_subgraph_that_serves_several_blocks_is_charged_to_each(tmp_path, backend):
    model, x = Model(), torch.randn(4, 8, requires_grad=True)
    model.layers = torch.nn.ModuleList(Region(0) for _ in range(LAYERS))
    compiled = torch.compile(model, backend=backend)
    run, trace = record(tmp_path, lambda: compiled(x).backward())
    rows, exact = rows_of(run.profile(trace)), true_times(trace)
    for phase in ("forward", "backward"):
        times = [rows[f"layers.{layer}.wait"][phase] for layer in range(LAYERS)]
        assert min(times) >= units(0, phase) * UNIT * STEPS
        assert sum(times) == pytest.approx(exact[units(0, phase)])
    stage = rows_of(run.profile(trace, "label:stage"))["stage=1"]
    assert stage["forward"] == pytest.approx(
        rows_of(run.profile(trace, depth=2))["layers.1"]["forward"]
    )


def test_a_branch_is_charged_to_the_code_that_takes_it(tmp_path):
    class Branch(Block):
        def forward(self, x):
            return torch.cond(
                x.sum() > -1e9, lambda x: self.wait(x).cos(), lambda x: x.cos(), (x,)
            ).cos()

    model, x = Model(), torch.randn(4, 8)
    model.layers[1] = Branch(1)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        run, trace = record(tmp_path, lambda: compiled(x))
    rows, exact = rows_of(run.profile(trace)), true_times(trace)
    assert rows["layers.1"]["forward"] >= exact[2]
    assert [rows[f"layers.{layer}.wait"]["forward"] for layer in (0, 2)] == pytest.approx(
        [exact[1], exact[3]]
    )


def test_a_profiler_can_be_asked_again_and_another_models_is_refused(tmp_path):
    x = torch.randn(4, 8)
    with graphlog.capture("annotation,passes") as run:
        compiled = torch.compile(Model(), backend="aot_eager")
        profiler = profiled(lambda: compiled(x).backward())
    by_op = rows_of(run.profile(profiler, "op"))
    assert by_op["timed.wait"]["backward"] == pytest.approx(
        rows_of(run.profile(profiler, "class"))["Wait"]["backward"]
    )

    torch._dynamo.reset()
    other = torch.compile(Block(0), backend="aot_eager")
    foreign = profiled(lambda: other(x).sum().backward())
    foreign.export_chrome_trace(str(tmp_path / "foreign.json"))
    done = cli("profile", tmp_path / "foreign.json", write_log(tmp_path / "log.jsonl", run.events))
    assert (done.returncode, done.stdout) == (3, "")
    assert "do not belong together: in compile 0/0, the trace lacks" in done.stderr
    with pytest.raises(GraphlogError, match="already been exported, pass that file"):
        run.profile(foreign)


def test_blocks_that_share_a_graph_are_told_apart_only_if_the_trace_names_them(tmp_path):
    class Loop(Model):
        def forward(self, x):
            for layer in (0, 2, 1, 2):
                with torch.profiler.record_function(
                    f"layers.{layer}" if self.names_blocks else "a block"
                ):
                    x = self.layers[layer](x)
            return x.sum()

    model, x = Loop(), torch.randn(4, 8, requires_grad=True)
    model.layers = torch.nn.ModuleList(
        torch.compile(Block(0), backend="aot_eager") for _ in range(LAYERS)
    )
    model.names_blocks = False
    run, trace = record(tmp_path, lambda: model(x).backward())
    with pytest.warns(UserWarning, match=r"shown together as layers\.\*"):
        rows = rows_of(run.profile(trace))
    assert modules_in(rows) == {"layers.*", "layers.*.linear", "layers.*.wait"}
    assert rows["layers.*.wait"]["backward"] == pytest.approx(
        true_times(trace)[units(0, "backward")]
    )

    model.names_blocks = True
    rows = rows_of(run.profile(profiled(lambda: model(x).backward())))
    for phase in ("forward", "backward"):
        for layer, calls in enumerate((1, 1, 2)):
            assert rows[f"layers.{layer}.wait"][phase] >= calls * units(0, phase) * UNIT * STEPS


@pytest.mark.slow
def test_a_kernel_that_computes_the_input_of_an_external_one_is_not_charged_to_it():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8))
    with (
        graphlog.capture("annotation,passes") as run,
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        torch.compile(model)(torch.randn(2, 3, 8, 8)).square().sum().backward()
    calls = [event["graph_calls"] for event in run.events if event["event"] == "code.generated"][-1]
    in_kernels = {name for call in calls if "kernel" in call for name in call["nodes"]}
    # The backward of BatchNorm subtracts three times. Two of them are computed only as the
    # convolution's input.
    assert sum(name.startswith("sub") for name in in_kernels) == 3
    forward = next(
        event["graph_calls"] for event in run.events if event["event"] == "code.generated"
    )
    # The first call makes it channels-last.
    assert [call["nodes"] for call in forward[:2]] == [["convolution"]] * 2


def test_a_trace_of_another_run_is_joined_although_an_output_has_no_gradient(tmp_path):
    model, x = Model(), torch.randn(4, 8, requires_grad=True)
    compiled = torch.compile(lambda x: (model(x), x.cos()), backend="aot_eager")
    run, _ = record(tmp_path, lambda: compiled(x)[0].backward())
    profiled(lambda: compiled(x)[0].backward()).export_chrome_trace(
        str(trace := tmp_path / "later.json")
    )
    assert '"aten::zeros"' in trace.read_text()
    earlier = write_log(tmp_path / "log.jsonl", [event | {"pid": 1} for event in run.events])
    rows = rows_of(graphlog.read(earlier).profile(trace))
    assert (
        sum(row["backward"] for name, row in rows.items() if name.endswith(".wait"))
        >= 15 * UNIT * STEPS
    )


class Flex(torch.nn.Module):
    def forward(self, x):
        # On the CPU, Inductor needs a buffer of its own for each.
        query, key, value = x.tanh(), x.sin(), x.cos()
        return flex_attention(
            query, key, value, lambda score, batch, head, row, column: score + row - column
        )


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        pytest.param("cpu", "inductor", marks=pytest.mark.slow),
        pytest.param("cuda", "inductor", marks=CUDA),
    ],
)
def test_flex_attention_is_charged_to_the_module_that_calls_it(tmp_path, device, backend):
    if (device, backend) == ("cpu", "inductor") and not torch.cpu._is_avx2_supported():
        pytest.skip("Inductor's flex attention needs AVX2")
    model = torch.nn.Sequential(Flex(), torch.nn.Linear(16, 16), Flex()).to(device)
    x = torch.randn(1, 1, 128, 16, device=device)
    compiled = torch.compile(model, backend=backend)
    with torch.no_grad(), torch._inductor.config.patch({"cpp.enable_kernel_profile": True}):
        run, trace = record(tmp_path, lambda: compiled(x))
    result = run.profile(trace)
    assert (modules_in(rows_of(result)), result["notes"]) == ({"0", "1", "2"}, [])
    by_op = rows_of(run.profile(trace, "op"))
    assert any("flex_attention" in name and row["forward"] > 0 for name, row in by_op.items())
