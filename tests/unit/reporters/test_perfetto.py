import itertools
import json

from support import cli, named, write_log


def exported(target, log, tmp_path):
    done = cli("export", "--to", target, log, "-o", tmp_path / "it's out")
    assert done.returncode == 0, done.stderr
    return tmp_path / "it's out"


def trace_of(events, tmp_path):
    records = json.loads(
        exported("perfetto", write_log(tmp_path / "log.jsonl", events), tmp_path).read_text()
    )
    return {phase: [r for r in records["traceEvents"] if r["ph"] == phase] for phase in "XiM"}


def assert_slices_nest(slices):
    for a, b in itertools.permutations(slices, 2):
        assert (
            a["tid"] != b["tid"] or not a["ts"] < b["ts"] < a["ts"] + a["dur"] < b["ts"] + b["dur"]
        )


def test_the_trace_has_every_event_at_its_time(tmp_path, events):
    trace = trace_of(events, tmp_path)
    times = (
        [r["args"]["ts"] for r in trace["i"]]
        + [r["ts"] for r in trace["X"]]
        + [r["ts"] + r["dur"] for r in trace["X"]]
    )
    assert sorted(times) == sorted(event["ts"] for event in events)
    assert len({r["ts"] for r in trace["i"]}) == len(trace["i"])
    assert {"run", "compile 0/0 Model.forward", "dynamo", "copy step"} <= {
        r["name"] for r in trace["X"]
    }
    orphans = [
        r["args"]["node"] for r in trace["i"] if r["args"].get("reason") == "no_forward_match"
    ]
    assert orphans == [
        event["node"] for event in named(events, "meta.skipped", reason="no_forward_match")
    ]
    assert_slices_nest(trace["X"])


def test_overlapping_spans_get_tracks_of_their_own(tmp_path, events):
    envelope = {name: events[0][name] for name in ("v", "artifact", "run", "rank", "pid")}
    edges = [("started", "a"), ("started", "b"), ("finished", "a"), ("finished", "b")]
    lines = [
        envelope | {"ts": ts, "event": f"phase.{e}", "phase": p, "span_id": p}
        for ts, (e, p) in enumerate(edges)
    ]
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
    names = {
        r["pid"]: r["args"]["name"].split(" (")[0]
        for r in trace["M"]
        if r["name"] == "process_name"
    }
    assert sorted(names[r["pid"]] for r in trace["X"] if r["name"] == "run") == ["rank 0", "rank 1"]
