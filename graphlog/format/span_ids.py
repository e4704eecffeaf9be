"""What the span ids on a line promise.

The recording keeps to it, and the OpenTelemetry exporter relies on it.
"""

from __future__ import annotations

import hashlib

MAX_EVENTS = 128  # in one span. Backends keep only this many by default.


def trace_id_of(run: str) -> str:
    """The trace id of a run that has no parent span. Every rank computes the same one."""
    return hashlib.sha256(run.encode()).hexdigest()[:32]
