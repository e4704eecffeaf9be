"""Reads the messages that an OTLP server responds with, which are the same for HTTP and gRPC."""

from __future__ import annotations

import re
from urllib.parse import unquote, urlsplit

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from graphlog.format.command_line import MASK
from graphlog_exporters.otel.transport import SendResult
from graphlog_exporters.otel.variables import OtlpSettings


def without_secrets(text: str, settings: OtlpSettings) -> str:
    """A server's message as one short line, with any credentials that it echoed masked."""
    url = urlsplit(settings.url)
    secrets = [*settings.headers.values(), url.password or "", *re.findall(r"=([^&]+)", url.query)]
    words = {
        word for secret in secrets for word in (secret, *unquote(secret).split()) if len(word) >= 4
    }
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, MASK)
    return " ".join(text.split())[:200]


def read_success(response: ExportTraceServiceResponse, settings: OtlpSettings) -> SendResult:
    """A successful response may still reject some spans, or carry a warning."""
    partial = response.partial_success
    message = without_secrets(partial.error_message, settings)
    if partial.rejected_spans <= 0:
        return SendResult(warning=message)
    return SendResult(f"it rejected spans: {message or 'no reason given'}", partial.rejected_spans)


def read_status(data: bytes) -> Status:
    """The google.rpc.Status that describes a failure.

    It is empty if the server sent something else.
    """
    try:
        return Status.FromString(data)
    except DecodeError:
        return Status()
