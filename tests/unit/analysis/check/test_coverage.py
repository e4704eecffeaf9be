"""Success needs evidence: every way to lose a part of a run gives exit status 3, and no healthy run
does.
"""

import gzip
import json
import lzma
import shutil
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import cli, named, read_log, write_log

CLEAN = ("--ignore", "orphan-backward,merged-across-labels")  # all that is wrong in the demo


def changed(events, **fields):
    """A process's events with other values in their envelope, or else in run.started."""
    envelope = {name: fields.pop(name) for name in ("run", "rank", "pid") if name in fields}
    started = events[0] | fields | {"settings": events[0]["settings"] | fields.get("settings", {})}
    return [event | envelope for event in (started, *events[1:])]


def recounted(events, **fields):
    """The events with the last line that a process which wrote just these would have."""
    return [
        *events[:-1],
        events[-1] | {"counts": Counter(event["event"] for event in events[:-1])} | fields,
    ]


def with_event(events, name, **fields):
    envelope = {key: events[0][key] for key in ("v", "ts", "run", "rank", "pid")}
    artifact = "run" if name in ("probe.failed", "log.capped") else "annotation"
    return recounted(
        [*events[:-1], envelope | {"event": name, "artifact": artifact} | fields, events[-1]]
    )


def with_second_compile(events):
    second = [e | {"compile_id": "1/0"} for e in events if "compile_id" in e]
    renamed = json.loads(
        json.dumps(second).replace('"joint-1"', '"joint-3"').replace('"dynamo-0"', '"dynamo-2"')
    )
    return recounted([*events[:-1], *renamed, events[-1]])


def write_run(folder, *processes):
    folder.mkdir(parents=True)
    for number, events in enumerate(processes):
        write_log(folder / f"rank{number}.jsonl", events)
    return folder


def restarted_pair(events, count_on_rank_1):
    """Two ranks, and the two that replaced them a minute later."""
    before = [changed(events, rank=rank, world_size=2, restart=0) for rank in (0, 1)]
    later = {"pid": 2, "world_size": 2, "ts": events[0]["ts"] + 60 * 10**6}
    return [
        *before,
        changed(events, restart=1, **later),
        changed(events, rank=1, restart=count_on_rank_1, **later),
    ]


def without_ownership(events):
    return [
        {key: value for key, value in event.items() if key not in ("role", "owner")}
        for event in events
    ]


PARTIAL = {
    "probe": (
        lambda e: [with_event(e, "probe.failed", message="a probe raised")],
        "a probe raised; `graphlog doctor`",
    ),
    "cap": (
        lambda e: [with_event(e, "log.capped", message="it is full")],
        "larger GRAPHLOG_MAX_SIZE",
    ),
    "killed": (lambda e: [e[:-1]], "no run.finished line"),
    "grep": (lambda e: [e[1:-1]], "excerpt"),
    "one line gone": (
        lambda e: [e[:5] + e[6:]],
        "lacks 1 line that the process wrote; give the whole log",
    ),
    "disk": (
        lambda e: [[*e[:-3], e[-1] | {"dropped": 2, "dropped_by": {"json": 2}}]],
        "free some disk space",
    ),
    "dropped": (
        lambda e: [recounted(e, dropped=3, dropped_by={"a blocked exporter": 3})],
        "3 events dropped",
    ),
    "hit": (
        lambda e: [with_event(e, "cache.hit", cache="aot_autograd", compile_id="1/0")],
        "GRAPHLOG_FRESH=1",
    ),
    "precompile": (
        lambda e: [with_event(e, "cache.hit", cache="dynamo")],
        "a compile had a cache hit (Dynamo)",
    ),
    "absent rank": (lambda e: [changed(e, world_size=2)], "nothing from rank 1"),
    "empty rank": (lambda e: [changed(e, world_size=2), []], "nothing from rank 1"),
    "empty file": (lambda e: [e, []], "no event could be read from rank1.jsonl"),
    "chosen rank": (
        lambda e: [changed(e, world_size=8, settings={"ranks": [[0, 0], [4, 5]]})],
        "from ranks 4-5",
    ),
    "no owners": (lambda e: [without_ownership(e)], "no evidence of ownership"),
    "killed after a restart": (
        lambda e: [changed(e, restart=0), changed(e, pid=2, restart=1)[:-1]],
        "run.finished",
    ),
    "rank absent after a restart": (lambda e: restarted_pair(e, 1)[:-1], "nothing from rank 1"),
    "worker that traced": (lambda e: [e, changed(e, pid=2, daemonic=True)[:-1]], "run.finished"),
}
WHOLE = {
    "as recorded": lambda e: [e],
    "two ranks": lambda e: [changed(e, world_size=2), changed(e, rank=1, world_size=2)],
    "chosen ranks": lambda e: [changed(e, world_size=8, settings={"ranks": [[0, 0], [9, 12]]})],
    "filter": lambda e: [
        recounted(
            changed(
                [x for x in e if "rope" not in x.get("module", "")],
                settings={"modules": ["-*.rope"]},
            )
        )
    ],
    "another exporter's loss": lambda e: [
        recounted(
            changed(e, settings={"export": ["json", "otel"]}), dropped=9, dropped_by={"otel": 9}
        )
    ],
    "restart": lambda e: [
        changed(e, restart=0)[:300],
        changed(e, pid=2, restart=1, ts=e[-1]["ts"]),
    ],
    "smaller after a restart": lambda e: [
        changed(e, restart=0, world_size=2),
        changed(e, pid=2, restart=1, world_size=1),
    ],
    "restart that only one node counts": lambda e: restarted_pair(e, 0),
    "DataLoader worker": lambda e: [e, changed(e, pid=2, daemonic=True)[:1]],
    "FX graph hit without passes": lambda e: [
        with_event(
            changed(e, settings={"artifacts": ["annotation"]}),
            "cache.hit",
            cache="fx_graph",
            compile_id="0/0",
        )
    ],
    "node added after the trace": lambda e: [
        with_event(
            e,
            "node.created",
            graph="make_fx-9",
            purpose="make_fx",
            node="a",
            op="",
            target="",
            inputs=[],
        )
    ],
}


