"""See, check and repair how PyTorch attributes FX nodes to labels, modules and source lines.

The names in ``__all__`` are the public API. Submodules are private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from graphlog.version import __version__

if TYPE_CHECKING:
    from graphlog.api import capture, disable, enable, repair, repairing
    from graphlog.loggers import get_artifact_logger, register_artifact
    from graphlog.recorded_run import RecordedRun, read
    from graphlog.recording.exporter import Exporter, RunInfo
    from graphlog.runtime.errors import GraphlogError
    from graphlog.user_passes import watch_pass

__all__ = [
    "Exporter",
    "GraphlogError",
    "RecordedRun",
    "RunInfo",
    "__version__",
    "capture",
    "disable",
    "enable",
    "get_artifact_logger",
    "read",
    "register_artifact",
    "repair",
    "repairing",
    "watch_pass",
]

# Every `import torch` imports this file, so the rest loads on first use.
_HOMES = {
    "Exporter": "recording.exporter",
    "RunInfo": "recording.exporter",
    "GraphlogError": "runtime.errors",
    "RecordedRun": "recorded_run",
    "read": "recorded_run",
    "get_artifact_logger": "loggers",
    "register_artifact": "loggers",
    "watch_pass": "user_passes",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'graphlog' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"graphlog.{_HOMES.get(name, 'api')}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
