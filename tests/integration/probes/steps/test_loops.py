"""`run --profile` on whole loops, whose times and sizes are known by construction."""

import json
from pathlib import Path

import pytest

from support import cli, python

LOOPS = Path(__file__).with_name("loops.py")
MIB = 2**20


def profiled(folder, *program, options=(), **env):
    done = python(folder, "-m", "graphlog", "run", "--profile", *options, *program, **env)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return folder / "graphlog-runs"


def answer(*arguments, status=0):
    done = cli(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def rows_of(result):
    return {row["name"]: row for row in result["rows"]}


def test_a_step_is_a_whole_turn_and_all_of_it_has_an_owner(tmp_path, collector):
    run = profiled(
        tmp_path,
        LOOPS,
        "accumulation_with_evaluation",
        **collector.env | {"GRAPHLOG_EXPORT": "json,otel"},
    )
    result = answer("profile", run)
    rows, steps = rows_of(result), result["steps"]
    assert (steps, result["contents"]) == (2, "4 forward and backward passes, 1 SlowSGD update")
    assert 80_000 <= rows["0"]["forward"] / steps < 120_000
    assert 50_000 <= result["optimizer"] / steps <= result["outside"] / steps
    product = 2 * 16 * 64 * 64
    # The first layer's input needs no gradient.
    assert [rows[name]["flops"] / steps for name in ("1.0.proj", "2.proj")] == [
        8 * product,
        12 * product,
    ]
    assert rows["2.proj"]["backward"] > 0
    in_rows = sum(
        row[phase] for row in rows.values() for phase in ("forward", "backward", "recompute")
    )
    trace = json.loads(next(run.glob("latest/traces/*")).read_text())["traceEvents"]
    wall = sum(
        {
            e["name"]: e["dur"]
            for e in trace
            if e.get("name") in ("ProfilerStep#3", "ProfilerStep#4")
        }.values()
    )
    assert in_rows + result["outside"] + result["unattributed"] == pytest.approx(wall, rel=1e-3)

    live = collector.take()
    assert cli("export", "--to", "otel", run).returncode == 0
    for spans in (live, collector.take()):
        step = next(span for span in spans if span.name == "step 3")
        layer = next(span for span in spans if span.name == "2" and span.parent_id == step.id)
        assert layer.attributes["graphlog.flops"] == 12 * product
        assert step.attributes["graphlog.peak_bytes"] == answer("memory", run)["peak"]["bytes"]
        assert {span.trace_id for span in spans} == {step.trace_id}


@pytest.mark.parametrize(
    ("name", "unit", "contents"),
    [
        ("two_optimizers", "step", "3 forward and backward passes, 2 SGD updates"),
        ("compiled_optimizer", "step", "1 forward and backward pass, 1 Adam update"),
        ("eager_inference", "call", "1 call without a backward"),
    ],
)
def test_what_a_step_holds(tmp_path, name, unit, contents):
    result = answer("profile", profiled(tmp_path, LOOPS, name, options=("--steps", 2)))
    assert (result["steps"], result["unit"], result["contents"]) == (2, unit, contents)


def test_graph_breaks_and_recompiles_are_named_with_their_lines(tmp_path):
    lines = LOOPS.read_text().splitlines()
    line = next(
        number
        for number, text in enumerate(lines, 1)
        if "graph_break()" in text and "torch" in text
    )
    found = answer("profile", profiled(tmp_path, LOOPS, "graph_break"))["interruptions"]
    assert any(each.startswith("graph break") and f"loops.py:{line})" in each for each in found)
    assert any(each.startswith("1 recompile of") for each in found)


@pytest.mark.parametrize(
    "name", ["ends_on_a_thread", "another_profiler", "forks", "works_after_training"]
)
def test_the_profiler_ends_in_time_and_does_no_harm(tmp_path, name):
    (trace,) = profiled(tmp_path, LOOPS, name).glob("latest/traces/*")
    assert trace.stat().st_size < 500_000


def test_the_slowest_rank_is_the_one_that_the_others_wait_for(tmp_path):
    launch = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        2,
    )
    run = profiled(tmp_path, *launch, LOOPS, "straggler")
    result = answer("profile", run)
    assert result["slowest_rank"] == 1
    assert len({rows_of(result)[f"{layer}.proj"]["flops"] for layer in range(3)}) == 1
    assert "Its extra time is in outside" in cli("profile", run).stdout


def test_every_call_of_a_shared_graph_is_measured(tmp_path):
    run = profiled(tmp_path, LOOPS, "shared_graph")
    saved = {row["name"]: row["saved"] for row in answer("memory", run)["rows"] if row["saved"]}
    assert saved == dict.fromkeys("0123", MIB)
    assert cli("memory", run, "--max", "2MiB").returncode == 1
    next(run.glob("latest/memory/*")).unlink()
    for limit in (("--max", "2MiB"), ("--max-peak", "1GiB"), ("--fit", "1GiB")):
        done = cli("memory", run, *limit)
        assert (done.returncode, "graphlog run --profile" in done.stderr) == (3, True)


def allocators_peak(folder, *checkpointed):
    assert python(folder, LOOPS, "wide", *checkpointed).returncode == 0
    events = json.loads((folder / "whole.json").read_text())["traceEvents"]
    return max(e["args"]["Total Allocated"] for e in events if e.get("name") == "[memory]")


def test_the_peak_is_the_allocators_and_the_advice_holds(tmp_path):
    run, truth = profiled(tmp_path, LOOPS, "wide"), allocators_peak(tmp_path)
    peak = answer("memory", run)["peak"]
    assert peak["bytes"] == pytest.approx(truth, rel=0.001)
    assert sum(peak["kinds"].values()) == sum(row["bytes"] for row in peak["rows"]) == peak["bytes"]
    weights = 4 * sum(33 * width + 16 for width in (512, 2048, 256, 1024))
    assert peak["kinds"]["parameters"] == weights
    assert peak["kinds"]["optimizer"] == pytest.approx(2 * weights, rel=0.001)
    assert (peak["measured"], peak["phase"]) == (True, "backward")
    assert [cli("memory", run, "--max-peak", truth + more).returncode for more in (-MIB, MIB)] == [
        1,
        0,
    ]
    own_trace = answer("memory", "--trace", tmp_path / "whole.json", run)["peak"]
    assert own_trace["bytes"] == truth

    assert answer("memory", run, "--fit", truth + MIB)["fit"]["checkpoint"] == []
    assert answer("memory", run, "--fit", MIB, status=1)["fit"]["checkpoint"] == []
    fit = answer("memory", run, "--fit", "27MiB")["fit"]
    real = allocators_peak(tmp_path, *fit["checkpoint"])
    assert real <= 27 * MIB < truth
    assert fit["peak"] == pytest.approx(real, rel=0.05)

    assert cli("export", "--to", "perfetto", run, "-o", tmp_path / "out.json").returncode == 0
    counters = [
        e for e in json.loads((tmp_path / "out.json").read_text())["traceEvents"] if e["ph"] == "C"
    ]
    assert max(sum(each["args"].values()) for each in counters) == peak["bytes"]
