import itertools
import json

import duckdb
import pytest

from support import FORWARD, cli, named, write_log


def exported(target, log, tmp_path):
    done = cli("export", "--to", target, log, "-o", tmp_path / "it's out")
    assert done.returncode == 0, done.stderr
    return tmp_path / "it's out"


def test_parquet_gives_back_every_field_of_every_event(tmp_path, own_events):
    path = exported("parquet", own_events, tmp_path)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        texts = connection.execute("SELECT to_json(t) FROM read_parquet(?) t", [str(path)]).fetchall()
    back = [{name: value for name, value in json.loads(text).items() if value is not None} for (text,) in texts]
    for row in back:
        row.update(row.pop("extra", {}))
    assert back == [json.loads(line) for line in own_events.read_text().splitlines()]


def trace_of(events, tmp_path):
    records = json.loads(exported("perfetto", write_log(tmp_path / "log.jsonl", events), tmp_path).read_text())
    return {phase: [r for r in records["traceEvents"] if r["ph"] == phase] for phase in "XiM"}


def assert_slices_nest(slices):
    for a, b in itertools.permutations(slices, 2):
        assert a["tid"] != b["tid"] or not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]


def test_the_trace_has_every_event_at_its_time(tmp_path, events):
    trace = trace_of(events, tmp_path)
    times = (
        [r["args"]["ts"] for r in trace["i"]] + [r["ts"] for r in trace["X"]] + [r["ts"] + r["dur"] for r in trace["X"]]
    )
    assert sorted(times) == sorted(event["ts"] for event in events)
    assert len({r["ts"] for r in trace["i"]}) == len(trace["i"])
    assert {"run", f"compile 0/0 {FORWARD}", "dynamo", "copy step"} <= {r["name"] for r in trace["X"]}
    orphans = [r["args"]["node"] for r in trace["i"] if r["args"].get("reason") == "no_forward_match"]
    assert orphans == [event["node"] for event in named(events, "meta.skipped", reason="no_forward_match")]
    assert_slices_nest(trace["X"])


def test_overlapping_spans_get_tracks_of_their_own(tmp_path, events):
    envelope = {name: events[0][name] for name in ("v", "artifact", "run", "rank", "pid")}
    edges = [("started", "a"), ("started", "b"), ("finished", "a"), ("finished", "b")]
    lines = [envelope | {"ts": ts, "event": f"phase.{e}", "phase": p, "span_id": p} for ts, (e, p) in enumerate(edges)]
    slices = trace_of(lines, tmp_path)["X"]
    assert [(r["name"], r["ts"], r["dur"]) for r in slices] == [("a", 0, 2), ("b", 1, 2)]
    assert_slices_nest(slices)


def test_a_killed_process_has_its_spans_closed_and_marked(tmp_path, events):
    cut = events[: events.index(named(events, "copy.finished")[0])]
    unfinished = [r for r in trace_of(cut, tmp_path)["X"] if r["args"].get("unfinished")]
    assert {"run", "copy step"} <= {r["name"] for r in unfinished}
    assert {r["ts"] + r["dur"] for r in unfinished} == {max(event["ts"] for event in cut)}


def test_ranks_with_one_pid_are_told_apart(tmp_path, events):
    trace = trace_of(events + [event | {"rank": 1} for event in events], tmp_path)
    names = {r["pid"]: r["args"]["name"].split(" (")[0] for r in trace["M"] if r["name"] == "process_name"}
    assert sorted(names[r["pid"]] for r in trace["X"] if r["name"] == "run") == ["rank 0", "rank 1"]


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


@pytest.mark.parametrize(("output", "message"), [(".", "it is a folder"), ("missing/out", "No such file")])
def test_an_output_that_cannot_be_written_is_named(tmp_path, demo, output, message):
    done = cli("export", "--to", "parquet", demo / "graphlog-runs", "-o", tmp_path / output)
    assert done.returncode == 2
    assert f"cannot write {tmp_path / output}: {message}" in done.stderr
