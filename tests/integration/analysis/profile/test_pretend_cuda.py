"""The GPU path, on Inductor's real CUDA code and a device whose kernels take 10 us each."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from support import ROOT, cli, python

PROGRAMS = ROOT / "tests/pretend_cuda/gpu_programs.py"
TRITON = Path(sys.prefix, "triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (TRITON.is_dir() and torch.__version__.startswith("2.13")) or torch.version.cuda,
        reason="the pretend device needs Triton and a CPU-only torch 2.13",
    ),
]


def on_pretend_cuda(folder, *arguments):
    path = os.pathsep.join(filter(None, [str(TRITON), os.environ.get("PYTHONPATH")]))
    done = python(folder, *arguments, PYTHONPATH=path)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()[-1] if done.stdout else ""


def test_each_kernel_goes_to_its_module(tmp_path):
    results = json.loads(on_pretend_cuda(tmp_path, PROGRAMS, "joins"))
    right = {"first": 10, "middle": 10, "last": 10, "gaps": 0, "flops": 2 * 2 * 32 * 64 * 64}
    for name in ("replayed", "partitioned", "same names"):
        assert results[name].pop("(copies into CUDA graphs)") >= 10
    workspace, lost = results.pop("workspace"), results.pop("lost")
    assert results == dict.fromkeys(results, right)
    assert (workspace["middle"], workspace["gaps"]) == (20, 0)
    assert (lost["first"], lost["middle"], lost.get("last"), lost["gaps"]) == (10, 10, None, 1)


def test_a_training_step_has_its_kernels_and_the_allocators_peak(tmp_path):
    peak = on_pretend_cuda(tmp_path, "-m", "graphlog", "run", "--profile", PROGRAMS, "training")
    run = tmp_path / "graphlog-runs"
    result = json.loads(cli("profile", run, "--json").stdout)
    times = {r["name"]: (round(r["forward"] / 3), round(r["backward"] / 3)) for r in result["rows"]}
    assert (times["first"], times["middle"], times["last"]) == ((10, 10), (10, 10), (10, 20))
    timeline = result["timeline"]
    assert timeline["busy"] == pytest.approx(result["total"])
    assert sum(timeline["idle_by_cause"].values()) == pytest.approx(timeline["idle"], rel=1e-3)
    assert json.loads(cli("memory", run, "--json").stdout)["peak"]["bytes"] == int(peak)


def test_a_programs_own_capture_is_left_alone_and_its_replays_are_no_part_of_a_step(tmp_path):
    kernels = on_pretend_cuda(tmp_path, "-m", "graphlog", "run", "--profile", PROGRAMS, "own_graph")
    result = json.loads(cli("profile", tmp_path / "graphlog-runs", "--json").stdout)
    assert result["total"] / result["steps"] == pytest.approx(10 * int(kernels))
