"""Watches PyTorch.

Importing this package loads no part of torch that `import torch` has not loaded.
"""

from __future__ import annotations

import re

import torch

from graphlog.runtime.stderr import warn
from graphlog.version import NEWEST_TORCH, OLDEST_TORCH

_SUPPORTED = "graphlog supports {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)


def _torch_version() -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])


def can_attach() -> bool:
    return _torch_version() >= OLDEST_TORCH


def version_warning() -> str | None:
    if not can_attach():
        return (
            f"torch {torch.__version__} is not supported ({_SUPPORTED}), so its work is "
            "not recorded"
        )
    if _torch_version() > NEWEST_TORCH:
        return (
            f"torch {torch.__version__} is untested ({_SUPPORTED}); run `graphlog doctor` to see "
            "what attaches"
        )
    return None


def sync(wanted: set[str]) -> None:
    """Attaches the probes for what is `wanted`: artifacts, `repair` or `bypass caches`.

    Detaches the rest.
    """
    if wanted and (warning := version_warning()):
        warn(warning)
    if can_attach():
        from graphlog.probes import table

        table.sync(wanted)
