"""What each probe says."""

import json

import jsonschema
import pytest
import torch
from torch._functorch._aot_autograd import utils as aot_utils
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
import programs
from graphlog.format.events import KINDS, Event, verdict_of
from graphlog.probes.sites import nodes
from graphlog.probes.tracing import places
from programs import param, step
from support import ROOT, named, warnings_in


def record(program, *artifacts):
    torch.compiler.reset()
    with graphlog.capture(*artifacts) as run:
        program()
    return run.events


@pytest.mark.parametrize("program", programs.ALL)
def test_real_logs_fit_the_published_schema(program):
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/schema.json").read_text()))
    # One line of each shape.
    shapes = {(e["event"], *e): e for e in record(program, "annotation,grad_fn")}
    for event in json.loads(json.dumps(list(shapes.values()))):
        validator.validate(event)
        assert event["event"] in KINDS
        assert set(event) <= set(Event.__annotations__)


def test_a_backward_node_from_its_number_to_its_copy():
    events = record(programs.fan_out)
    (forward,) = named(events, "meta.indexed", node="addmm")
    (made,) = named(events, "seq_nr.assigned", node="mm_2")
    (copied,) = named(events, "meta.copied", node="mm_2")
    assert (made["source"], made["grad_fn"]) == ("grad_fn", "AddmmBackward0")
    assert made["seq_nr"] == made["grad_fn_seq_nr"] == forward["seq_nr"]
    assert {"partitioner_tag", "stack_trace"} <= set(made["inherited"])
    assert len(made["inputs"]) == 2
    assert "custom" not in made
    assert (copied["source"], copied["from_node"], copied["overwritten"]) == (
        "forward_node",
        "addmm",
        {},
    )
    assert copied["fields"] == ["fwd_nn_module_stack", "fwd_source_fn_stack", "custom"]
    assert (copied["custom"], copied["module"], copied["compile_id"]) == (
        {"part": "attention"},
        "query",
        "0/0",
    )
    assert (copied["file"], copied["line"]) == (programs.__file__, forward["line"])


def test_accumulation_is_tagged_and_skipped():
    events = record(programs.fan_out)
    assert [e["node"] for e in named(events, "gradient_acc.tagged")] == ["add"]
    assert [e["role"] for e in named(events, "meta.skipped", reason="gradient_accumulation")] == [
        "accumulation"
    ]


@pytest.mark.parametrize(
    ("recorded", "path"),
    [
        ("L['self']", ""),
        ("L['self'].layers[0].mlp", "layers.0.mlp"),
        ("L['self']._modules['layers']._modules['0']", "layers.0"),
        ("getattr(getattr(L['self'], 'a'), '0').b", "a.0.b"),
        ("L['args'][0].h.1.forward.__closure__[0].cell_contents.__self__.mlp", "h.1.mlp"),
        ("G['model'].head", "model.head"),
        ("L.encoder", "L.encoder"),
    ],
)
def test_a_module_path_reads_as_named_modules_gives_it(recorded, path):
    assert places.module_path(recorded) == path


def test_a_duplicate_names_the_node_that_won():
    events = record(lambda: step(lambda x: x.sin() * (x > 0), param(2)))
    assert (
        named(events, "meta.skipped", node="gt", reason="duplicate_seq_nr")[0]["from_node"] == "sin"
    )


def test_a_regenerated_view_takes_from_its_replay_node():
    events = record(programs.rebuilt_view)
    (copy,) = named(events, "meta.copied", source="replay_node", target="aten.slice.Tensor")
    (original,) = named(events, "seq_nr.assigned", node=copy["from_node"], graph=copy["graph"])
    assert copy["fields"] == ["seq_nr", "custom", "stack_trace"]
    assert (copy["seq_nr"], copy["line"], copy["custom"]) == (
        original["seq_nr"],
        original["line"],
        {"part": "fill"},
    )
    assert copy["overwritten"]["custom"] == {"part": "read"}


def test_an_overwritten_label_is_kept_in_the_log():
    (copy,) = named(record(programs.label_in_backward), "meta.copied", node="neg")
    assert copy["overwritten"] == {"custom": {"collective": "reduce_scatter"}}
    assert copy["custom"] == {"collective": "all_gather"}


def test_compiled_autograd_renames_and_reuses():
    first, second = named(record(programs.inlined_twice), "node.renamed", old_name="div")
    aot_id = first["aot_id"]
    assert [(e["node"], e["reuse"]) for e in (first, second)] == [
        (f"aot{aot_id}_div", 0),
        (f"aot{aot_id}_1_div", 1),
    ]


def test_a_leak_names_the_trace_that_left_it():
    events = record(programs.after_a_failed_backward)
    failed, second = named(events, "graph.finished")
    assert "refused" in failed["error"]
    (leak,) = named(events, "state.leaked")
    assert (leak["what"], leak["left_by"], leak["graph"]) == (
        "callback_set",
        failed["graph"],
        second["graph"],
    )


def test_a_leak_names_the_thread_that_set_it():
    (leak,) = named(record(programs.label_of_another_thread), "state.leaked")
    assert (leak["node"], leak["thread"], leak["leaked"]) == ("log", "loader", {"batch": 7})


def test_a_label_that_another_thread_set_before_the_first_trace():
    with graphlog.capture() as run, programs.labelled_elsewhere({"batch": 1}), preserve_node_meta():
        make_fx(lambda x: x.cos())(torch.ones(1))
    assert named(run.events, "state.leaked", node="cos")[0]["thread"] == "loader"


