"""Watches PyTorch. Importing this package imports nothing of torch that `import torch` has not."""

from __future__ import annotations

import re

import torch

from graphlog.notices import warn
from graphlog.version import NEWEST_TORCH, OLDEST_TORCH

_attached = False


def version_problem() -> tuple[bool, str] | None:
    """Whether this torch can be watched at all, and what to tell the user; None for a supported one."""
    version = tuple(int(number) for number in re.findall(r"\d+", torch.__version__)[:2])
    supported = "graphlog supports {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)
    if version < OLDEST_TORCH:
        return False, f"torch {torch.__version__} is not supported ({supported}), so its work is not recorded"
    if version > NEWEST_TORCH:
        return True, f"torch {torch.__version__} is untested ({supported}); run `graphlog doctor` to see what attaches"
    return None


def sync(wanted: set[str]) -> None:
    """Attaches the probes for the artifacts in `wanted`, and for the word `repair`, and detaches the rest."""
    global _attached
    if not (wanted or _attached):
        return
    if problem := version_problem():
        warn(problem[1])
        if not problem[0]:
            return
    from graphlog.probes import table

    _attached = bool(wanted)
    table.sync(wanted)
