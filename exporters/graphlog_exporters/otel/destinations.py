"""Chooses where a trace goes: to the `span_exporter` argument, to what OTEL_TRACES_EXPORTER names,
or over OTLP.

Each transport is imported only when it is chosen, because each brings a library that is slow to
import.
"""

from __future__ import annotations

import inspect
import os
import sys
from importlib.metadata import entry_points
from typing import Any

from graphlog.runtime import signals
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.import_hook import random_state_kept
from graphlog.runtime.stderr import describe, did_you_mean, warn
from graphlog_exporters.otel import variables
from graphlog_exporters.otel.transport import Transport

_ENTRY_POINT_GROUP = "opentelemetry_traces_exporter"
# The SDK's names for OTLP, with the protocol that each implies. graphlog's own sender serves all
# three.
_OTLP_PROTOCOLS = {"otlp": None, "otlp_proto_http": "http/protobuf", "otlp_proto_grpc": "grpc"}


def choose(span_exporter: Any = None) -> tuple[list[Transport], list[str]]:
    """Returns the transports, and a message for each destination that cannot be used."""
    transports, problems = [], []
    for name in _known_names() if span_exporter is None else [None]:
        try:
            with random_state_kept():
                transports.append(_from_name(name) if name else _from_argument(span_exporter))
        except GraphlogError as error:
            problems.append(str(error))
    return transports, problems


def _known_names() -> list[str]:
    """The specification says to ignore an unknown name with a warning, which may leave
    the default.
    """
    names = [name for name in variables.exporter_names() if name != "none"]
    if unknown := [name for name in names if name not in _OTLP_PROTOCOLS]:
        installed = {*_OTLP_PROTOCOLS, *_installed_exporters()}
        names = [name for name in names if name in installed]
        for name in unknown:
            if name not in installed:
                hint = (
                    did_you_mean(name, installed, cutoff=0.7)
                    or f" There are: {', '.join(sorted(installed))}."
                )
                effect = "it is ignored" if names else "otlp is used"
                warn(
                    f"OTEL_TRACES_EXPORTER names {name[:80]!r}, which is not installed, so "
                    f"{effect}.{hint}"
                )
    return names or ["otlp"]


def _installed_exporters() -> dict[str, Any]:
    return {point.name.lower(): point for point in entry_points(group=_ENTRY_POINT_GROUP)}


def _from_argument(exporter: Any) -> Transport:
    from graphlog_exporters.otel.sdk_transport import SdkTransport

    export = getattr(exporter, "export", None)
    name = (
        f"the class {exporter.__name__}" if isinstance(exporter, type) else type(exporter).__name__
    )
    if isinstance(exporter, type) or not callable(export) or inspect.iscoroutinefunction(export):
        raise GraphlogError(
            f"span_exporter must be an instance of OpenTelemetry's SpanExporter, and got {name}"
        )
    return SdkTransport(name, lambda: exporter, shut_down=False)


def _from_name(name: str) -> Transport:
    if name in _OTLP_PROTOCOLS:
        return _otlp_transport(_OTLP_PROTOCOLS[name])
    from graphlog_exporters.otel.sdk_transport import SdkTransport

    destination = f"the span exporter {name!r}"
    try:
        exporter_class = _installed_exporters()[name].load()
    except (Exception, SystemExit) as error:
        signals.reraise_if_interrupt(error)
        raise GraphlogError(f"{destination} could not be loaded: {describe(error)}") from None
    if name == "console" and sys.stdout is sys.__stdout__:
        # It gets a stream of its own. Through sys.stdout, a full pipe would hang the job at exit,
        # and a closed pipe would change its exit status.
        return SdkTransport(
            destination,
            lambda: exporter_class(out=os.fdopen(1, "w", closefd=False)),
            shut_down=True,
        )
    return SdkTransport(destination, exporter_class, shut_down=True)


def _otlp_transport(protocol: str | None) -> Transport:
    settings = variables.otlp_settings(protocol)
    if settings.protocol != "grpc":
        from graphlog_exporters.otel.http_transport import HttpTransport

        return HttpTransport(settings)
    try:
        from graphlog_exporters.otel.grpc_transport import GrpcTransport
    except ImportError:
        raise GraphlogError(
            "the protocol grpc needs `pip install grpcio`, or graphlog's extra [grpc]"
        ) from None
    return GrpcTransport(settings)