def test_grad_fn_is_off_by_default():
    assert not named(record(programs.fan_out), "grad_fn.entered")
    events = [e for e in record(programs.fan_out, "grad_fn") if e["artifact"] == "grad_fn"]
    assert [(e["event"], e["grad_fn"]) for e in events[:2]] == [
        ("grad_fn.entered", "SubBackward0"),
        ("grad_fn.left", "SubBackward0"),
    ]


@pytest.mark.parametrize(
    ("program", "purposes"),
    [
        (programs.output_donates, {"dynamo", "dynamo_subgraph", "joint", "subgraph"}),
        (programs.exported, {"export", "inference"}),
        (programs.exported_joint, {"joint"}),
        (programs.whole_step, {"make_fx"}),
        (programs.inlined_twice, {"dynamo", "joint", "compiled_autograd"}),
        (lambda: torch.fx.symbolic_trace(torch.nn.ReLU()), {"symbolic_trace"}),
    ],
)
def test_each_graph_has_a_purpose_and_an_id_of_its_own(program, purposes):
    events = record(program)
    started = named(events, "graph.started")
    assert {e["purpose"] for e in started} - {"internal"} == purposes
    assert sorted({e["graph"] for e in started}) == sorted(
        e["graph"] for e in named(events, "graph.finished")
    )


def test_inductors_patterns_are_marked_and_not_judged():
    from torch._inductor.pattern_matcher import joint_fwd_bwd

    with graphlog.capture() as run:
        joint_fwd_bwd(assigns, [param(3)])
    assert {e["purpose"] for e in run.events if "node" in e} == {"pattern"}
    assert run.findings() == []


def assigns(x):
    x = x.clone()
    x[:1] = 0
    return x


def test_a_failed_compile_keeps_its_events_and_says_why():
    def backend(graph, inputs):
        raise OverflowError("too big")

    with graphlog.capture() as run, pytest.raises(Exception, match="too big"):
        torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(1))
    assert named(run.events, "node.created", node="sin")
    assert "too big" in named(run.events, "phase.finished", phase="backend")[0]["error"]
    assert "too big" in named(run.events, "compile.finished")[0]["error"]


def test_recompiles_are_told_apart():
    def program():
        model = torch.compile(lambda x: x.sin(), backend="aot_eager")
        model(param(2)), model(param(2, 2))

    assert [e["compile_id"] for e in named(record(program), "copy.started")] == ["0/0", "0/1"]


def test_a_label_is_recorded_as_it_was_at_the_time():
    layers = [1]

    def model(x):
        with annotate({"layers": layers}):
            x = x.sin()
            layers.append(2)
            return x.cos()

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(model)(torch.ones(1))
    assert [e["custom"] for e in named(run.events, "seq_nr.assigned") if "custom" in e] == [
        {"layers": [1]},
        {"layers": [1, 2]},
    ]


def test_if_pytorch_stops_copying_the_log_does_not_claim_a_copy(monkeypatch):
    monkeypatch.setattr(
        aot_utils, "_copy_metadata_to_bw_nodes_in_subgraph", lambda graph, donors: None
    )
    with graphlog.capture() as run:
        programs.fan_out()
    assert not named(run.events, "meta.copied")
    assert verdict_of(named(run.events, "meta.skipped", node="mm")[0]) == "unknown"
    assert "unexplained-verdict" in {f["rule"] for f in run.findings()}


def test_if_pytorch_numbers_differently_the_source_is_unknown(monkeypatch):
    create_node = torch.fx.proxy.TracerBase.create_node

    def renumbering(*args, **kwargs):
        node = create_node(*args, **kwargs)
        node.meta["seq_nr"] = 10**9
        return node

    monkeypatch.setattr(torch.fx.proxy.TracerBase, "create_node", renumbering)
    assert {e["source"] for e in named(record(programs.whole_step), "seq_nr.assigned")} == {
        "unknown"
    }


def test_a_probe_that_cannot_attach_warns_once_and_the_rest_go_on(monkeypatch, capsys):
    import torch._dynamo.compiled_autograd as compiled_autograd

    monkeypatch.delenv("GRAPHLOG_DEBUG")
    monkeypatch.delattr(compiled_autograd.AutogradCompilerInstance, "proxy_call_aot_backward")
    events = record(programs.fan_out)
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "proxy_call_aot_backward" in warning
    assert named(events, "probe.failed")
    assert named(events, "meta.copied")


def test_a_probe_that_raises_is_counted_and_the_job_goes_on(monkeypatch, capsys):
    monkeypatch.delenv("GRAPHLOG_DEBUG")
    monkeypatch.setattr(nodes, "node_fields", lambda *args: 1 / 0)
    with graphlog.capture() as run:
        graph = programs.whole_step()
    assert len(warnings_in(capsys.readouterr().err)) == 1
    assert run.events[-1]["dropped"] == len(graph.graph.nodes)


def test_graphlog_debug_raises_a_probes_fault_with_its_traceback(monkeypatch):
    monkeypatch.setenv("GRAPHLOG_DEBUG", "1")
    monkeypatch.setattr(nodes, "node_fields", lambda *args: 1 / 0)
    with graphlog.capture(), pytest.raises(ZeroDivisionError) as caught:
        programs.whole_step()
    assert "_created" in [entry.name for entry in caught.traceback]
