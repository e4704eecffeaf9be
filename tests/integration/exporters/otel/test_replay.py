"""`graphlog export --to otel`."""

import json
from collections import Counter

import pytest

from collector import assert_is_a_sound_trace, of_lines, of_spans
from support import cli, named, python, read_log, script, write_log
from training_scripts import TRAINING


def replay(*args):
    return cli("export", "--to", "otel", *args)


def without_checks(spans):
    return [span for span in spans if not span.name.startswith("check ")]


def test_a_replay_is_the_live_trace_with_findings_added(training, collector):
    result = replay(training.folder / "graphlog-runs")
    assert result.returncode == 0, result.stderr
    assert f"{len(training.lines):,} events" in result.stderr
    assert f"trace {training.lines[0]['trace_id']}" in result.stderr
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert {s.id: (s.raw, s.resource) for s in without_checks(spans)} == {
        s.id: (s.raw, s.resource) for s in training.spans
    }

    expected = json.loads(cli("check", "--json", training.folder / "graphlog-runs").stdout)[
        "findings"
    ]
    found = [
        (span, fields)
        for span in spans
        for name, _, fields in span.events
        if name == "check.finding"
    ]
    assert Counter((f["rule"], f["node"]) for _, f in found) == Counter(
        (f["rule"], f["node"]) for f in expected
    )
    check = next(span for span, fields in found if fields["rule"] == "orphan-backward")
    assert check.error
    assert check.attributes["graphlog.finding.orphan-backward"] > 0
    assert next(span.name for span in spans if span.id == check.parent_id).startswith("graph joint")


def test_the_summary_level_keeps_the_spans_and_their_counts(training, collector):
    assert replay(training.folder / "graphlog-runs", "--level", "summary").returncode == 0
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert not any(span.events for span in spans)
    opened = {line["span_id"] for line in training.lines if line["event"].endswith(".started")}
    assert {s.id: s.attributes for s in without_checks(spans)} == {
        s.id: s.attributes for s in training.spans if s.id in opened
    }


@pytest.mark.parametrize(
    ("field", "name"), [({"function_module": "app.model"}, "app.model.<lambda>"), ({}, "<lambda>")]
)
def test_a_function_name_has_its_module_unless_the_log_is_older(
    training, collector, tmp_path, field, name
):
    (line,) = named(training.lines, "compile.started", compile_id="1/0")
    line = {key: value for key, value in line.items() if key != "function_module"} | field
    assert replay(write_log(tmp_path / "one.jsonl", [training.lines[0], line])).returncode == 0
    spans = {span.name: span for span in collector.take()}
    assert spans["compile 1/0 <lambda>"].attributes["code.function.name"] == name


def test_spans_that_a_kill_left_open_are_closed_at_the_last_line(tmp_path, collector):
    kill = (
        "import os\ntorch.compile(model, backend=lambda *a: os.kill(os.getpid(), "
        "9))(torch.ones(4, 4))"
    )
    assert script(tmp_path, TRAINING + kill, GRAPHLOG="annotation").returncode == -9
    result = python(tmp_path, "-X", "importtime", "-m", "graphlog", "export", "--to", "otel")
    assert result.returncode == 0
    assert not any(line.endswith("| torch") for line in result.stderr.splitlines())
    lines, spans = read_log(tmp_path), collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(lines)
    cut = [span for span in spans if span.attributes.get("graphlog.unfinished")]
    assert {"run", "compile", "backend"} <= {span.name.split()[0] for span in cut}
    assert f"closed {len(cut)} spans" in result.stderr
    for span in cut:
        assert "killed" in span.error
        assert span.raw.end_time_unix_nano == lines[-1]["ts"] * 1000


@pytest.mark.parametrize(
    "keep",
    [
        lambda line: line.get("reason") == "no_forward_match",
        lambda line: not line["event"].endswith(".started"),
        lambda line: line["event"] != "phase.finished",
        lambda line: line["event"] not in ("graph.started", "compile.started"),
    ],
    ids=["grep", "no openers", "no phase ends", "some openers"],
)
def test_an_excerpt_arrives_whole_and_is_not_taken_for_a_kill(training, collector, tmp_path, keep):
    lines = [line for line in training.lines if keep(line)]
    assert replay(write_log(tmp_path / "part.jsonl", lines)).returncode == 0
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(lines)
    assert not any("killed" in (span.error or "") for span in spans)


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [
            {k: v for k, v in line.items() if not k.endswith(("span_id", "trace_id"))}
            for line in lines
        ],
        lambda lines: [line | {"span_id": "?", "trace_id": "", "ts": -1} for line in lines],
        lambda lines: [line | {"parent_span_id": line["span_id"]} for line in lines],
        lambda lines: lines[::-1],
        lambda lines: sorted(lines, key=lambda line: line["event"]),
    ],
    ids=["no ids", "bad ids", "own parent", "reversed", "sorted"],
)
def test_a_mangled_log_loses_no_event(training, collector, tmp_path, damage):
    result = replay(write_log(tmp_path / "odd.jsonl", damage(training.lines)))
    assert result.returncode == 0, result.stderr
    spans = without_checks(collector.take())
    assert max(len(span.events) for span in spans) <= 128
    assert Counter(e[0] for span in spans for e in span.events) == Counter(
        e["event"] for e in training.lines
    )


def test_a_process_id_that_repeats_after_a_kill_gets_spans_of_its_own(
    training, collector, tmp_path
):
    def renumbered(line):
        return line | {
            key: "f" + line[key][1:] for key in ("span_id", "parent_span_id") if key in line
        }

    killed = training.lines[: training.lines.index(named(training.lines, "copy.started")[0])]
    lines = [*map(renumbered, killed), *training.lines]
    assert replay(write_log(tmp_path / "twice.jsonl", lines)).returncode == 0
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(lines)
    assert sorted(bool(span.error) for span in spans if span.name == "run") == [False, True]


def test_a_replay_that_fails_says_why_and_exits_2(training, collector, monkeypatch, free_port):
    logs = training.folder / "graphlog-runs"
    collector.answer = lambda number: (401, {}, b"unknown API key")
    result = replay(logs)
    assert result.returncode == 2
    assert "were not delivered" in result.stderr
    assert "401 Unauthorized: unknown API key" in result.stderr
    for name, value, words in (
        ("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port}", "refused"),
        (
            "OTEL_EXPORTER_OTLP_ENDPOINT",
            "127.0.0.1:4318",
            "OTEL_EXPORTER_OTLP_ENDPOINT is not a URL",
        ),
        ("OTEL_SDK_DISABLED", "true", "OTEL_SDK_DISABLED"),
    ):
        monkeypatch.setenv(name, value)
        result = replay(logs)
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr
