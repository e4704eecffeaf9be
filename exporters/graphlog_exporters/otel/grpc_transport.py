"""Sends spans as OTLP over gRPC."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped, import-not-found, unused-ignore]
from google.rpc.error_details_pb2 import RetryInfo  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from graphlog_exporters.otel.encoding import EncodedSpan, encode_request
from graphlog_exporters.otel.otlp_responses import read_status, read_success, without_secrets
from graphlog_exporters.otel.transport import SendResult, Transport
from graphlog_exporters.otel.variables import USER_AGENT, OtlpSettings

_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_RETRYABLE = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)


class GrpcTransport(Transport):
    """Opens a channel for each request, because gRPC's connections do not survive the fork of a
    data loader.
    """

    def __init__(self, settings: OtlpSettings) -> None:
        self.destination = settings.url_without_secrets
        self._settings = settings

    def send(self, spans: Sequence[EncodedSpan]) -> SendResult:
        settings = self._settings
        try:
            with self._open_channel() as channel:
                export = channel.unary_unary(_METHOD)
                body = export(
                    encode_request(spans),
                    timeout=settings.timeout,
                    metadata=[*settings.headers.items()],
                )
        except grpc.RpcError as error:
            return self._failure(error)
        return read_success(ExportTraceServiceResponse.FromString(body), settings)

    def _failure(self, error: grpc.Call) -> SendResult:
        code, details, delay = error.code().name, error.details() or "", _retry_delay(error)
        if "http1.x server" in details:
            hint = f"Set {self._settings.other_protocol}, or name the gRPC port, usually 4317"
            return SendResult(f"it does not speak gRPC. {hint}")
        # Without RetryInfo, RESOURCE_EXHAUSTED means a limit that the same request would exceed
        # again.
        retry = code in _RETRYABLE or (code == "RESOURCE_EXHAUSTED" and delay is not None)
        problem = f"{code}: {without_secrets(details, self._settings)}"
        return SendResult(
            problem,
            retry=retry,
            retry_after=delay or 0.0,
            unreachable="failed to connect" in details,
        )

    def _open_channel(self) -> grpc.Channel:
        settings, url = self._settings, urlsplit(self._settings.url)
        address = settings.dns_target or url.netloc.rpartition("@")[2]
        options = [("grpc.primary_user_agent", USER_AGENT)]
        compression = grpc.Compression.Gzip if settings.compression == "gzip" else None
        if url.scheme == "http":
            return grpc.insecure_channel(address, options, compression)
        files = (settings.certificate, settings.client_key, settings.client_certificate)
        credentials = grpc.ssl_channel_credentials(
            *(Path(file).read_bytes() if file else None for file in files)
        )
        return grpc.secure_channel(address, credentials, options, compression)


def _retry_delay(error: grpc.Call) -> float | None:
    """The seconds that the server's RetryInfo asks for, or None if it sent none."""
    status = read_status(dict(error.trailing_metadata() or ()).get("grpc-status-details-bin", b""))
    info = RetryInfo()
    if any(detail.Unpack(info) for detail in status.details):
        return max(0.0, float(info.retry_delay.ToNanoseconds()) / 1e9)
    return None
