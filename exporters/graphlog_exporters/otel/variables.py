"""Reads the standard `OTEL_*` variables.

No message from here shows a header's value or a URL's credentials.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector

from graphlog.format.events import Event
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean, warn
from graphlog.version import __version__

USER_AGENT = f"graphlog/{__version__}"
_PROTOCOLS = ("http/protobuf", "grpc")
_SAMPLERS = [
    f"{base}{name}"
    for base in ("", "parentbased_")
    for name in ("always_on", "always_off", "traceidratio")
]
_DNS_PREFIX = re.compile("dns://[^/]*/")  # a name server may stand between the slashes
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class OtlpSettings:
    protocol: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    timeout: float
    compression: str
    certificate: str
    client_certificate: str
    client_key: str
    dns_target: str  # the endpoint as it was given, if it has gRPC's form dns:///host:port
    other_protocol: str  # the assignment that chooses the protocol that is not in use

    @property
    def url_without_secrets(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_variable(option: str) -> str:
    """The name of the variable for traces if that is set, and otherwise of the one for
    all signals.
    """
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    return specific if _value(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _choice(name: str, known: Sequence[str], default: str) -> str:
    word = _value(name).lower() or default
    if word not in known:
        warn(
            f"{name}={word[:80]} is not supported, so {default} is "
            f"used.{did_you_mean(word, known, cutoff=0.75)}"
        )
    return word if word in known else default


def _number(name: str, low: float, high: float, default: float) -> float:
    try:
        if low <= (number := float(_value(name) or default)) <= high:
            return number
    except ValueError:
        pass
    warn(f"{name} is ignored: expected a number from {low:g} to {high:g}, got {_value(name)!r:.80}")
    return default


def exporter_names() -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^,\s]+", _value("OTEL_TRACES_EXPORTER").lower())))


def why_disabled(*, has_argument: bool = False) -> str | None:
    """A `span_exporter` argument overrides OTEL_TRACES_EXPORTER, as arguments override variables
    everywhere.
    """
    if _value("OTEL_SDK_DISABLED").lower() == "true":
        return "OTEL_SDK_DISABLED is true"
    return (
        "OTEL_TRACES_EXPORTER is none"
        if exporter_names() == ["none"] and not has_argument
        else None
    )


def why_not_sampled(run_started: Event) -> str | None:
    """A run is sampled as a whole.

    The decision depends only on the trace id, so all ranks make the same one.
    """
    sampler = _choice("OTEL_TRACES_SAMPLER", _SAMPLERS, "parentbased_always_on")
    if sampler.startswith("parentbased_") and "sampled" in run_started:
        return None if run_started["sampled"] else "the parent span is not sampled"
    is_sampled = sampler.endswith("always_on")
    if sampler.endswith("traceidratio"):
        from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased

        by_ratio = TraceIdRatioBased(_number("OTEL_TRACES_SAMPLER_ARG", 0, 1, 1))
        is_sampled = (
            by_ratio.should_sample(None, int(run_started["trace_id"], 16), "run").decision
            is not Decision.DROP
        )
    return None if is_sampled else f"OTEL_TRACES_SAMPLER={sampler} left it out"


def resource_attributes() -> dict[str, object]:
    return dict(OTELResourceDetector().detect().attributes)


def otlp_settings(protocol: str | None = None) -> OtlpSettings:
    """`protocol` is the one that a name in OTEL_TRACES_EXPORTER implies."""
    if protocol:
        other = f"OTEL_TRACES_EXPORTER=otlp_proto_{'http' if protocol == 'grpc' else 'grpc'}"
    else:
        protocol = _choice(name := _otlp_variable("PROTOCOL"), _PROTOCOLS, "http/protobuf")
        other = f"{name}={'http/protobuf' if protocol == 'grpc' else 'grpc'}"
    timeout = _number(_otlp_variable("TIMEOUT"), 0, 10**7, 10) or 10
    endpoint = _value(_otlp_variable("ENDPOINT"))
    if _DNS_PREFIX.match(endpoint) and protocol != "grpc":
        raise GraphlogError(f"{_otlp_variable('ENDPOINT')} starts with dns://, which needs {other}")
    return OtlpSettings(
        protocol=protocol,
        url=_url(protocol),
        headers=_headers(),
        # The specification means milliseconds and Python's SDK means seconds. The size shows which
        # the user meant.
        timeout=timeout / 1000 if timeout >= 500 else timeout,
        compression=_compression(protocol),
        certificate=_file(_otlp_variable("CERTIFICATE")),
        client_certificate=_file(_otlp_variable("CLIENT_CERTIFICATE")),
        client_key=_file(_otlp_variable("CLIENT_KEY")),
        dns_target=endpoint if _DNS_PREFIX.match(endpoint) else "",
        other_protocol=other,
    )


def _compression(protocol: str) -> str:
    name = _otlp_variable("COMPRESSION")
    compression = _choice(name, ("none", "gzip", "deflate"), "none")
    if protocol == "grpc" and compression == "deflate":
        raise GraphlogError(
            f"{name}=deflate cannot be used with grpc, because the Collector rejects it. Use gzip"
        )
    return compression


def _url(protocol: str) -> str:
    name = _otlp_variable("ENDPOINT")
    url = _value(name) or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    if dns_prefix := _DNS_PREFIX.match(url):
        url = url[dns_prefix.end() :]
    if protocol == "grpc" and "://" not in url:
        url = (
            f"{'http' if _value(_otlp_variable('INSECURE')).lower() == 'true' else 'https'}://{url}"
        )
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise GraphlogError(f"{name} is not a URL such as http://collector:4318") from None
    if protocol == "grpc" or "TRACES" in name:
        return url
    return parts._replace(path=parts.path.rstrip("/") + "/v1/traces").geturl()


def _headers() -> dict[str, str]:
    """The SDK's parser is not used, because it logs an invalid entry together with its secret
    value.
    """
    name, headers = _otlp_variable("HEADERS"), {}
    for number, entry in enumerate(_value(name).split(","), 1):
        key, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if equals and _HEADER_NAME.fullmatch(key) and value.isascii() and value.isprintable():
            headers[key.lower()] = value
        elif entry.strip():
            warn(f"entry {number} of {name} is ignored: expected name=value, in printable ASCII")
    return headers


def _file(name: str) -> str:
    if (path := _value(name)) and not os.path.isfile(path):
        # Not shown, in case the value is the key itself.
        raise GraphlogError(f"{name} names no file")
    return path and os.path.abspath(path)
