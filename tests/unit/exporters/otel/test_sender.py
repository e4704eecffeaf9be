"""The queue and its counts."""

import time

from collector import partial_success
from graphlog_exporters.otel import delivery, destinations, encoding, sender
from support import script, warnings_in
from training_scripts import HELLO, LOGGER


def test_a_full_queue_drops_groups_first_and_counts_them(collector, monkeypatch):
    monkeypatch.setattr(sender, "MAX_QUEUED_BYTES", 10_000)
    monkeypatch.setattr(sender, "_BATCH_WAIT_SECONDS", 60)
    queue = delivery.Delivery(destinations.choose()[0])
    for number in range(1, 101):
        is_group = number < 100
        events = [encoding.encode_event({"ts": 1, "event": "tick", "pad": "x" * 100})] * 3
        ids = {"trace_id": "1" * 32, "span_id": f"{number:016x}", "parent_id": None}
        span = encoding.encode_span(
            name="group" if is_group else "run", times=(1, 2), attributes={}, events=events, **ids
        )
        queue.put(encoding.EncodedSpan(encoding.encode_resource({}), span, len(events), is_group))
    (report,) = queue.close(time.monotonic() + 30)
    spans = collector.take()
    assert spans[-1].name == "run"
    assert len(spans) < 30
    assert (report.lost_spans, report.lost_events) == (100 - len(spans), 3 * (100 - len(spans)))
    assert "waiting to be sent" in report.cause


def test_a_servers_warning_is_shown_once_and_is_no_loss(tmp_path, collector):
    collector.answer = lambda number: (
        200,
        {},
        partial_success(0, f"request {number} uses an old schema"),
    )
    two_requests = LOGGER + "for i in range(1500): log.info('tick', pad=f'{i:1000}')"
    result = script(tmp_path, two_requests, GRAPHLOG="mine", **collector.env)
    (warning,) = warnings_in(result.stderr)
    assert warning.endswith("accepted the spans and said: request 1 uses an old schema")
    assert f"sent to {collector.url}" in result.stderr
    assert len(collector.requests) > 1


def test_without_a_json_log_no_replay_is_promised(tmp_path, collector):
    collector.answer = lambda number: (400, {}, b"")
    result = script(tmp_path, HELLO, GRAPHLOG="mine", **collector.env | {"GRAPHLOG_EXPORT": "otel"})
    assert "with GRAPHLOG_EXPORT=json,otel" in result.stderr
    assert "graphlog export" not in result.stderr
