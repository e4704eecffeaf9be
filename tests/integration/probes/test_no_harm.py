"""On or off, PyTorch does the same; and off, it is untouched."""

import contextlib
import gc
import json
import re
import sys
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
import programs
from programs import param, step
from support import ROOT, named, python, script

OBSERVER = """
    import json, random, re, sys
    import torch
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd import autograd_cache, graph_capture
    from torch._inductor import codecache
    from torch.fx.experimental.proxy_tensor import make_fx
    import programs, regions

    seen = []

    def note(value):
        seen.append(re.sub(r"0x[0-9a-f]+|\\b\\d{9,}\\b", "ADDRESS", str(value)))

    def note_graph(module):
        for path, part in module.named_modules():
            for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
                note([path, node.format_node(), sorted(vars(node)), {k: v for k, v in node.meta.items() if k != "val"}])

    random.seed(0), torch.manual_seed(0)
    assign_streams = graph_capture.assign_backward_streams
    graph_capture.assign_backward_streams = lambda joint: (note_graph(joint), assign_streams(joint))

    for program in (programs.branches, programs.output_donates, programs.inlined_twice, programs.label_in_backward):
        program()
    note([t.tolist() for t in regions.Compiled(regions.RIGHT + regions.WRONG).results])

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = programs.Patched()

        def forward(self, x):
            with torch.fx.traceback.annotate({"size": x.shape[0], "tensor": x}):
                return torch.dropout(self.inner(x, x[0]), 0.5, True)

    net = Net()
    whole = lambda x: torch.autograd.grad(net(x).sum(), x)
    with torch.fx.traceback.preserve_node_meta():
        graph = make_fx(whole, tracing_mode="symbolic", record_stack_traces=True)(programs.param(3, 2))
    note([[(n.name, n.stack_trace, n.meta["seq_nr"]) for n in graph.graph.nodes], graph.shape_env.format_guards()])
    note_graph(torch.export.export(programs.Patched(), (torch.ones(3, 2), torch.ones(2))).graph_module)

    def keys(graph, inputs):
        note(codecache.compiled_fx_graph_hash(graph, inputs, {}, [])[0])
        return graph

    def dynamo_graph(graph, inputs):
        note_graph(graph)
        return aot_autograd(fw_compiler=keys)(graph, inputs)

    def note_guards(guards):
        note(sorted(f"{guard.name} {guard.guard_type}" for guard in guards))
        return [True] * len(guards)

    x = programs.param(3, 2)
    options = {"guard_filter_fn": note_guards}
    torch.compile(programs.Patched(), backend=dynamo_graph, dynamic=True, options=options)(x, x[0] * 1).sum().backward()
    note([x.grad, torch.autograd._get_sequence_nr(), torch.rand(2), random.random()])
    note(torch._dynamo.convert_frame.FRAME_COUNTER)
    print(json.dumps(seen))
"""


def test_graphs_metadata_guards_numbers_and_random_state_are_the_same(tmp_path):
    off, on = (
        script(tmp_path, OBSERVER, GRAPHLOG=value, PYTHONPATH=ROOT / "tests")
        for value in ("0", "all")
    )
    assert off.returncode == 0, off.stderr
    assert re.fullmatch(r"graphlog: [\d,]+ events written to \S+", on.stderr.splitlines()[-1])
    assert "graphlog: warning" not in on.stderr
    assert "in forward" in off.stdout
    assert json.loads(on.stdout) == json.loads(off.stdout)


def torchs_functions():
    """Every function of the modules that we patch, and what each context manager calls."""
    import torch._dynamo.compiled_autograd
    import torch._inductor.codecache  # noqa: F401

    found = {}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.startswith("torch") and module else ():
            if type(value) is type(torchs_functions):
                found[name, key] = (
                    value,
                    *[c.cell_contents for c in value.__closure__ or () if _filled(c)][:1],
                )
            elif issubclass(type(value), type) and value.__module__ == name:
                found[name, key] = [
                    (k, v) for k, v in vars(value).items() if callable(v) or type(v) is staticmethod
                ]
    return found


def _filled(cell):
    return "empty" not in repr(cell) and callable(cell.cell_contents)


def test_disabling_restores_pytorch_exactly(tmp_path):
    programs.branches()
    torch.compiler.reset()
    before = torchs_functions()
    graphlog.enable("all,torch:recompiles", dir=tmp_path)
    try:
        assert torchs_functions() != before
        programs.branches()
    finally:
        graphlog.disable()
    after = torchs_functions()
    assert [key for key in before if after[key] != before[key]] == []


def test_someone_elses_wrapper_survives_and_ours_goes_quiet(monkeypatch):
    tracer, calls = torch.fx.proxy.TracerBase, []
    monkeypatch.setattr(tracer, "create_node", tracer.create_node)
    with graphlog.capture():
        ours = tracer.create_node
        tracer.create_node = theirs = lambda *args, **kwargs: (
            calls.append(1) or ours(*args, **kwargs)
        )
    assert tracer.create_node is theirs
    with graphlog.capture() as run:
        graph = programs.whole_step()
    assert len(named(run.events, "seq_nr.assigned")) == len(calls) == len(graph.graph.nodes)


def test_someone_elses_mock_gets_the_same_arguments():
    with mock.patch.object(torch.fx.Tracer, "trace") as trace, graphlog.capture():
        torch.fx.Tracer().trace("root")
    trace.assert_called_once_with("root")


