"""Living beside the application's own tracing, and the standard variables."""

import pytest

from graphlog_exporters.otel import variables
from otel.collector import assert_is_a_sound_trace
from otel.programs import HELLO, LOGGER
from support import cli, log_files, named, read_log, script, warnings_in

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_json_alone_imports_nothing_of_opentelemetry_yet_a_replay_nests_under_traceparent(tmp_path, collector):
    source = HELLO + "print([name for name in sys.modules if name.startswith(('opentelemetry', 'requests'))])"
    result = script(tmp_path, source, GRAPHLOG="mine", TRACEPARENT=f"00-{TRACE}-{PARENT}-01", TRACESTATE="team=ml")
    assert result.stdout == "[]\n"
    cli("export", "--to", "otel", tmp_path / "graphlog-runs")
    (run,) = collector.take()
    assert (run.trace_id, run.parent_id, run.raw.trace_state) == (TRACE, PARENT, "team=ml")


def test_it_sets_no_provider_and_leaves_random_alone(tmp_path, collector):
    source = f"""
import random
random.seed(0)
before = random.getstate()
{HELLO}
graphlog.disable()
from opentelemetry import trace
print(type(trace.get_tracer_provider()).__name__, random.getstate() == before)
"""
    assert script(tmp_path, source, GRAPHLOG="mine", **collector.env).stdout == "ProxyTracerProvider True\n"
    assert collector.take()


def test_it_nests_under_the_current_span_and_links_later_ones(tmp_path, collector):
    source = """
    import torch
    from opentelemetry.sdk.trace import TracerProvider
    tracer = TracerProvider().get_tracer("app")
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        with tracer.start_as_current_span("step") as span:
            torch.compile(function, backend="eager")(torch.ones(2))
            print(f"{span.context.trace_id:032x}-{span.context.span_id:016x}")
    """
    result = script(tmp_path, source, GRAPHLOG="annotation", TRACEPARENT=f"00-{TRACE}-{PARENT}-01", **collector.env)
    steps, spans = result.stdout.split(), collector.take()
    trace_id, parent_id = steps[0].split("-")
    assert_is_a_sound_trace(spans, outside=parent_id)
    assert {spans[0].trace_id} == {line["trace_id"] for line in read_log(tmp_path)} == {trace_id}
    assert [f"{link.trace_id.hex()}-{link.span_id.hex()}" for span in spans for link in span.raw.links] == steps


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, "OTEL_SDK_DISABLED is true"),
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-00"}, "the parent span is not sampled"),
        ({"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"}, "OTEL_TRACES_SAMPLER=traceidratio"),
    ],
)
def test_switched_off_or_sampled_out_it_sends_nothing_and_says_so(tmp_path, collector, env, why):
    result = script(tmp_path, HELLO, GRAPHLOG="mine", **env, **collector.env)
    assert f"no trace sent: {why}" in result.stderr
    assert not collector.requests
    assert named(read_log(tmp_path), "hello")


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
    assert (variables.sampled_out(started) is None) == sent


def test_headers_resource_path_and_compression_are_honoured(tmp_path, collector):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/own/path",
        "OTEL_EXPORTER_OTLP_HEADERS": "x-other-signals=1",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "Authorization=Basic%20dXNlcg==, x-team = ml",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "trainer",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test%20rig",
        "NETRC": tmp_path / "netrc",
    }
    (tmp_path / "netrc").write_text("default login someone password other")
    assert not warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **env, **collector.env).stderr)
    ((path, headers),) = collector.requests
    assert (path, headers["content-encoding"]) == ("/own/path", "gzip")
    assert (headers["authorization"], headers["x-team"], headers["x-other-signals"]) == ("Basic dXNlcg==", "ml", None)
    resource = collector.take()[0].resource
    assert (resource["service.name"], resource["deployment.environment.name"]) == ("trainer", "test rig")


def test_mistyped_variables_are_named_and_the_trace_still_arrives(tmp_path, collector):
    env = {
        "TRACEPARENT": f"00-{'0' * 32}-{PARENT}-01",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zip",
        "OTEL_TRACES_SAMPLER": "allways_on",
    }
    warnings = warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **env, **collector.env).stderr)
    assert [sum(name in warning for warning in warnings) for name in env] == [1] * len(env)
    assert_is_a_sound_trace(collector.take())


@pytest.mark.parametrize(("value", "seconds"), [("", 10), ("5", 5), ("2500", 2.5)])
def test_a_timeout_is_read_in_either_unit(collector, monkeypatch, value, seconds):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", value)
    assert variables.target().timeout == seconds


def test_secrets_reach_neither_the_log_nor_the_trace_nor_stderr(tmp_path, collector):
    secrets = ["header-value-1", "malformed-entry-2", "login-word-3", "query-value-4", "option-value-5", "from-env-6"]
    collector.answer = lambda number: (200, {}, b"") if number == 1 else (403, {}, b"header-value-1 is not valid")
    env = collector.env | {
        "GRAPHLOG": "mine",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20header-value-1,malformed-entry-2",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.replace("//", "//me:login-word-3@") + "?key=query-value-4",
        "SERVICE_TOKEN": "from-env-6",
    }
    arguments = ("--api-key", "option-value-5", "from-env-6", "header-value-1")
    source = "import logging; logging.basicConfig(level=logging.INFO)" + LOGGER + "log.info('hello')"
    said = "".join(script(tmp_path, source, *arguments, **env).stderr for _ in range(2))
    assert "403 Forbidden: *** is not valid" in said
    assert "entry 2 of OTEL_EXPORTER_OTLP_HEADERS" in said
    everything = said + log_files(tmp_path)[0].read_text() + collector.bodies[0].decode("latin-1")
    assert [secret for secret in secrets if secret in everything] == []
