"""The standard `OTEL_*` variables. No message from here holds a header's value or a URL's login."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from opentelemetry.sdk.resources import OTELResourceDetector

from graphlog.events import Event
from graphlog.notices import did_you_mean, warn

_PROTOCOLS = ("http/protobuf", "grpc")
_SAMPLERS = [f"{base}{name}" for base in ("", "parentbased_") for name in ("always_on", "always_off", "traceidratio")]
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class SettingError(Exception):
    """A variable's value leaves nowhere to send to."""


@dataclass(frozen=True)
class Target:
    protocol: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    timeout: float
    compression: str
    certificate: str
    client_certificate: str
    client_key: str

    @property
    def shown(self) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _value(name: str) -> str:
    return os.environ.get(name, "").strip()


def _name(option: str) -> str:
    """The variable for traces if it is set, or else the one for all signals."""
    specific = f"OTEL_EXPORTER_OTLP_TRACES_{option}"
    return specific if _value(specific) else f"OTEL_EXPORTER_OTLP_{option}"


def _choice(name: str, known: tuple[str, ...] | list[str], default: str) -> str:
    word = _value(name).lower() or default
    if word not in known:
        warn(f"{name}={word[:80]} is not supported, so {default} is used.{did_you_mean(word, known, cutoff=0.75)}")
    return word if word in known else default


def _number(name: str, low: float, high: float, default: float) -> float:
    try:
        if low <= (number := float(_value(name) or default)) <= high:
            return number
    except ValueError:
        pass
    warn(f"{name} is ignored: expected a number from {low:g} to {high:g}, got {_value(name)!r:.80}")
    return default


def switched_off() -> str | None:
    if _value("OTEL_SDK_DISABLED").lower() == "true":
        return "OTEL_SDK_DISABLED is true"
    return "OTEL_TRACES_EXPORTER is none" if _value("OTEL_TRACES_EXPORTER").lower() == "none" else None


def sampled_out(started: Event) -> str | None:
    """One decision for the whole run. It depends on the trace id alone, so all ranks take the same."""
    sampler = _choice("OTEL_TRACES_SAMPLER", _SAMPLERS, "parentbased_always_on")
    if sampler.startswith("parentbased_") and "sampled" in started:
        return None if started["sampled"] else "the parent span is not sampled"
    kept = sampler.endswith("always_on")
    if sampler.endswith("traceidratio"):
        from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased

        by_ratio = TraceIdRatioBased(_number("OTEL_TRACES_SAMPLER_ARG", 0, 1, 1))
        kept = by_ratio.should_sample(None, int(started["trace_id"], 16), "run").decision is not Decision.DROP
    return None if kept else f"OTEL_TRACES_SAMPLER={sampler} left it out"


def resource_attributes() -> dict[str, object]:
    return dict(OTELResourceDetector().detect().attributes)


def target() -> Target:
    protocol = _choice(_name("PROTOCOL"), _PROTOCOLS, "http/protobuf")
    timeout = _number(_name("TIMEOUT"), 0, 10**7, 10) or 10
    return Target(
        protocol,
        _url(protocol),
        _headers(),
        # The specification counts in milliseconds and Python's SDK in seconds. Each is absurd in the other's range.
        timeout / 1000 if timeout >= 500 else timeout,
        _choice(_name("COMPRESSION"), ("none", "gzip", "deflate"), "none"),
        *(_file(_name(option)) for option in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY")),
    )


def _url(protocol: str) -> str:
    name = _name("ENDPOINT")
    url = _value(name) or f"http://localhost:{4317 if protocol == 'grpc' else 4318}"
    if protocol == "grpc" and "://" not in url:
        url = f"{'http' if _value(_name('INSECURE')).lower() == 'true' else 'https'}://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise SettingError(f"{name} is no URL such as http://collector:4318") from None
    if protocol == "grpc" or "TRACES" in name:
        return url
    return parts._replace(path=parts.path.rstrip("/") + "/v1/traces").geturl()


def _headers() -> dict[str, str]:
    """The SDK's parser logs an entry that it cannot read, value and all."""
    name, headers = _name("HEADERS"), {}
    for number, entry in enumerate(_value(name).split(","), 1):
        key, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if equals and _HEADER_NAME.fullmatch(key) and value.isascii() and value.isprintable():
            headers[key.lower()] = value
        elif entry.strip():
            warn(f"entry {number} of {name} is ignored: expected name=value, in printable ASCII")
    return headers


def _file(name: str) -> str:
    if (path := _value(name)) and not os.path.isfile(path):
        raise SettingError(f"{name} names no file")  # the value may be the key itself
    return path and os.path.abspath(path)