def test_off_imports_no_dependency_and_patches_nothing(tmp_path):
    done = script(
        tmp_path,
        """
        import sys, torch
        print(sorted(name for name in sys.modules if name.startswith("graphlog")))
        import graphlog
        graphlog.register_artifact("mine", "")
        graphlog.get_artifact_logger(__name__, "mine").bind(a=1).debug("unheard")
        print([m for m in ("structlog", "msgspec", "opentelemetry", "duckdb", "graphlog.probes") if m in sys.modules])
        print(hasattr(torch.fx.proxy.TracerBase.create_node, "__wrapped__"))
        """,
    )
    assert done.stdout.splitlines() == [
        "['graphlog', 'graphlog.autoload', 'graphlog.version']",
        "[]",
        "False",
    ]
    assert done.stderr == ""


def test_on_does_not_import_dynamo_early(tmp_path):
    code = (
        "import sys, torch; print([m for m in ('torch._dynamo', 'opentelemetry', 'structlog') if "
        "m in sys.modules])"
    )
    assert python(tmp_path, "-c", code, GRAPHLOG="all").stdout == "[]\n"


def test_a_training_step_runs_none_of_our_code():
    layer = torch.nn.Linear(2, 2)
    model = torch.compile(layer, backend="aot_eager")

    def train():
        with annotate({"microbatch": 0}):
            torch.utils.checkpoint.checkpoint(model, param(1, 2), use_reentrant=False)[
                0
            ].sum().backward()

    files = set()
    with graphlog.capture("all") as run, graphlog.repairing():
        train()
        sys.setprofile(lambda frame, event, arg: files.add(frame.f_code.co_filename))
        try:
            train()
        finally:
            sys.setprofile(None)
    assert named(run.events, "meta.copied")
    assert any("runtime_wrappers" in file for file in files)
    assert [file for file in files if file.startswith(graphlog.__path__[0])] == []


def test_no_graph_node_or_tensor_is_kept_alive():
    def trace():
        x, label = param(3), torch.ones(1)

        def train(x):
            with annotate({"scale": label}):
                view = x.sin()[:2]
            return torch.autograd.grad(view.sum(), x)

        with preserve_node_meta():
            graph = make_fx(train)(x)
        return [weakref.ref(thing) for thing in (label, x, graph.graph, *graph.graph.nodes)]

    with graphlog.capture("all"):
        label, *references = trace()
        gc.collect()
        assert [reference() for reference in references if reference() is not None] == []
        # The freed graph's labels are read for the last time when the next trace starts.
        make_fx(lambda: None)()
        gc.collect()
        assert label() is None


class Hostile:
    def __getattribute__(self, name):
        if name in (
            "__class__",
            "__deepcopy__",
            "__reduce_ex__",
            "__reduce__",
            "__dict__",
            "__getstate__",
        ):
            return object.__getattribute__(self, name)
        raise AssertionError(name)

    def __repr__(self):
        raise AssertionError("repr")


def test_a_leaf_that_outlives_a_second_order_trace_compiles_as_before():
    def later_backward(recording):
        torch.compiler.reset()
        weight, graphs = param(2), []
        # held, as DistributedDataParallel does.
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        with recording:
            make_fx(lambda x: torch.autograd.grad((x * weight).sin().sum(), x, create_graph=True))(
                param(2)
            )
        with torch._dynamo.compiled_autograd._enable(
            lambda graph: graphs.append(graph.code) or graph
        ):
            (weight * 2).sum().backward()
        assert accumulator.variable is weight
        return graphs

    assert later_backward(graphlog.capture()) == later_backward(contextlib.nullcontext()) != []


def test_a_label_of_any_kind_is_recorded_without_running_it():
    cycle = []
    cycle.append(cycle)

    def model(x):
        labels = {
            "size": x.shape[0],
            "tensor": x,
            "hostile": Hostile(),
            "cycle": cycle,
            "long": "x" * 10**6,
            1: 2,
        }
        with annotate(labels):
            return x.sin()

    with graphlog.capture() as run, preserve_node_meta():
        graph = make_fx(model, tracing_mode="symbolic")(torch.ones(5))
    custom = named(run.events, "seq_nr.assigned", node="sin")[0]["custom"]
    assert custom.pop("long").endswith("[cut] 999000 more characters")
    assert custom == {
        "size": "<SymInt>",
        "tensor": "<FakeTensor>",
        "hostile": "<Hostile>",
        "cycle": ["[cut] a cycle"],
        "1": 2,
    }
    assert graph.shape_env.guards == []


def test_an_exception_passes_through_annotate_unchanged():
    error = StopIteration("mine")
    with graphlog.capture(), pytest.raises(StopIteration) as caught, annotate({"a": 1}):
        raise error
    assert caught.value is error
    assert "custom" not in torch.fx.traceback.current_meta


def test_threads_that_compile_in_turn_are_all_recorded():
    lock = threading.Lock()  # PyTorch's own tracing state cannot be shared

    def work(number):
        with lock:
            torch.compiler.reset()
            step(lambda x: x.sin() * number, param(2))

    with graphlog.capture() as run:
        threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert len({e["graph"] for e in named(run.events, "meta.copied") if "owner" in e}) == 3
    assert run.findings() == []
