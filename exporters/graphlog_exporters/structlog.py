"""Hands each event to the application's own structlog logger, with whatever processors it has
configured.
"""

from __future__ import annotations

from collections.abc import Sequence

import structlog

from graphlog import RunInfo
from graphlog.format.events import KINDS, Event

_LEVELS = ("debug", "info", "warning", "error", "critical")
_WARNINGS = ("probe.failed", "log.capped")


class StructlogExporter:
    # Context variables and `capture_logs()` apply only to what is logged on the calling thread, and
    # at once.
    inline = True
    destination = "structlog"

    def __init__(self, info: RunInfo) -> None:
        """The logger is looked up for each event, since an application may configure structlog at
        any time.
        """

    def export(self, events: Sequence[Event]) -> None:
        for event in events:
            fields = {
                name: value for name, value in event.items() if name not in ("event", "level")
            }
            level = event.get("level", "warning" if event["event"] in _WARNINGS else "info")
            logger = structlog.get_logger(
                "graphlog" if event["event"] in KINDS else event.get("logger")
            )
            getattr(logger, level if level in _LEVELS else "info")(event["event"], **fields)

    def close(self) -> None:
        """Nothing is buffered."""
