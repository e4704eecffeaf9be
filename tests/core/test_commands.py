import json
import textwrap

import pytest

from support import FORWARD, ROOT, cli, python, read_log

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
    finding = done.stderr[done.stderr.index("error[") :].replace(f"{ROOT}/", "")
    assert finding.splitlines()[:3] == [
        line for line in (ROOT / "README.md").read_text().splitlines() if line in finding.splitlines()[:3]
    ]


@pytest.mark.parametrize(("program", "autoload"), [(["train.py"], "0"), (["-m", "train"], "0"), (["-m", "train"], "1")])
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
    assert {"probes: tracing", "probes: ownership", "a trial compile"} <= {check["name"] for check in checks}
    assert list(tmp_path.iterdir()) == []


def test_doctor_without_torch_or_a_folder(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    done = python(tmp_path, "-m", "graphlog", "doctor", GRAPHLOG_DIR="torch.py/runs")
    assert done.returncode == 1
    assert "no torch here" in done.stdout
    assert "cannot write to" in done.stdout


@pytest.mark.parametrize(
    ("args", "says"),
    [(["chekc"], "Did you mean 'check'?"), (["run"], "name a script"), (["run", "x.py"], "no such file")],
)
def test_a_wrong_call(args, says):
    done = cli(*args)
    assert (done.returncode, says in done.stderr) == (2, True)
