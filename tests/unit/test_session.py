"""Whole processes without torch: how they start, fork and end."""

import json
import os
import re

import pytest

from logging_scripts import BUSY, LOGGER, survives
from support import cli, log_files, named, read_log, script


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
    files = [
        [json.loads(line)["event"] for line in file.read_text().splitlines()]
        for file in log_files(tmp_path)
    ]
    assert sorted(files) == [
        ["run.started", "child", "run.finished"],
        ["run.started", "parent", "parent", "run.finished"],
    ]


def test_a_child_in_another_working_folder_joins_the_run_unless_it_has_a_folder_of_its_own(
    tmp_path,
):
    program = f"""{LOGGER}
    import subprocess
    log.info("child" if sys.argv[1:] else "parent")
    if not sys.argv[1:]:
        os.mkdir("work")
        for env in ({{}}, {{"GRAPHLOG_DIR": "own"}}):
            subprocess.run([sys.executable, __file__, "child"], cwd="work", env=os.environ | env)
    """
    script(tmp_path, program, GRAPHLOG="mine")
    assert sorted(e["event"] for e in read_log(tmp_path) if e["artifact"] == "mine") == [
        "child",
        "parent",
    ]
    assert os.listdir(tmp_path / "work") == ["own"]


def test_a_named_run_that_is_started_again_follows_the_working_folder(tmp_path):
    program = f"""{LOGGER}
    for folder in ("first", "second"):
        os.mkdir(folder), os.chdir(folder)
        graphlog.enable("mine", run="same")
        log.info(folder)
    """
    script(tmp_path, program)
    assert [
        len(named(read_log(tmp_path / place), "second")) for place in ("first", "first/second")
    ] == [0, 1]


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


def test_git_ignores_a_new_folder_of_runs_and_an_existing_folder_is_left_alone(tmp_path):
    script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_DIR="out/runs")
    script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_DIR=".")
    (ignore,) = tmp_path.rglob(".gitignore")
    assert (ignore.parent.name, ignore.read_text().splitlines()[-1]) == ("runs", "*")


def test_a_process_with_nothing_to_say_leaves_nothing(tmp_path):
    assert "0 events" in script(tmp_path, LOGGER, GRAPHLOG="mine").stderr
    assert not (tmp_path / "graphlog-runs").exists()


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


def test_help_lists_the_users_artifacts_too(tmp_path):
    assert re.search(
        r"annotation +Every.*\n(.*\n)*  mine +My own",
        script(tmp_path, LOGGER, GRAPHLOG="help").stderr,
    )


@pytest.mark.parametrize(("rank", "lines"), [(0, 502), (3, 0), (5, 502)])
def test_only_the_chosen_ranks_record(tmp_path, rank, lines):
    script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_RANKS="0,4-7", RANK=rank)
    assert [e["rank"] for e in read_log(tmp_path)] == [rank] * lines


@pytest.mark.parametrize("artifact", ["mine", "mien"], ids=["no event", "a typo"])
def test_a_later_run_without_events_is_the_latest(tmp_path, artifact):
    script(tmp_path, BUSY, GRAPHLOG="mine")
    runs = tmp_path / "graphlog-runs"
    earlier = os.readlink(runs / "latest")
    script(tmp_path, LOGGER, GRAPHLOG=artifact)
    assert os.readlink(runs / "latest") != earlier
    assert sorted(os.listdir(runs)) == [".gitignore", earlier, "latest"]
    done = cli("check", runs)
    assert (done.returncode, earlier in done.stdout + done.stderr) == (3, True)
