"""The span that a run belongs under: the application's current one, or the one that TRACEPARENT
names.

OpenTelemetry is never imported here. An application that has a current span has imported it.
"""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

from graphlog.format.sanitize import sanitize_text
from graphlog.runtime import signals
from graphlog.runtime.stderr import warn

_TRACEPARENT = re.compile(
    r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?"
)


class Parent(NamedTuple):
    trace_id: str
    span_id: str
    sampled: bool
    state: str

    @property
    def traceparent(self) -> str:
        return f"00-{self.trace_id}-{self.span_id}-{self.sampled:02x}"


def of_application() -> Parent | None:
    if not (trace := sys.modules.get("opentelemetry.trace")):
        return None
    try:
        span = trace.get_current_span().get_span_context()
        if not span.is_valid:
            return None
        state = sanitize_text(span.trace_state.to_header()) if span.trace_state else ""
        return Parent(
            f"{span.trace_id:032x}", f"{span.span_id:016x}", bool(span.trace_flags & 1), state
        )
    except Exception as error:  # half imported, or a span class of the application's own
        signals.reraise_if_interrupt(error)
        return None


def of_environment() -> Parent | None:
    if not (text := os.environ.get("TRACEPARENT", "").strip()):
        return None
    match = _TRACEPARENT.fullmatch(text)
    if not match or (match[1] == "00" and match[5]):
        warn("TRACEPARENT is ignored: expected 00-<32 hex digits>-<16 hex digits>-<2 hex digits>")
        return None
    return Parent(
        match[2],
        match[3],
        bool(int(match[4], 16) & 1),
        sanitize_text(os.environ.get("TRACESTATE", "").strip()),
    )
