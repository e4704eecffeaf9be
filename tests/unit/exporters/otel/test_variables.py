"""The standard OTEL_* variables."""

import pytest

from graphlog_exporters.otel import variables


@pytest.mark.parametrize(
    ("sampler", "parent", "low_bits", "sent"),
    [
        ("always_on", False, "f", True),
        ("always_off", True, "1", False),
        ("parentbased_always_off", True, "1", True),
        ("parentbased_always_off", None, "1", False),
        ("traceidratio", None, "1", True),
        ("traceidratio", True, "f", False),
        ("parentbased_traceidratio", True, "f", True),
        ("jaeger_remote", None, "f", True),
    ],
)
def test_samplers(monkeypatch, sampler, parent, low_bits, sent):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    started = {"trace_id": low_bits * 32} | ({} if parent is None else {"sampled": parent})
    assert (variables.why_not_sampled(started) is None) == sent


@pytest.mark.parametrize(("value", "seconds"), [("", 10), ("5", 5), ("2500", 2.5)])
def test_a_timeout_is_read_in_either_unit(collector, monkeypatch, value, seconds):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", value)
    assert variables.otlp_settings().timeout == seconds
