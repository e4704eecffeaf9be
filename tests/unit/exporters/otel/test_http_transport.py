"""How a server's responses are read."""

import gzip

import pytest
from google.rpc.status_pb2 import Status

from collector import partial_success
from graphlog_exporters.otel import encoding, variables
from graphlog_exporters.otel.http_transport import HttpTransport
from graphlog_exporters.otel.transport import SendResult

PROTOBUF, JSON = "application/x-protobuf", "application/json"
TOO_LARGE = "TRACE_TOO_LARGE: max size of trace (5000000) exceeded"
REJECTED = SendResult("it rejected spans: no reason given", 1)
UNREADABLE = "200 OK with a body that is not an OTLP response"


def send():
    transport = HttpTransport(variables.otlp_settings())
    try:
        return transport.send([encoding.EncodedSpan(b"", b"", 0, False)])
    finally:
        transport.close()


@pytest.mark.parametrize(
    ("status", "content_type", "body", "expected"),
    [
        (
            400,
            PROTOBUF,
            Status(code=9, message=TOO_LARGE).SerializeToString(),
            f"400 Bad Request: {TOO_LARGE}",
        ),
        (400, "", Status(message="zu gro\xdf").SerializeToString(), "400 Bad Request: zu gro\xdf"),
        (400, PROTOBUF, Status(code=3).SerializeToString(), "400 Bad Request"),
        (401, PROTOBUF, b"no key\n", "401 Unauthorized: no key"),
        (401, JSON, b'{"error": "no key"}', '401 Unauthorized: {"error": "no key"}'),
        (404, "text/html", b"<html>Not here</html>", "404 Not Found"),
        (200, PROTOBUF, partial_success(0, "slow down"), SendResult(warning="slow down")),
        (200, PROTOBUF, partial_success(0, ""), SendResult()),
        (
            200,
            JSON,
            b'{"partialSuccess": {"errorMessage": "slow down"}, "new": 1}',
            SendResult(warning="slow down"),
        ),
        (
            200,
            JSON,
            b'{"partialSuccess": {"rejectedSpans": "1"}}',
            REJECTED,
        ),
        (200, JSON, b"OK", SendResult()),
        (200, JSON, b"null", SendResult()),
        (200, JSON, b"", SendResult()),
        (200, "text/plain", b"OK", SendResult()),
        (200, "text/plain", b'{"partialSuccess": {"rejectedSpans": 1}}', REJECTED),
        (200, PROTOBUF, partial_success(1, "too old")[:-2], UNREADABLE),
        (200, JSON, b'{"partialSuccess": {"rejectedSpans": 1', UNREADABLE),
    ],
)
def test_responses(collector, status, content_type, body, expected):
    collector.answer = lambda number: (status, {"content-type": content_type}, body)
    assert send() == (
        SendResult(f"it answered {expected}") if isinstance(expected, str) else expected
    )


@pytest.mark.parametrize("headers", [{}, {"content-encoding": "gzip"}], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (2**16 + 1, SendResult(f"it rejected spans: {'x' * 200}", 3)),
        (2**22, SendResult(f"it rejected spans: {'x' * 200}", 3)),
        (2**22 + 1, SendResult("it answered 200 OK with a body over 4 MiB, which is not read")),
    ],
)
def test_a_body_is_read_up_to_4_mib(collector, headers, size, expected):
    framing = len(partial_success(3, "x" * size)) - size
    body = partial_success(3, "x" * (size - framing))
    assert len(body) == size
    collector.answer = lambda number: (200, headers, gzip.compress(body) if headers else body)
    assert send() == expected
