"""Turning graphlog on and off from code."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import msgspec

from graphlog import autoload, session
from graphlog.format.events import Event
from graphlog.recorded_run import RecordedRun
from graphlog.recording.exporter import Exporter, RunInfo
from graphlog.recording.recorder import Recording
from graphlog.runtime import launchers

Words = str | Iterable[str]


def _joined(artifacts: Sequence[Words]) -> list[str]:
    return [word for item in artifacts for word in ([item] if isinstance(item, str) else item)]


@contextmanager
def _without_stale_code() -> Iterator[None]:
    """When repair is turned on or off, drops the code that Dynamo compiled before, so that it is
    not reused.
    """
    before = session.is_repairing()
    yield
    if session.is_repairing() != before and (dynamo := sys.modules.get("torch._dynamo")):
        dynamo.reset_code_caches()


def enable(*artifacts: Words, **settings: object) -> None:
    """Starts recording to the exporters, in place of a recording that is already on.

    `settings` are those of docs/settings.md, by their TOML names, and `config`. What is not given
    comes from the environment and the settings file; if no artifact is named anywhere, the default
    set is on.
    """
    arguments = {**settings, "artifacts": _joined(artifacts) or settings.get("artifacts")}
    loaded = session.load_settings(arguments, os.environ)
    if not loaded.artifacts and not arguments["artifacts"]:
        loaded = session.load_settings({**arguments, "artifacts": "1"}, os.environ)
    with _without_stale_code():
        session.start(loaded)


def disable() -> None:
    """Ends the recording that `enable` or the environment started, and restores PyTorch."""
    with _without_stale_code():
        session.stop()


@contextmanager
def capture(
    *artifacts: Words, events: Words | None = None, modules: Words | None = None
) -> Iterator[RecordedRun]:
    """Records in memory for the length of a block, beside any other recording and whatever the
    environment says.
    """
    run = RecordedRun()

    class Memory(Exporter):
        inline = True

        def __init__(self, info: RunInfo) -> None: ...

        def export(self, events: Sequence[Event]) -> None:
            # A deep copy, since events share dicts with each other.
            run.events += msgspec.to_builtins(events)

        def close(self) -> None: ...

    autoload.start_if_asked()
    arguments = {
        "artifacts": _joined(artifacts) or "1",
        "export": "memory",
        "events": events,
        "modules": modules,
    }
    settings = session.load_settings(arguments, {})
    session.warn_of_unknown_artifacts(settings, sure=True)
    recording = Recording(settings, launchers.new_run_id(), {"memory": Memory})
    session.add(recording)
    try:
        yield run
    finally:
        session.remove(recording)


@contextmanager
def repairing() -> Iterator[None]:
    """Corrects the labels of every joint graph traced in the block. See docs/repair.md.

    Dynamo's compiled code is dropped on the way in and out, so that repaired and unrepaired code
    never mix.
    """
    with _without_stale_code():
        session.request_repair(+1)
    try:
        yield
    finally:
        with _without_stale_code():
            session.request_repair(-1)


def repair(graph_module: Any) -> list[Event]:
    """Gives the backward nodes of a whole-step `make_fx` graph their true labels, and returns the
    changes.

    The graph must have been traced under `repairing()`, or while the `annotation` artifact was on.
    """
    from graphlog.probes.repair.corrections import repair_whole_step

    return repair_whole_step(graph_module)
