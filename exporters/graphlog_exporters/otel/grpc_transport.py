"""One attempt to deliver one request, over gRPC."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import urlsplit

import grpc  # type: ignore[import-untyped, import-not-found, unused-ignore]

from graphlog_exporters.otel.transport import USER_AGENT, Answer, quoted, read_acceptance
from graphlog_exporters.otel.variables import Target

_METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
_PASSING = (
    "CANCELLED",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNAVAILABLE",
    "DATA_LOSS",
)
_COMPRESSION = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}


class Grpc:
    """Holds a channel only during a request: gRPC's connections do not survive a fork, and jobs fork their loaders."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def _channel(self) -> grpc.Channel:
        target, url = self.target, urlsplit(self.target.url)
        address, options = url.netloc.rpartition("@")[2], [("grpc.primary_user_agent", USER_AGENT)]
        compression = _COMPRESSION.get(target.compression)
        if url.scheme == "http":
            return grpc.insecure_channel(address, options, compression)
        files = (target.certificate, target.client_key, target.client_certificate)
        credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() if file else None for file in files))
        return grpc.secure_channel(address, credentials, options, compression)

    def send(self, request: bytes) -> Answer:
        target = self.target
        try:
            with self._channel() as channel:
                body = channel.unary_unary(_METHOD)(request, timeout=target.timeout, metadata=[*target.headers.items()])
        except grpc.RpcError as error:
            code, details = error.code().name, error.details() or ""
            unreachable = "failed to connect" in details
            return Answer(f"{code}: {quoted(details, target)}", retry=code in _PASSING, unreachable=unreachable)
        return read_acceptance(body, target)

    def close(self) -> None:
        """No channel outlives its request."""