@pytest.mark.parametrize("case", PARTIAL)
def test_a_partial_run_gives_no_answer_anywhere(events, tmp_path, case):
    make, says = PARTIAL[case]
    run = write_run(tmp_path / "run", *make(events))
    done = cli("check", run, *CLEAN)
    assert (done.returncode, says in done.stdout.splitlines()[-1], "no errors" in done.stdout) == (
        3,
        True,
        False,
    )
    assert cli("check", run, *CLEAN, "--allow-partial").returncode == 0
    done = cli("check", run, *CLEAN, "--json")
    assert (
        done.returncode,
        says in "{cause}; {remedy}".format(**json.loads(done.stdout)["gaps"][0]),
    ) == (3, True)

    done = cli("diff", run, run)
    assert (done.returncode, says in done.stdout.splitlines()[-1]) == (3, True)
    assert cli("diff", run, run, "--allow-partial").returncode == 0

    (baseline := tmp_path / "known.json").write_text("as it was")
    done = cli("check", run, "--write-baseline", baseline, "--allow-partial")
    assert (done.returncode, says in done.stderr, baseline.read_text()) == (3, True, "as it was")


@pytest.mark.parametrize("case", WHOLE)
def test_a_healthy_run_is_whole(events, tmp_path, case):
    run = write_run(tmp_path / "run", *WHOLE[case](events))
    (run / "metrics.jsonl").write_text('{"loss": 0.5}\n')
    done = cli("check", run, *CLEAN)
    assert (done.returncode, done.stdout.splitlines()[-1].startswith("no errors")) == (0, True), (
        done.stdout
    )
    assert f"run {events[0]['run']} was recorded at 20" in done.stdout


def test_an_error_in_a_partial_run_is_still_an_error(events, tmp_path):
    done = cli("check", write_log(tmp_path / "killed.jsonl", events[:-1]), "--allow-partial")
    assert (done.returncode, "not seen: the log has no run.finished" in done.stdout) == (1, True)


def test_allow_partial_does_not_accept_nothing(events, tmp_path):
    done = cli("check", write_log(tmp_path / "start.jsonl", events[:3]), "--allow-partial")
    assert (done.returncode, done.stdout.splitlines()[-1].startswith("nothing to check")) == (
        3,
        True,
    )


def test_ranks_that_the_user_picks_are_not_missing(events, tmp_path):
    run = write_run(
        tmp_path / "run", *(changed(events, rank=rank, world_size=3) for rank in range(3))
    )
    assert cli("diff", run, "--ranks", "0,2").returncode == 0
    assert cli("diff", run / "rank0.jsonl", run / "rank1.jsonl").returncode == 0
    assert "not seen" not in cli("label", "stage", run, "--rank", "1").stdout


