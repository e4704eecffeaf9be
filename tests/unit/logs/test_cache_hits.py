"""A cache hit is filled in from the compile that made the entry.

tests/data/cache-hits.jsonl.gz has three recordings of one Inductor program with `passes` on. The
first filled the caches, the second had an AOTAutograd hit, and the third had only the FX graph
cache on.
"""

import gzip
import json
import shutil

import pytest

import graphlog
from graphlog.logs.run import Files, Run
from support import ROOT, cli, named, write_log


@pytest.fixture(scope="module")
def recorded():
    lines = gzip.decompress((ROOT / "tests/data/cache-hits.jsonl.gz").read_bytes()).splitlines()
    events = [json.loads(line) for line in lines]
    return {
        run: [event for event in events if event["run"] == run]
        for run in ("first", "second", "third")
    }


@pytest.fixture
def save(tmp_path):
    def save(events, run=None, later=0, **envelope):
        """Writes one process's log into the folder of runs, with counts that match, and returns its
        run's folder.
        """
        run = run or events[0]["run"]
        events = [event | {"run": run, "ts": event["ts"] + later} | envelope for event in events]
        for last in named(events, "run.finished"):
            last["counts"] = {name: len(named(events, name)) for name in last["counts"]}
        (tmp_path / run).mkdir(exist_ok=True)
        write_log(tmp_path / run / f"rank{events[0]['rank']}-{events[0]['pid']}.jsonl", events)
        return tmp_path / run

    return save


def checked(run):
    return json.loads(cli("check", run, "--json").stdout)


def findings(run, *without):
    return [
        {k: v for k, v in found.items() if k not in ("pid", *without)}
        for found in checked(run)["findings"]
    ]


def replaced(events, *pairs):
    text = json.dumps(events)
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return json.loads(text)


def with_settings(events, **settings):
    return [events[0] | {"settings": events[0]["settings"] | settings}, *events[1:]]


def without_passes(events):
    return with_settings(
        [event for event in events if event["artifact"] != "passes"], artifacts=["annotation"]
    )


@pytest.mark.parametrize("name", ["second", "third"])
def test_a_later_run_reads_like_the_first(recorded, save, name):
    first, later = save(recorded["first"]), save(recorded[name])
    assert findings(later) == findings(first) != []
    assert (checked(later)["gaps"], checked(later)["cache_hits"] != []) == ([], True)
    assert cli("diff", first, later).returncode == 0
    for question in (["why", "cos"], ["label", "stage"], ["check"]):
        done = cli(*question, later)
        assert (done.stdout + done.stderr).count(
            "the graphs are those that run first compiled"
        ) == 1
    assert cli("why", "cos", later).stdout == cli("why", "cos", first).stdout
    assert graphlog.read(later).findings() == checked(later)["findings"]


def test_the_runs_own_lines_stay_as_they_are(recorded, save):
    save(recorded["first"])
    run = save(recorded["second"])
    count = len(recorded["second"])
    assert json.loads(cli("summary", run, "--json").stdout)["events"] == count
    assert (
        len(graphlog.read(run).events)
        == graphlog.read(run).query("SELECT count(*) FROM events").fetchall()[0][0]
        == count
    )


def test_borrowed_lines_do_not_hide_a_missing_one(recorded, save):
    save(recorded["first"])
    (file,) = save(recorded["second"]).iterdir()
    lines = file.read_text().splitlines(keepends=True)
    lines.remove(next(line for line in lines if '"seq_nr.assigned"' in line))
    file.write_text("".join(lines))
    assert "lacks 1 line" in checked(file)["gaps"][0]["cause"]


def before_the_backward(events):
    return [
        *events[: events.index(named(events, "phase.started", phase="backward")[0])],
        events[-1],
    ]


