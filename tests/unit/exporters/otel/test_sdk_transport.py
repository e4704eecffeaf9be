"""The `span_exporter` argument."""

import random
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import graphlog
from collector import Collector, of_lines, of_sdk_spans, of_spans
from support import read_log, warnings_in


@pytest.fixture
def record(tmp_path, collector, capfd):
    """Logs some events with the given exporter, and returns what graphlog said."""

    def record(exporter, count=300, **fields):
        graphlog.register_artifact("mine", "A test's events")
        graphlog.enable("mine", dir=tmp_path / "graphlog-runs", span_exporter=exporter)
        try:
            log = graphlog.get_artifact_logger("test", "mine")
            for i in range(count):
                log.info("tick", i=i, shape=[2, 3], nested={"a": [1.5]}, **fields)
        finally:
            graphlog.disable()
        assert not collector.requests
        return capfd.readouterr().err

    return record


def exporter_with(**methods):
    return type("Vendor", (InMemorySpanExporter,), methods)()


def test_every_event_arrives_whatever_the_sdks_limits_and_the_exporter_stays_usable(
    record, tmp_path, monkeypatch
):
    trace_id, parent_id = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    monkeypatch.setenv("TRACEPARENT", f"00-{trace_id}-{parent_id}-01")
    monkeypatch.setenv("TRACESTATE", "team=ml")
    monkeypatch.setenv("OTEL_SPAN_EVENT_COUNT_LIMIT", "2")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    exporter, state = InMemorySpanExporter(), random.getstate()
    stderr = record(exporter, 3000, none=None)
    assert random.getstate() == state
    assert not warnings_in(stderr)
    assert f"trace {trace_id} sent to InMemorySpanExporter" in stderr
    spans = exporter.get_finished_spans()
    assert of_sdk_spans(spans) == of_lines(read_log(tmp_path))
    run = spans[-1]
    assert (run.name, run.parent.span_id, run.context.trace_state["team"]) == (
        "run",
        int(parent_id, 16),
        "ml",
    )
    assert (run.instrumentation_scope.name, run.context.trace_flags.sampled) == ("graphlog", True)
    assert exporter.export([]) is SpanExportResult.SUCCESS


def test_an_exporter_needs_only_an_export_method(record):
    spans = []
    stderr = record(type("Minimal", (), {"export": lambda self, batch: spans.extend(batch)})())
    assert "sent to Minimal" in stderr
    assert sum(len(span.events) for span in spans) == 302


@pytest.mark.parametrize(
    ("export", "cause"),
    [
        (lambda self, spans: SpanExportResult.FAILURE, "its export() returned FAILURE"),
        (lambda self, spans: 1 / 0, "its export() raised ZeroDivisionError: division by zero"),
        (lambda self, spans: sys.exit(3), "its export() raised SystemExit: 3"),
    ],
)
def test_a_failed_export_is_counted(record, export, cause):
    stderr = record(exporter_with(export=export))
    assert warnings_in(stderr) == [f"graphlog: warning: the trace is incomplete: Vendor: {cause}"]
    assert "with 302 of 302 events, were not delivered to Vendor" in stderr


def test_a_failed_batch_costs_only_its_own_spans(record):
    def export(self, spans):
        batches.append(spans)
        return SpanExportResult.FAILURE if len(batches) == 1 else SpanExportResult.SUCCESS

    batches = []
    stderr = record(exporter_with(export=export), 3000)
    assert len(batches) > 1
    assert (
        f"with {sum(len(span.events) for span in batches[0]):,} of 3,002 events, were not delivered"
        in stderr
    )


@pytest.mark.parametrize("force_flush", [lambda self: False, lambda self: 1 / 0])
def test_a_failed_flush_is_no_success(record, force_flush):
    stderr = record(exporter_with(force_flush=force_flush))
    assert "its force_flush()" in warnings_in(stderr)[0]
    assert "handed to Vendor, which may not have delivered them" in stderr
    assert "sent to" not in stderr


@pytest.mark.parametrize(
    ("wrong", "name"),
    [
        (InMemorySpanExporter, "the class InMemorySpanExporter"),
        (TracerProvider(shutdown_on_exit=False), "TracerProvider"),
        ("console", "str"),
    ],
)
def test_a_wrong_argument_is_named_and_the_log_is_kept(record, tmp_path, wrong, name):
    (warning,) = warnings_in(record(wrong))
    assert warning.endswith(f"must be an instance of OpenTelemetry's SpanExporter, and got {name}")
    assert len(read_log(tmp_path)) == 302


def test_the_sdks_own_otlp_exporter_delivers_and_its_use_of_random_is_pointed_out(record, tmp_path):
    otlp = pytest.importorskip("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    backend = Collector()
    try:
        (warning,) = warnings_in(record(otlp.OTLPSpanExporter(endpoint=f"{backend.url}/v1/traces")))
    finally:
        backend.close()
    assert "`random`" in warning
    assert of_spans(backend.take()) == of_lines(read_log(tmp_path))


def test_a_disabled_sdk_overrides_the_argument(record, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    exporter = InMemorySpanExporter()
    assert "no trace sent: OTEL_SDK_DISABLED is true" in record(exporter)
    assert not exporter.get_finished_spans()
