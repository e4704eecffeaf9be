"""Which run and rank this process belongs to."""

from __future__ import annotations

import os
import sys
import time

_INHERITED = "GRAPHLOG_PARENT_RUN"
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_WORLD_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE")


def _first_number(names: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 10), None)


def launcher_rank() -> int | None:
    return _first_number(_RANKS)


def rank() -> int:
    if (number := launcher_rank()) is not None:
        return number
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank())
    return 0


def world_size() -> int | None:
    return _first_number(_WORLD_SIZES)


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def shared_run_id() -> tuple[str, bool]:
    """The id that this process shares with its parent and children, and whether it began here."""
    if inherited := os.environ.get(_INHERITED):
        return inherited, False
    os.environ[_INHERITED] = run = new_run_id()
    return run, True


def forget_run() -> None:
    """Children started from now on begin runs of their own."""
    os.environ.pop(_INHERITED, None)
