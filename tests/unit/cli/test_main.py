import subprocess
import sys

import pytest

from support import cli, python


def test_doctor_without_torch_or_a_folder(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    done = python(tmp_path, "-m", "graphlog", "doctor", GRAPHLOG_DIR="torch.py/runs")
    assert done.returncode == 1
    assert "no torch here" in done.stdout
    assert "cannot write to" in done.stdout


@pytest.mark.parametrize(
    ("args", "says"),
    [
        (["chekc"], "Did you mean 'check'?"),
        (["run"], "name a script"),
        (["run", "x.py"], "no such file"),
    ],
)
def test_a_wrong_call(args, says):
    done = cli(*args)
    assert (done.returncode, says in done.stderr) == (2, True)


def test_head_ends_it_quietly(demo):
    command = [
        sys.executable,
        "-m",
        "graphlog",
        "query",
        "--csv",
        "SELECT node FROM events, range(2000)",
    ]
    with subprocess.Popen(
        command, cwd=demo, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout.readline() == b"node\n"
        child.stdout.close()
        assert child.stderr.read() == b""


def test_reading_does_not_import_torch(tmp_path, demo):
    program = """
import sys
from graphlog.cli import main
for command in (["query", "SELECT 1"], ["export", "--to", "parquet"], ["export", "--to", "perfetto"], ["report"]):
    assert main(command) == 0
assert "torch" not in sys.modules
"""
    done = python(tmp_path, "-c", program, GRAPHLOG_DIR=demo / "graphlog-runs")
    assert done.returncode == 0, done.stderr
