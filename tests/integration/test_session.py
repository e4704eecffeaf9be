"""Whole processes: how they start, fork and die, and that nothing of ours stops one."""

import re
import signal
import textwrap

import pytest

from logging_scripts import survives
from support import ROOT, cli, log_files, named, python, read_log, script

DEMO = ROOT / "examples/demo.py"


def test_one_variable_records_an_unmodified_script(tmp_path):
    done = python(tmp_path, DEMO, GRAPHLOG="annotation")
    (file,), events = log_files(tmp_path), read_log(tmp_path)
    assert (
        done.stderr == f"graphlog: {len(events)} events written to "
        f"{file.resolve().relative_to(tmp_path.resolve())}\n"
    )
    assert [
        line
        for line in file.read_text().splitlines()
        if "no_forward_match" in line and "demo.py" in line
    ]
    first, last = events[0], events[-1]
    assert (first["event"], first["command"][1:], "torch" in first["versions"]) == (
        "run.started",
        [str(DEMO)],
        True,
    )
    assert (last["event"], last["dropped"], sum(last["counts"].values())) == (
        "run.finished",
        0,
        len(events) - 1,
    )


def test_a_kill_in_the_middle_of_a_trace_loses_nothing(tmp_path):
    program = """
        import os, torch
        from torch.fx.experimental.proxy_tensor import make_fx

        with torch.fx.traceback.preserve_node_meta():
            make_fx(lambda x: (x.sin().cos(), os.kill(os.getpid(), 9)))(torch.ones(1))
    """
    assert script(tmp_path, program, GRAPHLOG=1).returncode == -signal.SIGKILL
    assert read_log(tmp_path)[-1]["node"] == "cos"
    done = cli("check", tmp_path / "graphlog-runs")
    assert (done.returncode, "killed" in done.stdout) == (3, True)


def test_an_unsupported_torch(tmp_path):
    program = """
        import torch, graphlog
        torch.__version__ = "2.9.1"
        graphlog.enable()
        torch.fx.symbolic_trace(torch.nn.ReLU())
        print("done")
    """
    assert "2.9.1 is not supported" in survives(script(tmp_path, program))
    assert read_log(tmp_path) == []


def test_filters_by_name_and_module(tmp_path):
    python(
        tmp_path,
        DEMO,
        GRAPHLOG=1,
        GRAPHLOG_EVENTS="meta.*,-meta.indexed",
        GRAPHLOG_MODULES="layers.1",
    )
    events = read_log(tmp_path)
    assert {e["event"] for e in events[1:-1]} == {"meta.copied", "meta.skipped"}
    assert {e.get("owner", e)["module"][:8] for e in events[1:-1]} == {"layers.1"}
    assert named(events, "meta.skipped", reason="no_forward_match")


@pytest.mark.slow
@pytest.mark.release
def test_beside_other_tools(tmp_path):
    """TORCH_LOGS, TORCH_TRACE, coverage.py, the profiler, DataLoader workers and Inductor's compile
    workers at once.
    """
    program = """
        import torch
        from torch._inductor.async_compile import AsyncCompile

        if __name__ == "__main__":
            assert AsyncCompile.process_pool().submit(int, "7").result() == 7
            model = torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")
            with torch.profiler.profile() as profile:
                for batch in torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2, num_workers=1):
                    model(batch).sum().backward()
            print(any("addmm" in event.name for event in profile.events()))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(program))
    env = {
        "TORCH_LOGS": "annotation",
        "TORCH_TRACE": tmp_path / "trace",
        "TORCHINDUCTOR_COMPILE_THREADS": 2,
    }
    done = python(
        tmp_path, "-m", "coverage", "run", "--include=train.py", "train.py", GRAPHLOG="all", **env
    )
    assert done.stdout == "True\n", done.stderr
    assert len(log_files(tmp_path)) == len(re.findall("^graphlog:", done.stderr, re.M)) == 1
    assert (
        len(named(read_log(tmp_path), "seq_nr.assigned"))
        == done.stderr.count("Assigning new_seq_nr")
        > 0
    )
    assert "aot_joint_graph" in next((tmp_path / "trace").iterdir()).read_text()
    assert (tmp_path / ".coverage").exists()
