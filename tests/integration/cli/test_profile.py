import gzip
import json
import os
import sys

import pytest

from support import ROOT, cli, script
from timed_model import LAYERS, UNIT, units

PROGRAM = """
    import sys, torch
    from timed_model import Block, Model

    model, x = Model(), torch.randn(4, 8)
    if "slower" in sys.argv:
        model.layers[1] = Block(40)
    compiled = torch.compile(model, backend=sys.argv[1])
    compiled(x).backward()
    with torch.profiler.profile() as profiler:
        compiled(x).backward()
    profiler.export_chrome_trace(sys.argv[2])
"""


def record(folder, name, backend, *args, **env):
    env |= {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path[1:]]),
        "GRAPHLOG_RUN": name,
    }
    done = script(
        folder, PROGRAM, backend, f"{name}.json", *args, GRAPHLOG="annotation,passes", **env
    )
    assert done.returncode == 0, done.stderr
    return folder / f"{name}.json", folder / "graphlog-runs" / name


def rows(*args):
    done = cli("profile", *args, "--json")
    assert done.returncode == 0, done.stderr
    return {row["name"]: row for row in json.loads(done.stdout)["rows"]}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return record(tmp_path_factory.mktemp("first"), "first", "aot_eager")


def test_the_written_trace_has_owners_and_nested_module_spans(first, tmp_path):
    trace, log = first
    output = tmp_path / "owners.json.gz"
    assert rows(trace, log, "-o", output) == rows(output, log)
    events = json.loads(gzip.decompress(output.read_bytes()))["traceEvents"]
    waits = [e for e in events if e["name"] == "timed::wait" and "owner" in e["args"]]
    order = [
        (0, "forward"),
        (1, "forward"),
        (2, "forward"),
        (2, "backward"),
        (1, "backward"),
        (0, "backward"),
    ]
    assert [
        (e["args"]["owner"], e["args"]["phase"], e["args"]["labels"])
        for e in sorted(waits, key=lambda e: e["ts"])
    ] == [
        (f"layers.{layer}.wait", phase, {"stage": 1} if layer == 1 else {})
        for layer, phase in order
    ]
    spans = [e for e in events if e.get("cat") == "graphlog_module" and e["ph"] == "X"]
    for wait in waits:
        around = [
            span["name"]
            for span in spans
            if 0 < wait["ts"] + wait["dur"] / 2 - span["ts"] < span["dur"]
        ]
        owner = wait["args"]["owner"]
        assert around == [wait["args"]["phase"], "layers", owner.removesuffix(".wait"), owner]


def test_the_trace_itself_is_never_overwritten(first):
    trace, log = first
    before = trace.read_bytes()
    assert cli("profile", trace, log, "-o", trace).returncode == 2
    assert trace.read_bytes() == before


def test_against_puts_what_got_slower_first(first, tmp_path):
    slower = record(tmp_path, "slower", "aot_eager", "slower")
    lines = cli("profile", *slower, "--against", *first, "--depth", 2).stdout.splitlines()
    first_layer = next(line for line in lines if "(Block" in line)
    assert first_layer.split()[:2] == ["layers.1", "(Block)"]
    assert " +" in first_layer
    assert "+" not in cli("profile", *first, "--against", *first).stdout


def test_a_log_without_the_calls_says_what_to_record(first):
    done = cli("profile", first[0], ROOT / "tests/data/version-1.jsonl.gz")
    assert (done.returncode, done.stdout) == (3, "")
    assert "Record with GRAPHLOG=annotation,passes" in done.stderr


@pytest.mark.slow
@pytest.mark.release
def test_a_cache_hit_is_joined_to_the_run_that_compiled_it_with_its_cpp_kernels(tmp_path):
    env = {
        "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache",
        "TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE": 1,
    }
    # Quicker to build.
    env |= {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0, "ATEN_CPU_CAPABILITY": "default"}
    _, miss = record(tmp_path, "miss", "inductor", **env)
    trace, hit = record(tmp_path, "hit", "inductor", **env)
    assert '"cache.hit"' in next(hit.glob("*.jsonl")).read_text()
    found = rows(trace, hit)
    for layer in range(LAYERS):
        for phase in ("forward", "backward"):
            assert found[f"layers.{layer}.wait"][phase] >= units(layer, phase) * UNIT
            assert found[f"layers.{layer}"][phase] > 0  # its sine, which is a C++ kernel
    kernel = next(
        name for name in rows(trace, hit, "--by", "kernel") if name.startswith("cpp_fused_sin")
    )
    assert "for these owners" in cli("why", kernel, hit).stdout

    miss.rename(tmp_path / "moved")
    done = cli("profile", trace, hit)
    assert (done.returncode, "GRAPHLOG_FRESH=1" in done.stderr) == (3, True)
