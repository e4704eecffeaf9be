"""Whole processes: how they start, fork and die, and that nothing of ours stops one."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from support import ROOT, cli, log_files, named, python, read_log, script, warnings_in

DEMO = ROOT / "examples/demo.py"
# These need no torch, which keeps them quick.
LOGGER = """
    import os, sys, graphlog
    graphlog.register_artifact("mine", "My own artifact")
    log = graphlog.get_artifact_logger(__name__, "mine")
"""
BUSY = LOGGER + "    for i in range(500): log.info('tick', i=i)\n    print('done')\n"


def survives(done):
    """The job's output and exit status are its own, and it was warned once. Returns the warning."""
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    (warning,) = warnings_in(done.stderr)
    return warning


def test_one_variable_records_an_unmodified_script(tmp_path):
    done = python(tmp_path, DEMO, GRAPHLOG="annotation")
    (file,), events = log_files(tmp_path), read_log(tmp_path)
    assert (
        done.stderr == f"graphlog: {len(events)} events written to {file.resolve().relative_to(tmp_path.resolve())}\n"
    )
    assert [line for line in file.read_text().splitlines() if "no_forward_match" in line and "demo.py" in line]
    first, last = events[0], events[-1]
    assert (first["event"], first["command"][1:], "torch" in first["versions"]) == ("run.started", [str(DEMO)], True)
    assert (last["event"], last["dropped"], sum(last["counts"].values())) == ("run.finished", 0, len(events) - 1)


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


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_write_files_of_their_own_and_a_silent_one_none(tmp_path, method):
    program = f"""{LOGGER}
    import multiprocessing
    def work(talk):
        if talk:
            log.info("child")
    if __name__ == "__main__":
        log.info("parent")
        for talk in (True, False):
            child = multiprocessing.get_context({method!r}).Process(target=work, args=(talk,))
            child.start(), child.join()
        log.info("parent")
    """
    script(tmp_path, program, GRAPHLOG="mine")
    files = [[json.loads(line)["event"] for line in file.read_text().splitlines()] for file in log_files(tmp_path)]
    assert sorted(files) == [
        ["run.started", "child", "run.finished"],
        ["run.started", "parent", "parent", "run.finished"],
    ]


def test_a_child_in_another_working_folder_joins_the_run_unless_it_has_a_folder_of_its_own(tmp_path):
    program = f"""{LOGGER}
    import subprocess
    log.info("child" if sys.argv[1:] else "parent")
    if not sys.argv[1:]:
        os.mkdir("work")
        for env in ({{}}, {{"GRAPHLOG_DIR": "own"}}):
            subprocess.run([sys.executable, __file__, "child"], cwd="work", env=os.environ | env)
    """
    script(tmp_path, program, GRAPHLOG="mine")
    assert sorted(e["event"] for e in read_log(tmp_path) if e["artifact"] == "mine") == ["child", "parent"]
    assert os.listdir(tmp_path / "work") == ["own"]


def test_a_named_run_that_is_started_again_follows_the_working_folder(tmp_path):
    program = f"""{LOGGER}
    for folder in ("first", "second"):
        os.mkdir(folder), os.chdir(folder)
        graphlog.enable("mine", run="same")
        log.info(folder)
    """
    script(tmp_path, program)
    assert [len(named(read_log(tmp_path / place), "second")) for place in ("first", "first/second")] == [0, 1]


def test_a_fork_while_another_thread_writes_does_not_hang(tmp_path):
    program = f"""{LOGGER}
    import threading
    log.info("first")
    threading.Thread(target=lambda: [log.info("noise") for _ in range(20_000)], daemon=True).start()
    for _ in range(10):
        if not (pid := os.fork()):
            log.info("child")
            os._exit(0)
        os.waitpid(pid, 0)
    """
    script(tmp_path, program, GRAPHLOG="mine", timeout=60)
    assert len({e["pid"] for e in named(read_log(tmp_path), "child")}) == 10


def test_a_process_with_nothing_to_say_leaves_nothing(tmp_path):
    assert "0 events" in script(tmp_path, LOGGER, GRAPHLOG="mine").stderr
    assert not (tmp_path / "graphlog-runs").exists()


def test_a_full_disk(tmp_path):
    limit = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    done = script(tmp_path, "\n" + limit + BUSY, GRAPHLOG="mine", PYTHONDONTWRITEBYTECODE=1)
    assert "cannot write" in survives(done)
    dropped = int(re.search(r"(\d+) dropped by json", done.stderr)[1])
    assert len(read_log(tmp_path)) + dropped == 502


