"""Logs as people bring them."""

import bz2
import gzip
import json
import lzma
import shutil
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import ROOT, cli, python, read_log, write_log

SAVED_AS = {
    "gzip": gzip.compress,
    "two gzip members": lambda data: gzip.compress(data[:5000]) + gzip.compress(data[5000:]),
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "blank lines and spaces": lambda data: b"\n" + data.replace(b"\n", b"  \n\n  "),
    "no last newline": bytes.rstrip,
    "grep's file names": lambda data: b"".join(
        b"runs/a.jsonl:" + line for line in data.splitlines(True)
    ),
    "spaces after colons": lambda data: "\n".join(
        json.dumps(json.loads(x)) for x in data.splitlines()
    ).encode(),
}
QUESTIONS = [["check", "--json"], ["summary"], ["why", "clone"]]


@pytest.fixture
def later_log(events, tmp_path_factory):
    """Another run, which started later."""
    later = [
        event | {"run": "later", "pid": 1, "ts": event["ts"] + 10**9}
        for event in events
        if "node" not in event
    ]
    return write_log(tmp_path_factory.mktemp("later") / "later.jsonl", later)


def answers(*logs):
    return [
        (done.returncode, done.stdout, done.stderr)
        for done in (cli(*question, *logs) for question in QUESTIONS)
    ]


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_saved_log_reads_like_a_clean_one(demo_log, tmp_path, form):
    (saved := tmp_path / "saved.jsonl").write_bytes(SAVED_AS[form](demo_log.read_bytes()))
    assert answers(saved) == answers(demo_log)


def test_concatenated_logs_read_like_separate_ones(demo_log, later_log, tmp_path):
    (joined := tmp_path / "all.jsonl").write_bytes(
        later_log.read_bytes() + b"\xef\xbb\xbf" + demo_log.read_bytes()
    )
    assert answers(joined) == answers(later_log, demo_log)


@pytest.mark.parametrize("question", QUESTIONS)
def test_torn_and_foreign_lines_are_counted(demo_log, tmp_path, question):
    data = demo_log.read_bytes()
    damaged = b'Epoch 1\n{"loss": 0.5}\n\xff\xfe\n' + data[:80] + data + data[:80]
    (tmp_path / "damaged.jsonl").write_bytes(damaged)
    done, clean = cli(*question, tmp_path / "damaged.jsonl"), cli(*question, demo_log)
    assert "2 torn lines" in done.stderr
    assert "3 foreign lines" in done.stderr
    assert (done.returncode, done.stdout.split('"unreadable"')[0]) == (
        clean.returncode,
        clean.stdout.split('"unreadable"')[0],
    )


def test_a_cut_gzip_gives_what_it_has(demo_log, tmp_path):
    data = gzip.compress(demo_log.read_bytes())
    (tmp_path / "cut.jsonl.gz").write_bytes(data[: len(data) // 2])
    done = cli("summary", tmp_path, "--json")
    assert "ends early" in done.stderr
    assert json.loads(done.stdout)["events"] > 10


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b'{"v":2,"event":"x","artifact":"y"}\n', "format version 2"),
        (b"import torch\n", "no graphlog event"),
        (b'[\n{"v":1,"event":"x"},\n{"v":1,"event":"y"}\n]', "`jq -c`"),
        (b'{"v":"1","event":"x"}\n', "at `$.v`"),
        (b"\x89PNG\r\n\x1a\n\0\0", "no graphlog event"),
        (b"[" * 100_000, "no graphlog event"),
        (gzip.compress(b"x" * 40 * 2**20), "over 16 MiB"),
        (lzma.compress(b"{}"), "xz; decompress it first"),
        (bz2.compress(b"{}"), "bz2; decompress it first"),
        (b"PK\x03\x04\x14\0\0\0", "zip; decompress it first"),
    ],
    ids=range(10),
)
def test_what_is_no_log_gets_a_clear_message(tmp_path, data, says):
    (tmp_path / "file").write_bytes(data)
    done = cli("check", tmp_path / "file", "--json")
    assert (done.returncode, done.stdout, says in done.stderr) == (2, "", True)


def test_a_missing_path_and_an_empty_folder(tmp_path):
    assert "No such file" in cli("summary", tmp_path / "absent").stderr
    assert "no .jsonl log" in cli("summary", tmp_path).stderr


def test_a_folder_of_runs_means_the_newest(demo_log, later_log, tmp_path):
    logs = [demo_log, later_log]
    for name, log in zip(("z-older", "a-newer"), logs, strict=True):
        (tmp_path / name).mkdir()
        shutil.copy(log, tmp_path / name)
    assert cli("summary", tmp_path).stdout == cli("summary", logs[1]).stdout


def test_the_commands_never_import_torch(demo_log, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    for question, (status, stdout, _) in zip(QUESTIONS, answers(demo_log), strict=True):
        done = python(tmp_path, "-m", "graphlog", *question, demo_log, GRAPHLOG=1)
        assert (done.returncode, done.stderr, len(done.stdout) > 0) == (status, "", bool(stdout))


def test_a_version_1_log_opens_whole():
    """A recording of the demo in the first format, with its folders renamed.

    It must never be recorded again.
    """
    log = ROOT / "tests/data/version-1.jsonl.gz"
    summary = json.loads(cli("summary", log, "--json").stdout)
    assert (summary["events"], summary["unreadable"]) == (
        len(gzip.decompress(log.read_bytes()).splitlines()),
        [],
    )
    found = [
        f
        for f in json.loads(cli("check", log, "--json").stdout)["findings"]
        if f["severity"] == "error"
    ]
    assert len(found) == 28
    assert {
        (f["owner"]["module"], f["owner"]["custom"]["stage"], f["owner"]["line"]) for f in found
    } == {(f"layers.{layer}.rope", layer // 2, 10) for layer in range(4)}


_values = st.sampled_from(
    [None, "", "x", -1, 2**70, 1.5, True, [], {}, ["x"], {"custom": 1}, {"file": "f"}, {"x": [1]}]
)


@pytest.fixture(scope="module")
def small_log(demo, tmp_path_factory):
    """A few of the demo's events of each name."""
    seen = Counter()
    kept = []
    for event in read_log(demo):
        seen[
            kind := (event["event"], event.get("graph"), event.get("reason"), event.get("role"))
        ] += 1
        if seen[kind] <= 2:
            kept.append(event)
    return write_log(tmp_path_factory.mktemp("small") / "small.jsonl", kept)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_no_damage_crashes_a_command(small_log, tmp_path, data):
    events = [json.loads(line) for line in small_log.read_text().splitlines()]
    name = data.draw(st.sampled_from(sorted({e["event"] for e in events})))
    victims = [event for event in events if event["event"] == name]
    field = data.draw(st.sampled_from(sorted({field for event in victims for field in event})))
    value = data.draw(_values)
    for event in victims:
        event.pop(field, None) if value is None else event.update({field: value})
    start = data.draw(st.sampled_from([0, 0, len(events) // 2]))
    (tmp_path / "fuzzed.jsonl").write_text("\n".join(map(json.dumps, events[start:])))
    for question in (["check"], *QUESTIONS[1:], ["label", "stage"], ["diff", small_log]):
        assert cli(*question, tmp_path / "fuzzed.jsonl").returncode in (0, 1, 2, 3)