def test_a_fallback_is_in_the_conclusion(events, tmp_path):
    events = with_event(
        events, "compile.started", compile_id="1/0", function="Layer.forward", file="m.py", line=7
    )
    events = with_event(
        events, "compile.finished", compile_id="1/0", fallback_reason="Unsafe side effect."
    )
    says = "Layer.forward (m.py:7) ran eagerly: Unsafe side effect"
    done = cli("check", write_log(tmp_path / "some.jsonl", events), *CLEAN)
    assert (
        done.returncode,
        done.stdout.splitlines()[-1].endswith(f" nodes); {says}"),
    ) == (0, True)
    only = write_log(
        tmp_path / "only.jsonl", recounted([e for e in events if e.get("compile_id") != "0/0"])
    )
    done = cli("check", only)
    assert (done.returncode, says in done.stdout.splitlines()[-1], "backend" in done.stdout) == (
        3,
        True,
        False,
    )
    assert "ran eagerly: Unsafe side effect" in cli("summary", only).stdout


@pytest.mark.parametrize("logs", ["runs", "runs/latest"])
@pytest.mark.parametrize("has_a_folder", [False, True])
def test_a_later_run_that_recorded_nothing_is_not_passed_over(events, tmp_path, logs, has_a_folder):
    earlier = write_run(tmp_path / "runs/yesterday", events)
    (tmp_path / "runs/latest").symlink_to("today")
    if has_a_folder:
        (tmp_path / "runs/today").mkdir()
    done = cli("check", tmp_path / logs, *CLEAN)
    assert (done.returncode, "today, has no log" in done.stderr, str(earlier) in done.stderr) == (
        3,
        True,
        True,
    )
    assert cli("check", earlier, *CLEAN).returncode == 0
    done = cli("check", tmp_path / logs, *CLEAN, "--allow-partial")
    assert (done.returncode, "a later run, today, recorded nothing" in done.stdout) == (0, True)


@pytest.mark.parametrize("junk", [b"\0" * 99, gzip.compress(b"{}")[:12], lzma.compress(b"{}")])
def test_a_rank_whose_file_cannot_be_read_is_no_success(events, tmp_path, junk):
    run = write_run(tmp_path / "run", changed(events, world_size=2))
    (run / "rank1.jsonl").write_bytes(junk)
    assert cli("check", run, *CLEAN).returncode == 3


@pytest.fixture(scope="module")
def two_ranks(demo):
    """The lines of each rank.

    Only rank 1's second compile has an error, so most damage hides it.
    """
    events = with_second_compile(
        [event for event in read_log(demo) if event["artifact"] != "passes"]
    )
    wrong = named(events, "meta.skipped", reason="no_forward_match")

    def lines(rank, keeps_error):
        mended = [e | {"dead": True} if e in wrong and not keeps_error(e) else e for e in events]
        return [json.dumps(e).encode() + b"\n" for e in changed(mended, rank=rank, world_size=2)]

    return lines(0, lambda e: False), lines(1, lambda e: e["compile_id"] == "1/0")


def check_files(folder, files):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for rank, lines in enumerate(files):
        if lines is not None:
            (folder / f"rank{rank}.jsonl").write_bytes(b"".join(lines))
    return cli("check", folder).returncode


def test_the_failing_run_has_one_failing_compile(two_ranks, tmp_path):
    right, wrong = two_ranks
    mended = [line.replace(b'"rank": 0', b'"rank": 1') for line in right]
    assert [check_files(tmp_path / "run", [right, second]) for second in (wrong, mended)] == [1, 0]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_loss_makes_a_failing_run_pass(two_ranks, tmp_path, data):
    files = list(two_ranks)
    rank = data.draw(st.sampled_from([1, 1, 1, 0]))
    lines, whole = files[rank], b"".join(files[rank])
    first, last = sorted(data.draw(st.tuples(*[st.integers(0, len(lines))] * 2)))
    word = data.draw(
        st.sampled_from([b'"0/0"', b'"1/0"', b"no_forward_match", b"joint-3", b"rope", b"meta."])
    )
    losses = {
        "cut at a byte": lambda: [whole[: data.draw(st.integers(0, len(whole)))]],
        "head": lambda: lines[:first],
        "tail": lambda: lines[last:],
        "a stretch": lambda: lines[:first] + lines[last:],
        "grep": lambda: [line for line in lines if word in line],
        "grep -v": lambda: [line for line in lines if word not in line],
        "the file": lambda: None,
    }
    files[rank] = losses[data.draw(st.sampled_from(sorted(losses)))]()
    assert check_files(tmp_path / "run", files) in (1, 3)