def test_an_unwritable_folder(tmp_path):
    (tmp_path / "file").touch()
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_DIR="file/runs")
    assert "file/runs" in survives(done)
    assert "502 dropped" in done.stderr


def test_the_size_cap_says_when_it_bites(tmp_path):
    assert "GRAPHLOG_MAX_SIZE" in survives(script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_MAX_SIZE="10kB"))
    events = read_log(tmp_path)
    assert [e["event"] for e in events[-2:]] == ["log.capped", "run.finished"]
    assert events[-1]["dropped"] + len(named(events, "tick")) == 500
    assert log_files(tmp_path)[0].stat().st_size < 11_500


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_a_closed_pipe(tmp_path, action):
    source = f"import signal; signal.signal(signal.SIGPIPE, signal.{action})" + textwrap.dedent(BUSY)
    (tmp_path / "train.py").write_text(source + "assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])")
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "GRAPHLOG": "mine", "GRAPHLOG_EXPORT": "console,json"}
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, stderr=writer, stdout=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stdout) == (0, b"done\n")
    events = read_log(tmp_path)
    assert (len(events), events[-1]["dropped_by"]) == (502, {"console": 501})


def test_the_log_does_not_stand_in_for_a_closed_standard_stream(tmp_path):
    program = f"""{LOGGER}
    os.close(0), os.close(1)
    log.info("first")
    assert [os.open(os.devnull, os.O_RDWR) for _ in range(2)] == [0, 1]
    """
    done = script(tmp_path, program, GRAPHLOG="mine")
    assert (done.returncode, len(read_log(tmp_path))) == (0, 3), done.stderr


def test_a_stack_that_was_too_deep_does_not_end_the_log(tmp_path):
    program = f"""{LOGGER}
    from graphlog import hub

    def emit_at_every_depth():
        hub.emit([{{"event": "deep"}}], None, "mine")
        emit_at_every_depth()

    log.info("first")
    for _ in range(3):
        try:
            emit_at_every_depth()
        except RecursionError:
            log.info("afterwards")
    """
    done = script(tmp_path, program, GRAPHLOG="mine")
    assert (warnings_in(done.stderr), len(named(read_log(tmp_path), "afterwards"))) == ([], 3)


CLOSES_ALL = f"""{LOGGER}
    import shutil
    log.info("before")
    os.closerange(3, 256)
    results = [open(f"result-{{number}}", "w") for number in range(8)]
    if "removes" in sys.argv:
        shutil.rmtree("graphlog-runs")
    if "logs" in sys.argv:
        log.info("after")
    graphlog.disable()
    for file in results:
        print("mine", end="", file=file, flush=True)
    print("done")
"""


@pytest.mark.parametrize("then", [["logs"], [], ["removes", "logs"]], ids=str)
def test_a_job_that_closes_all_descriptors_keeps_its_files_to_itself(tmp_path, then):
    done = script(tmp_path, CLOSES_ALL, *then, GRAPHLOG="mine")
    assert {file.read_text() for file in tmp_path.glob("result-*")} == {"mine"}
    if "removes" in then:
        assert "the job closed it" in survives(done)
        assert "2 dropped by json" in done.stderr
    else:
        assert (done.returncode, warnings_in(done.stderr)) == (0, [])
        assert [e["event"] for e in read_log(tmp_path)[1:]] == ["before", *["after"] * len(then), "run.finished"]


@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({"GRAPHLOG": "mine,anotation"}, "Did you mean 'annotation'?"),
        ({"GRAPHLOG": "mine,mien"}, "Did you mean 'mine'?"),
        ({"GRAPHLOG_EXPORT": "jsn"}, "Did you mean 'json'?"),
        ({"GRAPHLOG_CONFIG": "missing.toml"}, "missing.toml is ignored: No such file"),
        ({"GRAPHLOG_RANKS": "first"}, "GRAPHLOG_RANKS is ignored"),
    ],
)
def test_a_bad_setting_warns_once_and_the_log_is_whole(tmp_path, env, says):
    assert says in survives(script(tmp_path, BUSY, **{"GRAPHLOG": "mine", **env}))
    assert len(read_log(tmp_path)) == 502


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


def test_help_lists_the_users_artifacts_too(tmp_path):
    assert re.search(r"annotation +Every.*\n(.*\n)*  mine +My own", script(tmp_path, LOGGER, GRAPHLOG="help").stderr)


