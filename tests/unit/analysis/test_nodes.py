import json

import pytest

import graphlog
from graphlog.analysis.nodes import NodeRow, node_rows
from graphlog.logs.run import Files, Run
from graphlog.runtime.errors import GraphlogError
from support import cli, write_log


def test_each_node_has_one_row_with_its_owner_and_the_finding_of_check(demo_log, events):
    rows = {(row["graph"], row["node"]): row for row in node_rows(Run.read(Files([demo_log])))}
    named = {(e["graph"], e["node"]) for e in events if "node" in e and e["purpose"] != "pattern"}
    assert rows.keys() == named - {
        (e["graph"], e["node"]) for e in events if e["event"] == "meta.changed" and "old_name" in e
    }
    findings = json.loads(cli("check", "--json", demo_log).stdout)["findings"]
    assert {key: row["rule"] for key, row in rows.items() if row["rule"]} == {
        (found["graph"], found["node"]): found["rule"] for found in findings
    }
    orphan = next(row for row in rows.values() if row["rule"] == "orphan-backward")
    assert (orphan["custom"], orphan["module"], orphan["severity"]) == ({}, None, "error")
    assert orphan["owner"]["module"].endswith(".rope")


def test_the_view_has_the_same_rows(demo_log):
    rows = list(node_rows(Run.read(Files([demo_log]))))
    assert json.loads(cli("query", "--json", "FROM nodes", demo_log).stdout) == rows
    run = graphlog.read(demo_log)
    assert run.query("SELECT count(*) FROM events").fetchall()[0][0] > len(rows)
    assert run.query("SELECT * FROM NODES").columns == list(NodeRow.__annotations__)
    assert run.query("SELECT count(*) FROM nodes").fetchall()[0] == (len(rows),)


def test_a_log_without_nodes_has_an_empty_view(events, tmp_path):
    log = write_log(tmp_path / "empty.jsonl", events[:1])
    assert cli("query", "--csv", "SELECT count(*) AS n FROM nodes", log).stdout == "n\n0\n"


def test_a_run_gives_its_nodes_and_why_as_data(demo_log):
    run = graphlog.read(demo_log)
    wrong = next(row for row in run.nodes() if row["severity"] == "error")
    where = {"graph": wrong["graph"], "rank": 0}
    options = [wrong["node"], demo_log, "--graph", wrong["graph"], "--rank", 0]
    assert run.why_data(wrong["node"], **where) == json.loads(cli("why", *options, "--json").stdout)
    assert run.why(wrong["node"], **where) + "\n" == cli("why", *options).stdout
    with pytest.raises(GraphlogError, match="is not in the log"):
        run.why_data(wrong["node"], rank=1)
