"""An OTLP collector on loopback that decodes what it gets with the protobuf library, and can
misbehave.
"""

import gzip
import json
import threading
import zlib
from collections import Counter
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

NOT_ATTRIBUTES = ("ts", "event", "trace_id", "span_id", "parent_span_id")


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(item) for item in value.array_value.values]
        if kind == "array_value"
        else kind and getattr(value, kind)
    )


def as_dict(attributes):
    return {attribute.key: plain(attribute.value) for attribute in attributes}


@dataclass
class Span:
    raw: object
    resource: dict

    def __post_init__(self):
        self.name, self.id, self.trace_id = (
            self.raw.name,
            self.raw.span_id.hex(),
            self.raw.trace_id.hex(),
        )
        self.parent_id = self.raw.parent_span_id.hex() or None
        self.attributes = as_dict(self.raw.attributes)
        self.error = self.raw.status.message if self.raw.status.code == 2 else None

    @property
    def events(self):
        return [(e.name, e.time_unix_nano, as_dict(e.attributes)) for e in self.raw.events]


def spans_in(bodies):
    return [
        Span(span, as_dict(resource_spans.resource.attributes))
        for body in bodies
        for resource_spans in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope_spans in resource_spans.scope_spans
        for span in scope_spans.spans
    ]


def partial_success(rejected, message):
    response = ExportTraceServiceResponse(
        partial_success={"rejected_spans": rejected, "error_message": message}
    )
    return response.SerializeToString()


def fingerprint(trace_id, span_id, name, nanoseconds, fields):
    """Nested values travel as JSON text, so they are compared as that."""

    def flat(value):
        is_plain = isinstance(value, list) and {*map(type, value)} in (
            set(),
            {str},
            {int},
            {float},
            {bool},
        )
        nested = isinstance(value, list | dict) and not is_plain
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False) if nested else value

    attributes = {key: flat(value) for key, value in fields.items() if key not in NOT_ATTRIBUTES}
    return trace_id, span_id, name, nanoseconds, json.dumps(attributes, sort_keys=True)


def of_lines(lines):
    return Counter(
        fingerprint(e["trace_id"], e["span_id"], e["event"], e["ts"] * 1000, e) for e in lines
    )


def of_spans(spans):
    return Counter(
        fingerprint(span.trace_id, span.id, *event)
        for span in spans
        for event in span.events
        if event[0] != "check.finding"
    )


def of_sdk_spans(spans):
    def fields(event):
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in event.attributes.items()
        }

    return Counter(
        fingerprint(
            f"{span.context.trace_id:032x}",
            f"{span.context.span_id:016x}",
            e.name,
            e.timestamp,
            fields(e),
        )
        for span in spans
        for e in span.events
        if e.name != "check.finding"
    )


def assert_is_a_sound_trace(spans, outside=None):
    ids = {span.id for span in spans}
    assert len(ids) == len(spans) > 0
    assert {span.parent_id for span in spans} - ids == {outside}
    assert len({span.trace_id for span in spans}) == 1
    for span in spans:
        assert len(span.raw.events) <= 128
        assert all(span.raw.start_time_unix_nano <= e.time_unix_nano for e in span.raw.events)
        assert all(e.time_unix_nano <= span.raw.end_time_unix_nano for e in span.raw.events)


class Collector:
    """`answer(number)` gives the status, headers and body for each request; only a 200 keeps the
    spans.
    """

    def __init__(self, tls=None):
        self.bodies, self.requests = [], []
        self.answer = lambda number: (200, {}, b"")
        self.closing = threading.Event()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                decode = {"gzip": gzip.decompress, "deflate": zlib.decompress}.get(
                    self.headers["content-encoding"]
                )
                collector.requests.append((self.path, self.headers))
                status, headers, reply = collector.answer(len(collector.requests))
                if status == 200:
                    collector.bodies.append(decode(body) if decode else body)
                self.send_response(status)
                for name, value in {"content-length": len(reply), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply)

            def log_message(self, *args):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.handle_error = lambda *args: None  # a client that has given up
        if tls:
            self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "GRAPHLOG_EXPORT": "json,otel"}
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def take(self):
        """The spans that have arrived since the last call."""
        bodies, self.bodies = self.bodies, []
        return spans_in(bodies)

    def close(self):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()
