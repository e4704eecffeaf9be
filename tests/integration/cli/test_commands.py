import json
import os
import sys
import textwrap

import pytest

from support import FORWARD, ROOT, cli, python, read_log, warnings_in

ARGUMENTS = """
    import sys, torch
    torch.fx.symbolic_trace(torch.nn.ReLU())
    print(__name__, sys.argv[1:])
    sys.exit(7)
"""


def test_run_ends_with_the_summary_and_the_check(tmp_path):
    done = python(tmp_path, "-m", "graphlog", "run", ROOT / "examples/demo.py")
    assert (done.returncode, done.stdout[:4], done.stdout.count("\n")) == (0, "loss", 1)
    assert f" {FORWARD} (" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("1 error (28 nodes)")
    # The README's first screen shows this very finding.
    finding = done.stderr[done.stderr.index("error[") :].replace(
        f"{ROOT}/examples/demo.py", "train.py"
    )
    assert finding.splitlines()[:3] == [
        line
        for line in (ROOT / "README.md").read_text().splitlines()
        if line in finding.splitlines()[:3]
    ]


@pytest.mark.parametrize(
    ("program", "autoload"), [(["train.py"], "0"), (["-m", "train"], "0"), (["-m", "train"], "1")]
)
def test_run_passes_arguments_and_the_exit_status_on(tmp_path, program, autoload):
    (tmp_path / "train.py").write_text(textwrap.dedent(ARGUMENTS))
    command = ["-m", "graphlog", "run", "--export", "json", *program, "--dir", "x", "-m", "y"]
    done = python(tmp_path, *command, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    assert (done.returncode, done.stdout) == (7, "__main__ ['--dir', 'x', '-m', 'y']\n")
    assert [e["node"] for e in read_log(tmp_path) if "node" in e] == ["input_1", "relu", "output"]


def test_doctor_attaches_every_probe_and_leaves_no_log(tmp_path):
    done = python(tmp_path, "-m", "graphlog", "doctor", "--json", GRAPHLOG="annotation")
    checks = json.loads(done.stdout)["checks"]
    assert (done.returncode, {check["status"] for check in checks}) == (0, {"ok"}), checks
    assert {"probes: tracing", "probes: ownership", "a trial compile"} <= {
        check["name"] for check in checks
    }
    assert list(tmp_path.iterdir()) == []


PROFILED = """
    import os, sys, torch
    from timed_model import Block, Model

    torch.distributed.init_process_group("gloo", init_method="file://" + os.path.abspath("store"),
                                         rank=int(os.environ["RANK"]), world_size=2)
    model = Model()
    model.layers = torch.nn.ModuleList(Block(3 * torch.distributed.get_rank()) for _ in range(3))
    for block in model.layers:
        block.compile(backend="aot_eager")
    model = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(8):
        model(torch.randn(4, 8, requires_grad=True)).backward()
"""


@pytest.mark.slow
@pytest.mark.release
def test_run_profiles_settled_steps_on_every_rank(tmp_path, free_port):
    (tmp_path / "train.py").write_text(textwrap.dedent(PROFILED))
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port}",
    ]
    env = {
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path[1:]]),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    done = python(tmp_path, "-m", "graphlog", "run", "--profile", *launch, "train.py", **env)
    assert done.returncode == 0, done.stderr
    assert "of wall time on ranks 0-1 (the mean of 3," in done.stderr
    assert "The others wait for rank 1" in done.stderr
    assert warnings_in(done.stderr) == []

    run = tmp_path / "graphlog-runs/latest"
    result = json.loads(cli("profile", run / "traces", run, "--json", "--rank", 1).stdout)
    rows = {row["name"]: row for row in result["rows"]}
    assert rows["(communication)"]["backward"] > 0
    for layer in range(3):  # they share one graph
        assert rows[f"layers.{layer}.wait"]["forward"] >= 3 * 4000
        assert rows[f"layers.{layer}.wait"]["backward"] >= 3 * 7000


RECOMPILES = """
    import torch
    from timed_model import Block

    compiled = torch.compile(Block(0), backend="aot_eager", dynamic=False)
    for sizes in ([1, 1], [2] * 4, [2] * 5):
        with torch.profiler.record_function("several steps"):
            for size in sizes:
                compiled(torch.randn(size, 8)).sum().backward()
                print(int(torch.autograd._profiler_enabled()), end="")
        print(end=" ")
"""


@pytest.mark.slow
def test_after_a_recompile_the_next_profiler_waits_for_the_ranges_of_the_last(tmp_path):
    """Otherwise PyTorch corrupts the heap when such a range ends."""
    (tmp_path / "train.py").write_text(textwrap.dedent(RECOMPILES))
    done = python(
        tmp_path, "-m", "graphlog", "run", "--profile", "train.py", PYTHONPATH=ROOT / "tests"
    )
    assert (done.returncode, done.stdout) == (0, "11 0000 11110 ")
    assert "the mean of 3," in done.stderr
