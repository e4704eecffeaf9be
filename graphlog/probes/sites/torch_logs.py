"""`torch:NAME` records one of PyTorch's own artifacts, without changing what PyTorch prints."""

from __future__ import annotations

import logging
from typing import Any

from torch._logging import _internal as torch_logging

from graphlog.format.events import Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.patching.guard import call_guarded
from graphlog.probes.patching.patch import Patch
from graphlog.probes.patching.patch_set import PatchSet
from graphlog.probes.tracing.state import state
from graphlog.recording import dispatcher, spans
from graphlog.registry import TORCH_PREFIX
from graphlog.runtime.stderr import did_you_mean, warn

MAX_MESSAGE = 64_000


def _record(name: str, record: logging.LogRecord) -> None:
    event: Event = {"event": "torch.log", "level": record.levelname.lower(), "logger": record.name}
    event["message"] = sanitize_text(record.getMessage(), MAX_MESSAGE)
    dispatcher.emit([dispatcher.with_compile_id(event)], spans.current.span, TORCH_PREFIX + name)


def _filter(record: logging.LogRecord) -> bool:
    """Records, then lets through only what PyTorch would have printed without us."""
    logger: Any = logging.getLogger(record.name)
    name = logger.artifact_name
    call_guarded(TORCH_PREFIX + name, _record, name, record)
    if name in torch_logging.log_state.artifact_names:
        return True
    off_by_default = torch_logging.log_registry.is_off_by_default(name)
    return not off_by_default and record.levelno >= logger.parent.getEffectiveLevel()


def _is_enabled(by_the_user: bool, call: tuple[Any, ...]) -> bool:
    return by_the_user or call[1] in state.torch_artifacts


def _configured(log: Any) -> None:
    if log.artifact_name in state.torch_artifacts:
        log.addFilter(_filter)


_MODULE = "torch._logging._internal"
PATCHES = PatchSet((
    Patch(_MODULE, "LogState.is_artifact_enabled", adjust=_is_enabled),
    Patch(_MODULE, "configure_artifact_log", _configured),
))  # fmt: skip


def _warn_if_silenced(logger: Any) -> None:
    if logger.disabled or logging.root.manager.disable >= logging.DEBUG:
        how = "dictConfig or fileConfig" if logger.disabled else "logging.disable"
        warn(
            f"the job has turned off {TORCH_PREFIX}{logger.artifact_name}, as {how} does, so "
            "events may be missing"
        )


def turn_on(names: set[str]) -> None:
    """Records exactly these artifacts of PyTorch from now on."""
    registry = torch_logging.log_registry
    for name in names - registry.artifact_names:
        hint = did_you_mean(name, registry.artifact_names).replace(" '", f" '{TORCH_PREFIX}")
        warn(f"unknown artifact '{TORCH_PREFIX}{name}'.{hint}")
    names = names & registry.artifact_names
    changed = names ^ state.torch_artifacts
    state.torch_artifacts = names
    PATCHES.set_applied(bool(names))
    for qualified_name in registry.get_artifact_log_qnames() if changed else ():
        logger: Any = logging.getLogger(qualified_name)
        if logger.artifact_name in changed:
            if logger.artifact_name not in names:
                _warn_if_silenced(logger)
            logger.removeFilter(_filter)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True
            torch_logging.configure_artifact_log(logger)
