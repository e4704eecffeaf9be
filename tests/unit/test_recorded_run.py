import gc
import json
import os
import tempfile

import duckdb
import pytest

import graphlog
from graphlog.runtime.errors import GraphlogError
from support import cli, python, write_log


def test_it_answers_as_the_commands_do(own_events):
    run = graphlog.read(own_events)
    assert run.events == [json.loads(line) for line in own_events.read_text().splitlines()]
    # The process that logged the user's events has no other line.
    with pytest.warns(UserWarning, match="excerpt"):
        assert run.findings() == json.loads(cli("check", own_events, "--json").stdout)["findings"]
    assert run.why("clone") + "\n" == cli("why", "clone", own_events).stdout
    assert run.query("FROM events").filter("event = 'bucket'").sum("size").fetchall() == [(4104,)]
    sizes = run.query("SELECT size FROM events WHERE size > 0 ORDER BY 1")
    assert isinstance(sizes, duckdb.DuckDBPyRelation)
    assert sizes.fetchall() == [(8,), (4096,)]


def test_the_ways_to_name_a_run(demo, events, tmp_path, monkeypatch):
    halves = [
        write_log(tmp_path / "a.jsonl", events[:9]),
        write_log(tmp_path / "b.jsonl", events[9:]),
    ]
    monkeypatch.setenv("GRAPHLOG_DIR", str(demo / "graphlog-runs"))
    monkeypatch.chdir(demo)
    runs = [
        graphlog.read(*logs) for logs in ([], ["graphlog-runs"], halves, [halves], [iter(halves)])
    ]
    monkeypatch.chdir(tmp_path)
    assert [run.events for run in runs] == [events] * 5


def test_a_relation_outlives_its_run_and_then_leaves_no_file(
    demo_log, events, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    relation = graphlog.read(demo_log).query("SELECT event FROM events;").count("*")
    gc.collect()
    assert (relation.fetchall(), len(os.listdir(tmp_path))) == ([(len(events),)], 1)
    del relation
    gc.collect()
    # With an older one, they stay until exit.
    if tuple(map(int, duckdb.__version__.split(".")[:2])) >= (1, 5):
        assert os.listdir(tmp_path) == []


def test_it_imports_no_torch_records_nothing_and_cleans_up_at_exit(demo, events, tmp_path):
    code = """
import graphlog, sys
run = graphlog.read(sys.argv[1])
relation = run.query("SELECT count(*) FROM events")
run.findings(), run.why("clone"), run.events
print(relation.fetchall()[0][0], {"torch", "rich", "graphlog.session"} & set(sys.modules))
"""
    done = python(tmp_path, "-c", code, demo / "graphlog-runs", GRAPHLOG=1, TMPDIR=tmp_path)
    assert (done.stdout, done.stderr, os.listdir(tmp_path)) == (f"{len(events)} set()\n", "", [])


def test_a_capture_is_the_same_class_and_can_be_queried_while_it_grows(demo_log):
    graphlog.register_artifact("ticks", "")
    counts = []
    with graphlog.capture("ticks") as run:
        for _ in range(2):
            graphlog.get_artifact_logger(__name__, "ticks").debug("tick", size=3)
            counts.append(run.query("SELECT sum(size) FROM events"))
    assert [relation.fetchall()[0] for relation in counts] == [(3,), (6,)]
    assert type(run) is type(graphlog.read(demo_log))


@pytest.mark.parametrize(
    "ask",
    [
        lambda run: run.events,
        lambda run: run.findings(),
        lambda run: run.why("mm"),
        lambda run: run.query("SELECT 1"),
    ],
)
def test_what_cannot_be_read_gives_a_warning(demo_log, tmp_path, ask):
    (torn := tmp_path / "torn.jsonl").write_bytes(demo_log.read_bytes()[:-40])
    with pytest.warns(UserWarning, match="torn.jsonl: skipped 1 torn line") as caught:
        ask(graphlog.read(torn))
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize(
    ("logs", "says"),
    [
        ("absent", "No such file"),
        (".", "no .jsonl log"),
        ("notes", "no graphlog event"),
        ([], "empty"),
        ("pipe", "not a regular file"),
    ],
)
def test_what_is_not_a_log_is_refused_at_once(tmp_path, monkeypatch, logs, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("hello\n")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(GraphlogError, match=says):
        graphlog.read(logs)


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("SELECT nod FROM events", '"node"'),
        ("DROP VIEW events", "one SELECT"),
        ("FROM read_text('a')", "only the log"),
    ],
)
def test_a_wrong_query_is_explained(demo_log, tmp_path, monkeypatch, sql, says):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("other")
    with pytest.raises(GraphlogError, match=says):
        graphlog.read(demo_log).query(sql)


def test_findings_warn_of_a_run_that_was_not_seen_whole(events, tmp_path):
    run = graphlog.read(write_log(tmp_path / "cut.jsonl", events[:40]))
    with pytest.warns(UserWarning, match="incomplete: the log has no run.finished line"):
        assert run.findings() == []
    assert (
        run.caveats
        == json.loads(cli("check", tmp_path / "cut.jsonl", "--json").stdout)["caveats"]
        != []
    )


def test_a_capture_of_code_that_was_compiled_already_says_so():
    with graphlog.capture() as run:
        pass
    with pytest.warns(UserWarning, match=r"nothing was traced.*torch\.compiler\.reset\(\)"):
        assert run.findings() == []
    assert [caveat.partition(":")[0] for caveat in run.caveats] == ["nothing to check"]


@pytest.mark.filterwarnings("error")
def test_a_capture_on_one_rank_is_whole_while_it_still_records(events):
    with graphlog.capture() as run:
        run.events += [events[0] | {"world_size": 8}, *events[1:-1]]
        assert (bool(run.findings()), run.caveats) == (True, [])