@pytest.mark.parametrize(("rank", "lines"), [(0, 502), (3, 0), (5, 502)])
def test_only_the_chosen_ranks_record(tmp_path, rank, lines):
    script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_RANKS="0,4-7", RANK=rank)
    assert [e["rank"] for e in read_log(tmp_path)] == [rank] * lines


def test_filters_by_name_and_module(tmp_path):
    python(tmp_path, DEMO, GRAPHLOG=1, GRAPHLOG_EVENTS="meta.*,-meta.indexed", GRAPHLOG_MODULES="layers.1")
    events = read_log(tmp_path)
    assert {e["event"] for e in events[1:-1]} == {"meta.copied", "meta.skipped"}
    assert {e.get("owner", e)["module"][:8] for e in events[1:-1]} == {"layers.1"}
    assert named(events, "meta.skipped", reason="no_forward_match")


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_the_console_on_a_terminal(tmp_path, env, coloured):
    source = LOGGER + "    log.info('one', node='a', text='\\x1b[2J\\nfake')\n    log.info('a.longer.one', node='b')\n"
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    terminal, child_end = pty.openpty()
    base = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env = {**base, "GRAPHLOG": "mine", "GRAPHLOG_EXPORT": "console", "TERM": "xterm", **env}
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=env, stderr=child_end, check=True)
    shown = os.read(terminal, 65536).decode()
    os.close(terminal), os.close(child_end)
    assert ("\x1b[1m" in shown) == coloured
    rows = re.sub(r"\x1b\[\d+m", "", shown).splitlines()
    assert r"text=\x1b[2J\nfake" in rows[1]
    assert rows[1].index(" a ") == rows[2].index(" b ")


def install_exporter(folder, body):
    (folder / "theirs.py").write_text("class Exporter:\n" + textwrap.indent(textwrap.dedent(body), "    "))
    (metadata := folder / "theirs-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[graphlog.exporters]\ntheirs = theirs:Exporter\n")


def test_a_third_party_exporter_is_found_by_entry_point(tmp_path):
    body = """
        def __init__(self, info): self.names = [info.rank]
        def export(self, events): self.names += [event["event"] for event in events]
        def close(self): print(self.names[:3], len(self.names))
    """
    install_exporter(tmp_path, body)
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs")
    assert done.stdout == "done\n[0, 'run.started', 'tick'] 503\n"


@pytest.mark.parametrize(
    ("fault", "says"), [("1 / 0", "ZeroDivision"), ("__import__('time').sleep(600)", "left behind")]
)
def test_an_exporter_that_raises_or_hangs_harms_no_other(tmp_path, fault, says):
    install_exporter(
        tmp_path, f"def __init__(self, info): pass\ndef export(self, events): {fault}\ndef close(self): pass"
    )
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs,json", timeout=60)
    assert says in survives(done)
    assert "502 dropped by theirs" in done.stderr
    assert len(read_log(tmp_path)) == 502


def test_an_exporters_broken_pipe_does_not_kill_a_job_that_allows_sigpipe(tmp_path):
    body = """
        def __init__(self, info): pass
        def export(self, events):
            import os
            reader, writer = os.pipe()
            os.close(reader), os.write(writer, b"x")
        def close(self): pass
    """
    install_exporter(tmp_path, body)
    source = "\n    import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)" + BUSY
    assert "BrokenPipeError" in survives(script(tmp_path, source, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs"))


@pytest.mark.slow
def test_beside_other_tools(tmp_path):
    """TORCH_LOGS, TORCH_TRACE, coverage.py, the profiler, DataLoader workers and Inductor's compile workers at once."""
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
    env = {"TORCH_LOGS": "annotation", "TORCH_TRACE": tmp_path / "trace", "TORCHINDUCTOR_COMPILE_THREADS": 2}
    done = python(tmp_path, "-m", "coverage", "run", "--include=train.py", "train.py", GRAPHLOG="all", **env)
    assert done.stdout == "True\n", done.stderr
    assert len(log_files(tmp_path)) == len(re.findall("^graphlog:", done.stderr, re.M)) == 1
    assert len(named(read_log(tmp_path), "seq_nr.assigned")) == done.stderr.count("Assigning new_seq_nr") > 0
    assert "aot_joint_graph" in next((tmp_path / "trace").iterdir()).read_text()
    assert (tmp_path / ".coverage").exists()
