import gzip
import json
from collections import Counter

import pytest

from graphlog.format.schema import field_types
from support import cli, named, write_log

COUNTS = "SELECT event, count(*) AS n FROM events GROUP BY 1"


def rows(sql, *logs):
    done = cli("query", "--json", sql, *logs)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def without_nulls(row):
    return {name: value for name, value in row.items() if value is not None}


def test_the_table_holds_every_line_as_it_is(demo, events):
    assert [
        without_nulls(row) for row in rows("SELECT * FROM events", demo / "graphlog-runs")
    ] == events


def test_every_declared_field_is_a_typed_column(demo):
    types = {
        row["column_name"]: row["column_type"]
        for row in rows("DESCRIBE events", demo / "graphlog-runs")
    }
    assert list(types) == list(field_types())
    wanted = {
        "seq_nr": "BIGINT",
        "node": "VARCHAR",
        "dead": "BOOLEAN",
        "inputs": "VARCHAR[]",
        "custom": "JSON",
    }
    assert {name: types[name] for name in wanted} == wanted


def test_all_ranks_are_one_table(tmp_path, events):
    for rank in range(3):
        write_log(
            tmp_path / f"rank{rank}.jsonl",
            [event | {"rank": rank} for event in events[: 10 + rank]],
        )
    answer = rows("SELECT rank, count(*) AS n FROM events GROUP BY 1 ORDER BY 1", tmp_path)
    assert answer == [{"rank": rank, "n": 10 + rank} for rank in range(3)]


SAVED = {
    "gzip": (gzip.compress, ""),
    "two gzip members": (lambda data: gzip.compress(data) * 2, ""),
    "cut gzip": (lambda data: gzip.compress(data)[:-900], "ends early"),
    "gzipped BOM": (lambda data: gzip.compress(b"\xef\xbb\xbf" + data), ""),
    "BOM": (lambda data: b"\xef\xbb\xbf" + data, ""),
    "CRLF": (lambda data: data.replace(b"\n", b"\r\n"), ""),
    "CR": (lambda data: data.replace(b"\n", b"\r"), ""),
    "blank lines": (lambda data: data.replace(b"\n", b"\n\n"), ""),
    "UTF-16": (lambda data: data.decode().encode("utf-16"), ""),
    "two on a line": (lambda data: data.replace(b"\n", b"", 1), ""),
    "no last newline": (bytes.rstrip, ""),
    "torn end": (lambda data: data[:-40], "1 torn line"),
    "torn, then concatenated": (lambda data: data[:-40] + data, "1 torn line"),
    "grep's file names": (
        lambda data: b"".join(b"a.jsonl:" + line for line in data.splitlines(True)),
        "",
    ),
    "foreign lines": (
        lambda data: b"Epoch 1\n" + data + b'{"v":1,"event":"other"}\n[]\n',
        "3 foreign lines",
    ),
    "foreign last line": (lambda data: data + b'{"v":1,"event":"other"}', "1 foreign line"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_log_reads_as_in_the_other_commands(tmp_path, demo_log, how):
    save, complaint = SAVED[how]
    log = tmp_path / "it's [a] *log*.jsonl"
    log.write_bytes(save(demo_log.read_bytes()))
    summary = cli("summary", "--json", log)
    expected = json.loads(summary.stdout)["counts"]
    assert complaint in summary.stderr

    done = cli("query", "--json", COUNTS, log)
    assert {row["event"]: row["n"] for row in json.loads(done.stdout)} == expected
    assert done.stderr == summary.stderr
    for target in ("parquet", "perfetto"):
        done = cli("export", "--to", target, log, "-o", tmp_path / target)
        wrote = f"graphlog: wrote {sum(expected.values()):,} events to {tmp_path / target}\n"
        assert wrote in done.stderr
        assert done.stderr.replace(wrote, "") == summary.stderr


def test_a_value_of_the_wrong_type_is_counted_and_never_cast(tmp_path, events):
    numbered = named(events, "seq_nr.assigned")[:3]
    log = write_log(tmp_path / "log.jsonl", [numbered[0] | {"seq_nr": "7"}, *numbered[1:]])
    done = cli("query", "--csv", "SELECT count(seq_nr) AS n FROM events", log)
    assert done.stdout == "n\n2\n"
    assert "1 foreign line" in done.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"v":2,"event":"x","artifact":"y"}\n', "upgrade graphlog"),
        ("hello\n", "no graphlog event"),
    ],
)
@pytest.mark.parametrize(
    "command", [("query", COUNTS), ("export", "--to", "parquet"), ("export", "--to", "perfetto")]
)
def test_what_is_no_log_of_ours_is_refused(tmp_path, monkeypatch, command, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.jsonl").write_text(content)
    done = cli(*command, "log.jsonl")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


def test_an_empty_log_is_an_empty_table(tmp_path):
    assert rows(COUNTS, write_log(tmp_path / "log.jsonl", [])) == []


def test_a_users_fields_are_columns(own_events):
    sql = "SELECT size + 1 AS size, share, mixed, members, extra FROM events WHERE event = 'bucket'"
    assert rows(sql, own_events) == [
        {"size": 4097, "share": 1.0, "mixed": 1, "members": ["a", "b"], "extra": None},
        {
            "size": 9,
            "share": 0.5,
            "mixed": "one",
            "members": None,
            "extra": {"Size": "L", "Node": 3},
        },
    ]


def test_pivot(demo, events):
    sql = (
        "PIVOT (SELECT source FROM events WHERE event = 'seq_nr.assigned') ON source USING count(*)"
    )
    assert rows(sql, demo / "graphlog-runs") == [
        Counter(e["source"] for e in named(events, "seq_nr.assigned"))
    ]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT nod FROM events", '"node"'),
        ("", "give one SELECT"),
        ("SELECT 1; SELECT 2", "give one SELECT"),
        ("COPY events TO 'copy.csv'", "give one SELECT"),
        ("FROM read_text('other.txt')", "can read only the log"),
    ],
)
def test_a_wrong_query_is_explained(tmp_path, monkeypatch, demo, sql, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.txt").write_text("other")
    done = cli("query", sql, demo / "graphlog-runs")
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["other.txt"]


def test_extensions_cannot_be_fetched(demo):
    names = "'autoinstall_known_extensions', 'autoload_known_extensions', 'enable_external_access'"
    answer = rows(
        f"SELECT value FROM duckdb_settings() WHERE name IN ({names})", demo / "graphlog-runs"
    )
    assert answer == [{"value": "false"}] * 3


@pytest.mark.parametrize("variable", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_a_slurm_job_with_all_the_memory_can_query(demo_log, events, monkeypatch, variable):
    monkeypatch.setenv(variable, "0")
    assert (
        cli("query", "--csv", "SELECT count(*) AS n FROM events", demo_log).stdout
        == f"n\n{len(events)}\n"
    )
