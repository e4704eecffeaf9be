"""One attempt to deliver one request, over HTTP. Whatever happens comes back as an `Answer`."""

from __future__ import annotations

import email.utils
import gzip
import re
import time
import zlib
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote, urlsplit

import requests
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from graphlog.masking import MASK
from graphlog.version import __version__
from graphlog_exporters.otel.variables import SettingError, Target

USER_AGENT = f"graphlog/{__version__}"
_BUSY = (429, 502, 503, 504)
_MAX_ANSWER_BYTES = 2**16


@dataclass(frozen=True)
class Answer:
    problem: str = ""  # empty when every span was taken
    rejected: int | None = None  # how many spans were not; None for all
    retry: bool = False
    retry_after: float = 0.0
    unreachable: bool = False


class Transport(Protocol):
    target: Target

    def send(self, request: bytes) -> Answer: ...

    def close(self) -> None: ...


def connect(target: Target) -> Transport:
    if target.protocol != "grpc":
        return _Http(target)
    try:
        from graphlog_exporters.otel.grpc_transport import Grpc
    except ImportError:
        raise SettingError("the protocol grpc needs grpcio, which comes with graphlog's extra [grpc]") from None
    return Grpc(target)


def quoted(text: str, target: Target) -> str:
    """A server's words, without the credentials that it may have echoed."""
    url = urlsplit(target.url)
    secrets = [*target.headers.values(), url.password or "", *re.findall(r"=([^&]+)", url.query)]
    words = {word for secret in secrets for word in (secret, *unquote(secret).split()) if len(word) >= 4}
    for word in sorted(words, key=len, reverse=True):
        text = text.replace(word, MASK)
    return " ".join(text.split())[:200]


def read_acceptance(body: bytes, target: Target) -> Answer:
    """A success may still say that some spans were rejected."""
    partial = ExportTraceServiceResponse.FromString(body).partial_success
    if partial.rejected_spans <= 0:
        return Answer()
    return Answer(
        f"it rejected spans: {quoted(partial.error_message, target) or 'no reason given'}", partial.rejected_spans
    )


class _Http:
    def __init__(self, target: Target) -> None:
        self.target = target
        self._session = session = requests.Session()
        session.headers.update({"user-agent": USER_AGENT, **target.headers, "content-type": "application/x-protobuf"})
        if target.compression != "none":
            session.headers["content-encoding"] = target.compression
        if "authorization" in target.headers:
            session.auth = lambda request: request  # or a .netrc entry would replace the header
        if target.client_certificate:
            key = target.client_key
            session.cert = (target.client_certificate, key) if key else target.client_certificate

    def send(self, request: bytes) -> Answer:
        target = self.target
        if target.compression != "none":
            request = gzip.compress(request, 1) if target.compression == "gzip" else zlib.compress(request, 1)
        verify = target.certificate or True
        try:
            # Following a redirect would turn the POST into a GET, or hand the headers to another host.
            with self._session.post(
                target.url, request, timeout=target.timeout, verify=verify, allow_redirects=False, stream=True
            ) as response:
                body = b""
                for chunk in response.iter_content(_MAX_ANSWER_BYTES):
                    if len(body := body + chunk) >= _MAX_ANSWER_BYTES:
                        break
                return self._read(response, body)
        except requests.Timeout:
            return Answer(f"no answer within {target.timeout:g} s", retry=True)
        except requests.RequestException as error:
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            problem = quoted(getattr(cause, "strerror", None) or type(cause).__name__, target)
            return Answer(problem, retry=not isinstance(error, requests.exceptions.SSLError), unreachable=True)

    def _read(self, response: requests.Response, body: bytes) -> Answer:
        status, kind = response.status_code, response.headers.get("content-type", "")
        problem = f"it answered {status} {quoted(response.reason or '', self.target)}".strip()
        if 300 <= status < 400:
            return Answer(f"{problem}; redirects are not followed, so name the final address")
        if not 200 <= status < 300:
            if "html" not in kind and (words := re.search(rb"[ -~]{8,}", body)):
                problem += f": {quoted(words[0].decode(), self.target)}"
            return Answer(problem, retry=status in _BUSY, retry_after=_seconds(response.headers.get("retry-after", "")))
        if "html" in kind and body:
            return Answer(f"{problem} with a web page, so it is no OTLP endpoint")
        if rejected := "json" in kind and re.search(rb'"rejected_?[sS]pans":\s*"?([1-9]\d{0,9})', body):
            return Answer("it rejected spans", int(rejected[1]))
        try:
            return read_acceptance(body, self.target)
        except DecodeError:  # some backends answer "OK" or "{}"
            return Answer()

    def close(self) -> None:
        self._session.close()


def _seconds(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]{1,9}", retry_after.strip()):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else 0.0
