"""The JSON exporter when the disk, the folder or its descriptor fails it."""

import re

import pytest

from logging_scripts import BUSY, LOGGER, survives
from support import log_files, named, read_log, script, warnings_in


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
    assert "GRAPHLOG_MAX_SIZE" in survives(
        script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_MAX_SIZE="10kB")
    )
    events = read_log(tmp_path)
    assert [e["event"] for e in events[-2:]] == ["log.capped", "run.finished"]
    assert events[-1]["dropped"] + len(named(events, "tick")) == 500
    assert log_files(tmp_path)[0].stat().st_size < 11_500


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
    from graphlog.recording import dispatcher

    def emit_at_every_depth():
        dispatcher.emit([{{"event": "deep"}}], None, "mine")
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
        assert [e["event"] for e in read_log(tmp_path)[1:]] == [
            "before",
            *["after"] * len(then),
            "run.finished",
        ]


@pytest.mark.parametrize(
    "change",
    ["os.remove(path)", "os.remove(path), open(path, 'w').close()", "os.truncate(path, 0)"],
)
def test_a_log_that_is_deleted_or_replaced_is_not_said_to_be_written(tmp_path, change):
    program = f"""{LOGGER}
    import glob
    log.info("first")
    (path,) = glob.glob("graphlog-runs/latest/*.jsonl")
    {change}
    log.info("second")
    print("done")
    """
    done = script(tmp_path, program, GRAPHLOG="mine")
    assert "deleted, moved or replaced" in survives(done)
    assert "events written" not in done.stderr
