"""Warns when the ranks of a job cannot be shown to share one run that is theirs alone."""

from __future__ import annotations

import glob
import os

from graphlog.runtime import launchers
from graphlog.runtime.stderr import warn
from graphlog.settings import Settings

_REMEDY = "For one run, give all ranks the same new GRAPHLOG_RUN"


def warn_if_ranks_may_be_apart(settings: Settings, run_began_here: bool) -> None:
    """One rank speaks for the job."""
    if launchers.is_split_by_node():
        if os.environ.get("LOCAL_RANK") == "0":
            cause = "a static rendezvous does not tell one launch from the next"
            warn(
                f"each node records a run of its own, since {cause}. {_REMEDY}, or use "
                "--rdzv-backend=c10d"
            )
        return
    rank = launchers.rank()
    if launchers.launched_run_id() or rank == 0 or any(map(settings.records_rank, range(1, rank))):
        return
    if run_began_here and (launchers.world_size() or launchers.launcher_rank()):
        warn(f"each rank records a run of its own, since the launcher is unknown. {_REMEDY}")
    elif launchers.world_size() and launchers.may_have_several_nodes():
        warn(
            "ranks that different processes have started, as on several nodes, record separate "
            f"runs. {_REMEDY}"
        )


def warn_if_the_id_misleads(folder: str) -> None:
    """For a run whose id comes from the launcher.

    Some launchers repeat an id, and some change it at a restart.
    """
    rank, run = launchers.rank(), os.path.basename(folder)
    if launchers.restart():
        if not os.path.exists(folder):
            warn(
                f"this restart is recorded as a new run, {run}, apart from any earlier "
                f"attempt. {_REMEDY}"
            )
    elif glob.glob(os.path.join(glob.escape(folder), f"rank{rank}-*")):
        warn(
            f"run {run} has a log of rank {rank} already, so it may now mix two launches. {_REMEDY}"
        )
