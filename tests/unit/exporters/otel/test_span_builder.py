"""Orders of events that a small compile does not produce, emitted through the real recording."""

import pytest

import graphlog
from collector import assert_is_a_sound_trace, of_lines, of_spans
from graphlog.recording import dispatcher
from graphlog.recording.spans import Span
from support import read_log


@pytest.fixture
def record(tmp_path, collector):
    def record(emit):
        graphlog.enable("annotation", export="json,otel", dir=tmp_path / "graphlog-runs")
        try:
            emit()
        finally:
            graphlog.disable()
        spans = collector.take()
        assert_is_a_sound_trace(spans)
        return spans

    return record


def graph(number, purpose="joint"):
    span, fields = Span(None), {"graph": f"{purpose}-{number}", "purpose": purpose}
    dispatcher.start(fields | {"event": "graph.started"}, span)
    dispatcher.finish(fields | {"event": "graph.finished", "node_count": 1}, span)
    return span


def copy_step(joint, purpose):
    span, fields = Span(None), {"joint": joint, "purpose": purpose}
    node = {"graph": joint, "node": "mm", "op": "call_function", "target": "mm"}
    dispatcher.start(fields | {"event": "copy.started", "node_count": 1}, span)
    dispatcher.emit([fields | node | {"event": "meta.skipped", "reason": "no_forward_match"}], span)
    dispatcher.finish(fields | {"event": "copy.finished", "counts": {}}, span)


def test_events_after_their_span_has_ended_arrive(record, tmp_path):
    def emit():
        first = graph(0, "make_fx")
        for number in range(1, 4):
            dispatcher.emit([{"event": "late"}, {"event": "late", "node": "mm"}], first)
            graph(number, "make_fx")

    assert of_spans(record(emit)) == of_lines(read_log(tmp_path))


def test_no_id_is_used_twice_when_many_ended_spans_keep_getting_events(record):
    def emit():
        for span in [graph(number, "make_fx") for number in range(300)] * 3:
            dispatcher.emit([{"event": "late"}], span)

    assert sum(event[0] == "late" for span in record(emit) for event in span.events) == 900


def test_a_joint_graph_outside_any_compile_gets_its_verdicts_and_patterns_stay_out_of_the_total(
    record,
):
    def emit():
        graph(0)
        copy_step("joint-0", "joint")
        graph(1, "pattern")
        copy_step("pattern-1", "pattern")

    counts = {
        span.name: span.attributes.get("graphlog.verdict.no_forward_match") for span in record(emit)
    }
    assert (counts["graph joint-0"], counts["copy pattern-1"], counts["run"]) == (1, 1, 1)
