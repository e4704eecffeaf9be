"""`torch:NAME` brings one of PyTorch's own artifacts into the stream, and leaves what it prints as it was."""

from __future__ import annotations

import logging
from typing import Any

from torch._logging import _internal as torch_logging

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.notices import did_you_mean, warn
from graphlog.probes.patching import Patch, PatchSet, shielded
from graphlog.registry import TORCH_PREFIX
from graphlog.values import clean_text

MAX_MESSAGE = 64_000
_names: set[str] = set()


def _record(name: str, record: logging.LogRecord) -> None:
    event: Event = {"event": "torch.log", "level": record.levelname.lower(), "logger": record.name}
    event["message"] = clean_text(record.getMessage(), MAX_MESSAGE)
    hub.emit([hub.in_compile(event)], spans.current.span, TORCH_PREFIX + name)


def _filter(record: logging.LogRecord) -> bool:
    """Records, then lets through only what PyTorch would have printed without us."""
    logger: Any = logging.getLogger(record.name)
    name = logger.artifact_name
    shielded(TORCH_PREFIX + name, _record, name, record)
    if name in torch_logging.log_state.artifact_names:
        return True
    off_by_default = torch_logging.log_registry.is_off_by_default(name)
    return not off_by_default and record.levelno >= logger.parent.getEffectiveLevel()


def _configured(log: Any) -> None:
    if log.artifact_name in _names:
        log.addFilter(_filter)


_MODULE = "torch._logging._internal"
PATCHES = PatchSet((
    Patch(_MODULE, "LogState.is_artifact_enabled", adjust=lambda enabled, call: enabled or call[1] in _names),
    Patch(_MODULE, "configure_artifact_log", _configured),
))  # fmt: skip


def _warn_if_silenced(logger: Any) -> None:
    if logger.disabled or logging.root.manager.disable >= logging.DEBUG:
        how = "dictConfig or fileConfig" if logger.disabled else "logging.disable"
        warn(f"the job has turned off {TORCH_PREFIX}{logger.artifact_name}, as {how} does, so events may be missing")


def follow(names: set[str]) -> None:
    registry = torch_logging.log_registry
    for name in names - registry.artifact_names:
        hint = did_you_mean(name, registry.artifact_names).replace(" '", f" '{TORCH_PREFIX}")
        warn(f"unknown artifact '{TORCH_PREFIX}{name}'.{hint}")
    names = names & registry.artifact_names
    changed = names ^ _names
    _names.symmetric_difference_update(changed)
    if names:
        PATCHES.apply()
    else:
        PATCHES.undo()
    for qualified_name in registry.get_artifact_log_qnames() if changed else ():
        logger: Any = logging.getLogger(qualified_name)
        if logger.artifact_name in changed:
            if logger.artifact_name not in names:
                _warn_if_silenced(logger)
            logger.removeFilter(_filter)
            logger.setLevel(logging.NOTSET)
            logger.propagate = True
            torch_logging.configure_artifact_log(logger)
