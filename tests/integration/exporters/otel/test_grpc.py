"""OTLP over gRPC, against a grpcio server on loopback."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from collector import of_lines, of_spans, partial_success, spans_in
from support import cli, named, read_log, script, warnings_in
from training_scripts import HELLO, LOGGER

grpc = pytest.importorskip("grpc")
ENV = {"GRAPHLOG": "mine", "GRAPHLOG_EXPORT": "json,otel"}


@pytest.fixture
def receiver(monkeypatch):
    """`failures` holds a status code, and a delay for RetryInfo or None, for each request that is
    to fail.
    """
    receiver = SimpleNamespace(bodies=[], times=[], metadata={}, failures=[], reply=b"")

    def export(request, context):
        receiver.times.append(time.monotonic())
        receiver.metadata.update(context.invocation_metadata())
        if receiver.failures:
            code, delay = receiver.failures.pop(0)
            status = Status(code=grpc.StatusCode[code].value[0], message="over the limit")
            if delay is not None:
                status.details.add().Pack(
                    RetryInfo(retry_delay={"seconds": int(delay), "nanos": int(delay % 1 * 1e9)})
                )
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode[code], status.message)
        receiver.bodies.append(request)
        return receiver.reply

    service = "opentelemetry.proto.collector.trace.v1.TraceService"
    handler = grpc.method_handlers_generic_handler(
        service, {"Export": grpc.unary_unary_rpc_method_handler(export)}
    )
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    receiver.port = server.add_insecure_port("127.0.0.1:0")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{receiver.port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    yield receiver
    server.stop(None).wait()


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hello")
    script(folder, HELLO, GRAPHLOG="mine")
    return lambda: cli("export", "--to", "otel", folder / "graphlog-runs")


def test_a_run_larger_than_one_request_arrives_with_its_headers(tmp_path, receiver):
    large = LOGGER + "for i in range(4200): log.info('tick', pad=f'{i:1000}')"
    assert (
        " sent to http"
        in script(tmp_path, large, OTEL_EXPORTER_OTLP_HEADERS="X-Team=a%20b", **ENV).stderr
    )
    assert sum(map(len, receiver.bodies)) > 4 * 2**20
    # Events that go on in a further trace have other ids.
    sent, logged = of_spans(spans_in(receiver.bodies)), of_lines(read_log(tmp_path))
    assert sorted(each[2:] for each in sent.elements()) == sorted(
        each[2:] for each in logged.elements()
    )
    assert receiver.metadata["x-team"] == "a b"


@pytest.mark.parametrize(
    ("code", "delay", "requests"),
    [
        ("RESOURCE_EXHAUSTED", None, 1),
        ("RESOURCE_EXHAUSTED", 0, 2),
        ("RESOURCE_EXHAUSTED", 0.8, 2),
        ("RESOURCE_EXHAUSTED", 3600, 1),
        ("UNAVAILABLE", None, 2),
        ("UNAVAILABLE", 0.8, 2),
        ("INVALID_ARGUMENT", 0.1, 1),
    ],
)
def test_retries_follow_the_status_code_and_retry_info(receiver, replay, code, delay, requests):
    receiver.failures.append((code, delay))
    result = replay()
    assert len(receiver.times) == requests
    if requests == 2:
        assert (result.returncode, len(receiver.bodies)) == (0, 1)
        assert receiver.times[1] - receiver.times[0] >= (delay or 0)
    else:
        assert result.returncode == 2
        assert f"{code}: over the limit" in result.stderr


@pytest.mark.parametrize(
    ("rejected", "status", "words"), [(1, 2, "it rejected spans"), (0, 0, "and said")]
)
def test_a_partial_success_is_shown(receiver, replay, rejected, status, words):
    receiver.reply = partial_success(rejected, "too old")
    result = replay()
    assert (result.returncode, len(receiver.times)) == (status, 1)
    assert f"{words}: too old" in result.stderr


def test_a_dns_endpoint_and_the_sdks_name_for_grpc_are_accepted(receiver, replay, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"dns:///127.0.0.1:{receiver.port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_INSECURE", "true")
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    assert "needs OTEL_EXPORTER_OTLP_PROTOCOL=grpc" in replay().stderr
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp_proto_grpc")
    assert replay().returncode == 0
    assert [span.name for span in spans_in(receiver.bodies)] == ["run"]


def test_deflate_is_refused_and_the_log_is_kept(tmp_path, receiver):
    result = script(tmp_path, HELLO, OTEL_EXPORTER_OTLP_COMPRESSION="deflate", **ENV)
    assert (
        "OTEL_EXPORTER_OTLP_COMPRESSION=deflate cannot be used with grpc"
        in warnings_in(result.stderr)[0]
    )
    assert "to send it later" in result.stderr
    assert not receiver.times


def test_http_sent_to_the_grpc_port_names_the_remedy(receiver, replay, monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    result = replay()
    assert result.returncode == 2
    assert "If this is a gRPC port, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc" in result.stderr


def test_a_closed_port_is_reported(tmp_path, free_port):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    assert "UNAVAILABLE" in warnings_in(script(tmp_path, HELLO, **env, **ENV).stderr)[0]


def test_grpc_without_its_extra_names_the_extra(tmp_path, collector):
    source = "import sys; sys.modules['grpc'] = None" + HELLO
    result = script(
        tmp_path, source, GRAPHLOG="mine", OTEL_EXPORTER_OTLP_PROTOCOL="grpc", **collector.env
    )
    assert "[grpc]" in warnings_in(result.stderr)[0]
    assert named(read_log(tmp_path), "hello")
