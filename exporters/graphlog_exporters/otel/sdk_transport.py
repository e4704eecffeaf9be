"""Sends spans through a `SpanExporter` of the OpenTelemetry SDK, such as its console exporter or a
vendor's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags, TraceState

from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import describe
from graphlog.version import __version__
from graphlog_exporters.otel.encoding import EncodedSpan
from graphlog_exporters.otel.transport import SendResult, Transport

_SCOPE = InstrumentationScope("graphlog", __version__)


class SdkTransport(Transport):
    """Decodes the queued OTLP bytes, so that an exporter gets the very spans that graphlog's own
    sender would send.

    The spans pass through no tracer and no span processor, so the SDK's limits and id generator do
    not apply. `shut_down` is False for an exporter that belongs to the application, which may go on
    using it.
    """

    # A batch should end quickly: Python aborts at exit if another thread is still writing to
    # stdout.
    batch_bytes = 2**18

    def __init__(
        self, destination: str, create: Callable[[], SpanExporter], *, shut_down: bool
    ) -> None:
        self.destination = destination
        self._create, self._shut_down = create, shut_down

    def open(self) -> None:
        self._exporter: SpanExporter = _call("creating it", self._create)

    def send(self, spans: Sequence[EncodedSpan]) -> SendResult:
        """A failed batch is not sent again: the SDK leaves retries to the exporter."""
        resource = Resource(
            _attributes(ResourceSpans.FromString(spans[0].resource).resource.attributes)
        )
        readable = [_readable_span(Span.FromString(span.data), resource) for span in spans]
        try:
            result = _call("its export()", lambda: self._exporter.export(readable))
        except GraphlogError as error:
            return SendResult(str(error))
        # The SDK's processors ignore the result, so exporters that return None are common, and they
        # work.
        if result is None or result is SpanExportResult.SUCCESS:
            return SendResult()
        return SendResult(f"its export() returned {getattr(result, 'name', type(result).__name__)}")

    def close(self) -> None:
        force_flush = getattr(self._exporter, "force_flush", None)
        flushed = _call("its force_flush()", force_flush) if force_flush else True
        if self._shut_down:
            _call("its shutdown()", self._exporter.shutdown)
        if flushed is False:
            raise GraphlogError("its force_flush() returned False")


def _call(what: str, function: Callable[[], Any]) -> Any:
    try:
        return function()
    except (Exception, SystemExit) as error:
        raise GraphlogError(f"{what} raised {describe(error)}") from None


def _readable_span(span: Span, resource: Resource) -> ReadableSpan:
    state = TraceState.from_header([span.trace_state]) if span.trace_state else None
    failed = span.status.code == span.status.STATUS_CODE_ERROR
    return ReadableSpan(
        name=span.name,
        context=_context(span.trace_id, span.span_id, state),
        parent=_context(span.trace_id, span.parent_span_id, state) if span.parent_span_id else None,
        resource=resource,
        attributes=_attributes(span.attributes),
        events=[
            Event(event.name, _attributes(event.attributes), event.time_unix_nano)
            for event in span.events
        ],
        links=[Link(_context(link.trace_id, link.span_id), {}) for link in span.links],
        status=Status(StatusCode.ERROR, span.status.message) if failed else Status(),
        start_time=span.start_time_unix_nano,
        end_time=span.end_time_unix_nano,
        instrumentation_scope=_SCOPE,
    )


def _context(trace_id: bytes, span_id: bytes, state: TraceState | None = None) -> SpanContext:
    ids = int.from_bytes(trace_id, "big"), int.from_bytes(span_id, "big")
    return SpanContext(
        *ids, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED), trace_state=state
    )


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, Any]:
    return {pair.key: _value(pair.value) for pair in pairs}


def _value(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(map(_value, value.array_value.values))
    return getattr(value, kind) if kind else None
