"""The first event of a log, which describes the process."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterable

from graphlog.format.command_line import without_values
from graphlog.format.events import Event
from graphlog.format.sanitize import MAX_ITEMS, sanitize, sanitize_text
from graphlog.recording.exporter import RunInfo
from graphlog.recording.parent_span import Parent
from graphlog.runtime import launchers
from graphlog.version import __version__


def run_started(info: RunInfo, artifacts: Iterable[str], parent: Parent | None) -> Event:
    versions = {"graphlog": __version__, "python": platform.python_version()}
    if torch_version := getattr(sys.modules.get("torch"), "__version__", None):
        versions["torch"] = str(torch_version)
    command = list(sys.orig_argv)
    if command[1:3] == ["-m", "graphlog.cli.bootstrap"]:  # the user's own program follows
        del command[1:3]
    event: Event = {
        "event": "run.started",
        "versions": versions,
        "command": [sanitize_text(word) for word in without_values(command)[:MAX_ITEMS]],
        "settings": sanitize(info.settings.for_the_log() | {"artifacts": sorted(artifacts)}),
        "host": info.host,
    }
    if size := launchers.world_size():
        event["world_size"] = size
    if (restart := launchers.restart()) is not None:
        event["restart"] = restart
    if (
        multiprocessing := sys.modules.get("multiprocessing")
    ) and multiprocessing.current_process().daemon:
        event["daemonic"] = True
    if parent:
        event |= {"parent_span_id": parent.span_id, "sampled": parent.sampled}
        if parent.state:
            event["trace_state"] = parent.state
    return event
