import pytest

from support import cli, write_log

WRITERS = [("export", "--to", "parquet"), ("export", "--to", "perfetto"), ("report",)]


@pytest.mark.parametrize("command", WRITERS)
def test_a_log_is_never_written_over(tmp_path, events, command):
    log, other = (write_log(tmp_path / name, events) for name in ("log.jsonl", "other.jsonl"))
    (tmp_path / "link").symlink_to(log)
    before = log.read_bytes()
    for output in (log, other, tmp_path / "link"):
        done = cli(*command, log, "-o", output)
        assert done.returncode == 2
        assert "is a log" in done.stderr
        assert output.read_bytes() == before


@pytest.mark.parametrize("command", WRITERS)
def test_a_failure_leaves_the_earlier_output(tmp_path, events, command):
    log = write_log(tmp_path / "log.jsonl", [*events, events[0] | {"v": 2}])
    (tmp_path / "out").write_text("earlier")
    assert cli(*command, log, "-o", tmp_path / "out").returncode == 2
    assert (tmp_path / "out").read_text() == "earlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.jsonl", "out"]


@pytest.mark.parametrize(
    ("output", "message"), [(".", "it is a folder"), ("missing/out", "No such file")]
)
def test_an_output_that_cannot_be_written_is_named(tmp_path, demo, output, message):
    done = cli("export", "--to", "parquet", demo / "graphlog-runs", "-o", tmp_path / output)
    assert done.returncode == 2
    assert f"cannot write {tmp_path / output}: {message}" in done.stderr
