"""Sends spans as OTLP over HTTP."""

from __future__ import annotations

import email.utils
import gzip
import http.client
import re
import time
import zlib
from collections.abc import Sequence

import requests
from google.protobuf import json_format  # type: ignore[import-untyped, unused-ignore]
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from graphlog_exporters.otel.encoding import EncodedSpan, encode_request
from graphlog_exporters.otel.otlp_responses import read_status, read_success, without_secrets
from graphlog_exporters.otel.transport import SendResult, Transport
from graphlog_exporters.otel.variables import USER_AGENT, OtlpSettings

_RETRYABLE = (429, 502, 503, 504)
_MAX_RESPONSE_BYTES = 4 * 2**20  # after decompression, as the specification recommends
_PLAIN_SUCCESS = re.compile(rb'(?:"?[A-Za-z0-9][\w .]{0,40}"?)?\s*')  # some backends answer "OK"


class HttpTransport(Transport):
    def __init__(self, settings: OtlpSettings) -> None:
        self.destination = settings.url_without_secrets
        self._settings = settings
        self._has_responded = False
        self._session = session = requests.Session()
        session.headers.update(
            {"user-agent": USER_AGENT, **settings.headers, "content-type": "application/x-protobuf"}
        )
        if settings.compression != "none":
            session.headers["content-encoding"] = settings.compression
        if "authorization" in settings.headers:
            # Otherwise requests replaces the header with a .netrc entry.
            session.auth = lambda request: request
        if settings.client_certificate:
            key = settings.client_key
            session.cert = (
                (settings.client_certificate, key) if key else settings.client_certificate
            )

    def send(self, spans: Sequence[EncodedSpan]) -> SendResult:
        settings, request = self._settings, encode_request(spans)
        if settings.compression != "none":
            request = (
                gzip.compress(request, 1)
                if settings.compression == "gzip"
                else zlib.compress(request, 1)
            )
        verify = settings.certificate or True
        try:
            # Following a redirect would turn the POST into a GET, or hand the headers to another
            # host.
            with self._session.post(
                settings.url,
                request,
                timeout=settings.timeout,
                verify=verify,
                allow_redirects=False,
                stream=True,
            ) as response:
                return self._read_response(response)
        except requests.Timeout:
            return SendResult(f"no answer within {settings.timeout:g} s", retry=True)
        except requests.RequestException as error:
            return self._connection_failure(error)

    def close(self) -> None:
        self._session.close()

    def _connection_failure(self, error: requests.RequestException) -> SendResult:
        causes: list[BaseException] = [error]
        while deeper := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(deeper)
        hint = (
            f"If this is a gRPC port, set {self._settings.other_protocol} or name the HTTP port, "
            "usually 4318"
        )
        # A gRPC server either answers in HTTP/2 or hangs up, depending on its library and on
        # timing.
        if any(type(cause) is http.client.BadStatusLine for cause in causes):
            return SendResult(f"it does not speak HTTP/1.1. {hint}")
        cause = next((cause for cause in reversed(causes) if isinstance(cause, OSError)), error)
        problem = without_secrets(cause.strerror or type(cause).__name__, self._settings)
        if isinstance(cause, ConnectionResetError | BrokenPipeError) and not self._has_responded:
            problem = f"it closed the connection without answering. {hint}"
        return SendResult(
            problem, retry=not isinstance(error, requests.exceptions.SSLError), unreachable=True
        )

    def _read_response(self, response: requests.Response) -> SendResult:
        self._has_responded = True
        status, content_type, body = (
            response.status_code,
            response.headers.get("content-type", ""),
            _body(response),
        )
        problem = (
            f"it answered {status} {without_secrets(response.reason or '', self._settings)}".strip()
        )
        if 300 <= status < 400:
            return SendResult(f"{problem}; redirects are not followed, so name the final address")
        if len(body) > _MAX_RESPONSE_BYTES:
            return SendResult(f"{problem} with a body over 4 MiB, which is not read")
        if not 200 <= status < 300:
            if "html" not in content_type and (
                message := without_secrets(_error_message(body), self._settings)
            ):
                problem += f": {message}"
            retry_after = _seconds(response.headers.get("retry-after", ""))
            return SendResult(problem, retry=status in _RETRYABLE, retry_after=retry_after)
        if "html" in content_type and body:
            return SendResult(f"{problem} with a web page, so it is not an OTLP endpoint")
        try:
            return read_success(_export_response(body, content_type), self._settings)
        # Older versions of protobuf raise TypeError for JSON that is not an object.
        except (DecodeError, json_format.ParseError, TypeError):
            return SendResult(f"{problem} with a body that is not an OTLP response")


def _body(response: requests.Response) -> bytes:
    """Stops reading once the body is over the limit."""
    body = bytearray()
    for chunk in response.iter_content(2**16):
        body += chunk
        if len(body) > _MAX_RESPONSE_BYTES:
            break
    return bytes(body)


def _export_response(body: bytes, content_type: str) -> ExportTraceServiceResponse:
    response = ExportTraceServiceResponse()
    if _PLAIN_SUCCESS.fullmatch(body):
        return response
    if "json" in content_type or body.startswith(b"{"):
        json_format.Parse(body.decode(errors="replace"), response, ignore_unknown_fields=True)
    else:
        response.ParseFromString(body)
    return response


def _error_message(body: bytes) -> str:
    """OTLP asks for a Status message, but proxies and some backends answer in plain text
    or JSON.
    """
    text = " ".join(body.decode(errors="replace").split())
    return read_status(body).message or (text if text.isprintable() else "")


def _seconds(retry_after: str) -> float:
    """A Retry-After header holds either a number of seconds or a date."""
    if re.fullmatch(r"[0-9]{1,9}", retry_after.strip()):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0
