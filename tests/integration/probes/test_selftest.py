"""`doctor` fails when PyTorch stops matching something that we assume about it."""

import pytest
from torch._functorch._aot_autograd import graph_capture

import graphlog
from graphlog.probes import selftest, torch_api, trials
from graphlog.probes.tracing import views


def errors(monkeypatch, trial):
    monkeypatch.setattr(trials, "TRIALS", [each for each in trials.TRIALS if each.name == trial])
    return [detail for status, _, detail in selftest.results(graphlog.capture) if status == "error"]


def test_a_caller_that_pytorch_has_renamed(monkeypatch):
    function = graph_capture.aot_dispatch_autograd_graph
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="renamed"))
    assert any('"purpose": "joint"' in error for error in errors(monkeypatch, "a training compile"))


@pytest.mark.parametrize(
    ("table", "name", "trial"),
    [
        ("PHASE_BY_TIMER", "build_guards", "a training compile"),
        ("PURPOSE_BY_CALLER", "aot_dispatch_base_graph", "an inference compile"),
        ("PURPOSE_BY_CALLER", "_export_to_aten_ir_make_fx", "an export"),
    ],
)
def test_a_timer_or_a_caller_that_no_longer_matches(monkeypatch, table, name, trial):
    ours = getattr(torch_api, table)[name]
    monkeypatch.delitem(getattr(torch_api, table), name)
    assert [ours in error for error in errors(monkeypatch, trial)] == [True]


def never(*args):
    return False


@pytest.mark.parametrize(
    ("module", "name", "changed", "trial"),
    [
        (torch_api, "DYNAMO_TRACER", "Renamed", "a training compile"),
        (torch_api, "REGENERATED", "renamed", "a training compile"),
        (torch_api, "is_backward_tag", never, "a training compile"),
        (torch_api, "COMPILED_AUTOGRAD_FRAME", "renamed", "compiled autograd"),
        (torch_api, "aot_node_prefix", lambda *args: "renamed", "compiled autograd"),
        (torch_api, "is_pattern_matcher", never, "an Inductor pattern"),
        (torch_api, "forward_code_of", never, "an autograd.Function"),
        (torch_api, "is_copy_slices", never, "a whole step under make_fx"),
        (torch_api, "is_reentrant_checkpoint", never, "a whole step under make_fx"),
        (views, "is_as_strided_backward", never, "a whole step under make_fx"),
    ],
)
def test_a_frame_or_an_autograd_node_that_no_longer_matches(
    monkeypatch, module, name, changed, trial
):
    monkeypatch.setattr(module, name, changed)
    assert errors(monkeypatch, trial)


def test_a_name_that_has_left_inductors_source(monkeypatch):
    monkeypatch.setattr(
        torch_api, "IN_SOURCE", [*torch_api.IN_SOURCE, ("_inductor/graph.py", '"Renamed.run"')]
    )
    assert errors(monkeypatch, None) == ['torch/_inductor/graph.py lacks "Renamed.run"']


def test_every_trial_passes_on_the_installed_torch():
    assert [result for result in selftest.results(graphlog.capture) if result[0] != "ok"] == []
