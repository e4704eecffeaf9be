"""The OpenTelemetry exporter: a run becomes one trace, and each line of its log becomes a span
event.

`span_builder` groups the lines into spans, `encoding` turns each finished span into OTLP bytes, and
`sender` queues those and hands them to a `transport` from a thread of its own. `destinations`
chooses the transports: OTLP over HTTP or gRPC, or any `SpanExporter` of the SDK.

The SDK's span processors are not used, because they drop part of a burst without saying so. Its
OTLP exporter is not the default, because it draws on `random` and takes a redirect or a partial
rejection for success.
"""

from graphlog_exporters.otel.live import OtelExporter

__all__ = ["OtelExporter"]