UNFIT = {
    "other code": lambda e: [x | {"cache_key": "other"} if "cache_key" in x else x for x in e],
    "bypassed": lambda e: replaced(e, ('"reason": "miss"', '"reason": "bypass"')),
    "filtered": lambda e: with_settings(e, modules=["a"]),
    "no backward": before_the_backward,
    "killed in the compile": lambda e: e[: len(e) // 2],
    "a failed probe": lambda e: [
        e[0],
        e[0] | {"event": "probe.failed", "message": "it raised"},
        *e[1:],
    ],
    "later": lambda e: [x | {"ts": x["ts"] + 10**10} for x in e],
}


@pytest.mark.parametrize("case", UNFIT)
def test_an_unfit_run_is_passed_over(recorded, save, case):
    save(UNFIT[case](recorded["first"]), "unfit")
    run = save(recorded["second"])
    done = cli("check", run)
    assert (done.returncode, "GRAPHLOG_FRESH=1" in done.stdout.splitlines()[-1]) == (3, True)
    save(recorded["first"], "older", later=-(10**9))
    assert "run older compiled" in cli("check", run).stdout


def test_the_newest_earlier_run_is_taken_even_if_it_was_killed_afterwards(recorded, save):
    save(recorded["first"], "older", later=-(10**9))
    save(replaced(recorded["first"], ('"stage": 1', '"stage": 2'))[:-1], "newer")
    (error,) = findings(save(recorded["second"]))
    assert error["rule"] == "stale-cache"
    assert "run newer compiled with {stage=2}" in error["message"]


def test_a_log_that_was_saved_elsewhere_borrows_nothing(recorded, save, tmp_path):
    save(recorded["first"])
    assert cli("check", shutil.move(save(recorded["second"]), tmp_path / "copy")).returncode == 3


def test_another_rank_of_the_same_run_can_have_made_the_entry(recorded, save):
    save(recorded["first"], "job", later=10**9, rank=1)  # its clock is ahead
    found = findings(save(recorded["second"], "job"))
    assert (
        [f | {"rank": 1} for f in found if f["rank"] == 0]
        == [f for f in found if f["rank"] == 1]
        != []
    )


def test_a_hit_on_an_earlier_compile_of_the_process_gets_graphs_of_its_own(recorded, save):
    again = replaced(recorded["second"][1:], ('"0/0"', '"1/0"'), ('"dynamo-0"', '"dynamo-99"'))
    run = save([*recorded["first"][:-1], *again], "job", pid=1)
    first, second = (
        [f for f in findings(run, "graph") if f["compile_id"] == each] for each in ("0/0", "1/0")
    )
    assert [found | {"compile_id": "0/0"} for found in second] == first != []
    one, other = (
        compile for compile in Run.read(Files.find([run])).compiles() if compile.compile_id
    )
    assert one.graphs.keys().isdisjoint(other.graphs)
    origins = {node.created.get("origin_graph") for node in other.nodes() if node.created}
    assert origins == {None, "dynamo-99"}


def test_passes_are_joined_to_the_graphs_that_this_run_traced(recorded, save):
    first = save(recorded["first"])
    ids = {event["graph"] for event in recorded["third"] if "graph" in event}
    run = save(replaced(recorded["third"], *((f'"{graph}"', f'"{graph}0"') for graph in ids)))
    assert findings(run, "graph") == findings(first, "graph")
    assert "cpp_fused" in cli("why", "cos", run).stdout


def test_the_entry_of_a_compile_that_was_itself_served_by_inductors_cache(recorded, save):
    first = save(recorded["first"])
    (miss,) = named(recorded["first"], "cache.missed", cache="aot_autograd")
    third = recorded["third"]
    place = third.index(named(third, "phase.started", phase="backend")[0]) + 1
    own = {key: third[place][key] for key in ("ts", "pid")}
    save([*third[:place], miss | own, *third[place:]], "third")
    run = save(recorded["second"], later=10**9)
    assert (findings(run), checked(run)["gaps"]) == (findings(first), [])
    assert "run third compiled" in cli("check", run).stdout


def test_each_run_gets_only_the_passes_that_it_asked_for(recorded, save):
    save(recorded["first"], "with", later=-(10**9))
    run = save(without_passes(recorded["second"]), "plain")
    assert (checked(run)["gaps"], [found for found in findings(run) if "pass" in found]) == ([], [])
    save(without_passes(recorded["first"]), "without")
    result = checked(save(recorded["second"]))
    assert (result["findings"] != [], "Inductor's passes" in result["gaps"][0]["cause"]) == (
        True,
        True,
    )
