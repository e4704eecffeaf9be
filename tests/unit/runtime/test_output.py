import gzip
import shutil

import duckdb
import pytest

from support import ROOT, cli, write_log

WRITERS = [
    ("export", "--to", "parquet", "-o"),
    ("export", "--to", "perfetto", "-o"),
    ("report", "-o"),
    ("check", "--write-baseline"),
]


@pytest.mark.parametrize("command", WRITERS)
def test_no_input_and_no_file_of_another_kind_is_replaced(tmp_path, events, command):
    log, other = (write_log(tmp_path / name, events) for name in ("log.jsonl", "other.jsonl"))
    (tmp_path / "link").symlink_to(log)
    (tmp_path / "train.py").write_text("print('<title>graphlog report</title>')")
    (tmp_path / "index.html").write_text("<!doctype html><title>My page</title>")
    (tmp_path / "cut.gz").write_bytes(gzip.compress(log.read_bytes())[:50])
    shutil.copy(ROOT / "tests/data/profiled-trace.json.gz", tmp_path)
    duckdb.execute(f"COPY (SELECT 1 AS token) TO '{tmp_path / 'dataset.parquet'}'")
    for number, writer in enumerate(WRITERS):
        if writer != command:
            assert cli(*writer, tmp_path / f"output-{number}", other).returncode == 0
    for output in list(tmp_path.iterdir()):
        before = output.read_bytes()
        done = cli(*command, output, log)
        assert (done.returncode, "is left as it is" in done.stderr) == (2, True), output
        assert output.read_bytes() == before


@pytest.mark.parametrize("command", WRITERS)
def test_an_earlier_output_is_replaced_unless_the_command_fails(tmp_path, events, command):
    log = write_log(tmp_path / "log.jsonl", events)
    (output := tmp_path / "out").touch()  # as mktemp leaves it
    assert [cli(*command, output, log).returncode for _ in range(2)] == [0, 0]
    earlier = output.read_bytes()
    write_log(log, [*events, events[0] | {"v": 2}])
    assert cli(*command, output, log).returncode == 2
    assert output.read_bytes() == earlier != b""
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.jsonl", "out"]


@pytest.mark.parametrize(
    ("output", "message"), [(".", "it is a folder"), ("missing/out", "No such file")]
)
def test_an_output_that_cannot_be_written_is_named(tmp_path, demo, output, message):
    done = cli("export", "--to", "parquet", demo / "graphlog-runs", "-o", tmp_path / output)
    assert done.returncode == 2
    assert f"cannot write {tmp_path / output}: {message}" in done.stderr
