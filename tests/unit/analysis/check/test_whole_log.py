"""Judging one of several like ranks gives just what judging each of them gives."""

import json

import pytest

from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.whole_log import check_log
from graphlog.logs.reader import Log
from support import named, write_log


def as_rank(events, rank):
    own = {"rank": rank, "pid": 100 + rank, "span_id": f"{rank:016x}"}
    return [
        event | own | {"ts": event["ts"] + rank}
        for event in [events[0] | {"world_size": 4}, *events[1:]]
    ]


def with_one_change(events, **fields):
    victim = named(events, "meta.skipped", reason="no_forward_match")[0]
    return [event | fields if event is victim else event for event in events]


def results(findings, check):
    found = sorted(map(json.dumps, findings))
    coverage = check.coverage
    return (
        found,
        coverage.nodes,
        coverage.graphs,
        coverage.ranks,
        coverage.caveats(),
        coverage.runs(),
    )


# What happens to ranks 2 and 3, and how many ranks must then be judged.
CASES = {
    "nothing": (lambda events: events, 1),
    "one label": (lambda events: with_one_change(events, owner={"custom": {"stage": 7}}), 2),
    "one line gone": (lambda events: events[:9] + events[10:], 2),
    "killed": (lambda events: events[:300], 2),
    "an invalid line": (lambda events: with_one_change(events, seq_nr="x"), 3),
    "no first line": (lambda events: events[1:], 4),
    "a second process": (lambda events: with_one_change(events, pid=1), 4),
}


@pytest.mark.parametrize("case", CASES)
def test_like_ranks_are_judged_once(events, tmp_path, monkeypatch, case):
    change, expected = CASES[case]
    ranks = [
        as_rank(events, rank) if rank < 2 else change(as_rank(events, rank)) for rank in range(4)
    ]
    files = [write_log(tmp_path / f"rank{rank}.jsonl", each) for rank, each in enumerate(ranks)]
    plain, plain_log, quick, log = Check(), Log(files), Check(), Log(files)
    judged = set()
    add = quick.coverage.add
    monkeypatch.setattr(
        quick.coverage, "add", lambda compile: judged.add(compile.process.rank) or add(compile)
    )
    assert results(check_log(quick, log), quick) == results(
        plain.findings(plain_log.events()), plain
    )
    assert (len(judged), log.problems()) == (expected, plain_log.problems())
