"""OpenTelemetry: each line of the log becomes a span event in one trace.

lines → `tree` (spans) → `wire` (OTLP bytes) → `sender` (a bounded queue and its thread) → `transport`

The SDK's span processors and exporters are not used. They drop part of a burst, draw on `random` when they
retry, wait past their timeout at exit, and take a redirect or a partial rejection for success.
"""

from graphlog_exporters.otel.live import OtelExporter

__all__ = ["OtelExporter"]
