"""What an exporter is, and how one is found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Protocol

from graphlog.format.events import Event
from graphlog.runtime import signals
from graphlog.runtime.import_hook import random_state_kept
from graphlog.runtime.stderr import describe, did_you_mean, warn
from graphlog.settings import Settings


@dataclass(frozen=True)
class RunInfo:
    """What an exporter is told about the process that it serves."""

    run: str
    rank: int
    pid: int
    host: str
    # The absolute path of the run's folder, which exists only once an exporter has made it.
    folder: str
    settings: Settings


class Exporter(Protocol):
    """graphlog makes one from a `RunInfo` at a process's first event, and another in a forked
    child.

    It runs on a thread of its own, unless its class sets `inline = True`, which is a promise never
    to block. It may have three attributes. `dropped`, an int, is added to the run's count of lost
    events. `destination`, a str, is named in the line that graphlog prints at the end. `outcome`, a
    str that is read after `close`, replaces this exporter's part of that line.
    """

    def export(self, events: Sequence[Event]) -> None:
        """Takes events, which it must not change. If it raises, the exporter is turned off."""

    def close(self) -> None: ...


Factory = Callable[[RunInfo], Exporter]


def installed_exporters() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group="graphlog.exporters")}


def find_exporters(names: Sequence[str]) -> dict[str, Factory]:
    """Loads exporters by entry point.

    If none of them can be loaded, JSON is used, so that nothing is lost.
    """
    installed = installed_exporters()
    factories: dict[str, Factory] = {}
    for name in names:
        if name not in installed:
            hint = did_you_mean(name, installed) or f" There are: {', '.join(sorted(installed))}."
            warn(f"unknown exporter {name!r} is ignored.{hint}")
            continue
        try:
            with random_state_kept():
                factories[name] = installed[name].load()
        except (Exception, SystemExit) as error:
            signals.reraise_if_interrupt(error)
            warn(f"exporter {name!r} could not be loaded: {describe(error)}")
    return factories if factories or "json" in names else find_exporters(["json"])
