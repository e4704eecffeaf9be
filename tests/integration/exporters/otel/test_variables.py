"""The standard OTEL_* variables, as a job sets them."""

import pytest

from collector import assert_is_a_sound_trace
from support import log_files, named, read_log, script, warnings_in
from training_scripts import HELLO, LOGGER

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(
    ("env", "why"),
    [
        ({"OTEL_SDK_DISABLED": "TRUE"}, "OTEL_SDK_DISABLED is true"),
        ({"OTEL_TRACES_EXPORTER": "None"}, "OTEL_TRACES_EXPORTER is none"),
        ({"TRACEPARENT": f"00-{TRACE}-{PARENT}-00"}, "the parent span is not sampled"),
        (
            {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0"},
            "OTEL_TRACES_SAMPLER=traceidratio",
        ),
    ],
)
def test_switched_off_or_sampled_out_it_sends_nothing_and_says_so(tmp_path, collector, env, why):
    result = script(tmp_path, HELLO, GRAPHLOG="mine", **env, **collector.env)
    assert f"no trace sent: {why}" in result.stderr
    assert not collector.requests
    assert named(read_log(tmp_path), "hello")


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
    assert (headers["authorization"], headers["x-team"], headers["x-other-signals"]) == (
        "Basic dXNlcg==",
        "ml",
        None,
    )
    resource = collector.take()[0].resource
    assert (resource["service.name"], resource["deployment.environment.name"]) == (
        "trainer",
        "test rig",
    )


def test_mistyped_variables_are_named_and_the_trace_still_arrives(tmp_path, collector):
    env = {
        "TRACEPARENT": f"00-{'0' * 32}-{PARENT}-01",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/json",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "soon",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "zip",
        "OTEL_TRACES_SAMPLER": "allways_on",
        "OTEL_TRACES_EXPORTER": "oltp",
    }
    warnings = warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **env, **collector.env).stderr)
    assert [sum(name in warning for warning in warnings) for name in env] == [1] * len(env)
    assert_is_a_sound_trace(collector.take())


def test_secrets_reach_neither_the_log_nor_the_trace_nor_stderr(tmp_path, collector):
    secrets = [
        "header-value-1",
        "malformed-entry-2",
        "login-word-3",
        "query-value-4",
        "option-value-5",
        "from-env-6",
    ]
    collector.answer = lambda number: (
        (200, {}, b"") if number == 1 else (403, {}, b"header-value-1 is not valid")
    )
    env = collector.env | {
        "GRAPHLOG": "mine",
        "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Bearer%20header-value-1,malformed-entry-2",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url.replace("//", "//me:login-word-3@")
        + "?key=query-value-4",
        "SERVICE_TOKEN": "from-env-6",
    }
    arguments = ("--api-key", "option-value-5", "from-env-6", "header-value-1")
    source = (
        "import logging; logging.basicConfig(level=logging.INFO)" + LOGGER + "log.info('hello')"
    )
    said = "".join(script(tmp_path, source, *arguments, **env).stderr for _ in range(2))
    assert "403 Forbidden: *** is not valid" in said
    assert "entry 2 of OTEL_EXPORTER_OTLP_HEADERS" in said
    everything = said + log_files(tmp_path)[0].read_text() + collector.bodies[0].decode("latin-1")
    assert [secret for secret in secrets if secret in everything] == []
