"""Which run and rank this process belongs to.

Ranks never talk to each other. Each derives the run's id from values that its launcher gives all
ranks of this launch and no other launch. If there are none, each node gets a run of its own, so
that two launches never share one.
"""

from __future__ import annotations

import hashlib
import os
import sys
import time

from graphlog.runtime import torchrun

_INHERITED = "GRAPHLOG_PARENT_RUN"
_INHERITED_DIR = "GRAPHLOG_PARENT_DIR"
_parents_dir = os.environ.get(_INHERITED_DIR, "")
_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports")
_SLURM_JOB = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 11), None)


def _values(*names: str) -> list[str]:
    return [os.environ.get(name, "") for name in names]


def _slurm_tasks() -> int:
    """The tasks of this `srun` step.

    A batch script or an interactive shell has SLURM's variables but is no step.
    """
    step = _number("SLURM_STEP_ID", "SLURM_STEPID")
    if step is None or step >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in os.environ:
        return 0
    return _number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1


def launcher_rank() -> int | None:
    """The rank that the innermost launcher gives. torchrun may run under mpirun, and either may run
    under SLURM.
    """
    number = _number("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    if number is None and (_slurm_tasks() > 1 or _number("SLURM_PROCID")):
        return _number("SLURM_PROCID")
    return number


def _process_group() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return int(distributed.get_rank()), int(distributed.get_world_size())
    return None


def rank() -> int:
    """A process group knows best: a program may set RANK to the number of its node."""
    if group := _process_group():
        return group[0]
    return launcher_rank() or 0


def _has_fake_ranks() -> bool:
    """With the `fake` backend, one process only pretends that the other ranks exist."""
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and _process_group() and "fake" in str(distributed.get_backend()))


def world_size() -> int | None:
    if _has_fake_ranks():
        return None
    if group := _process_group():
        return group[1]
    size = _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    return size or (_slurm_tasks() if _slurm_tasks() > 1 else None)


def restart() -> int | None:
    return _number("TORCHELASTIC_RESTART_COUNT")


def _named(launcher: str, facts: list[str]) -> str:
    return f"{launcher}-{hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}"


def _scheduled(at_least: int) -> str | None:
    """The run of an `mpirun` or `srun` that started `at_least` processes."""
    if (size := _number("OMPI_COMM_WORLD_SIZE")) and any(job := _values(*_MPI_JOB)):
        return _named("mpi", job) if size >= at_least else None
    if _slurm_tasks() >= at_least and (job_id := _number("SLURM_JOB_ID")) is not None:
        return _named(
            f"slurm-{job_id}.{_number('SLURM_STEP_ID', 'SLURM_STEPID')}", _values(*_SLURM_JOB)
        )
    return None


def _across_nodes(nodes: int) -> list[str] | None:
    """What the nodes of one torchrun job have in common, and its other launches lack."""
    rendezvous = _values("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")
    if step := _scheduled(at_least=nodes):
        return [step, *rendezvous]
    if torchrun.port_is_drawn_anew():
        return rendezvous
    if listener := torchrun.local_store():
        return [listener, *rendezvous]
    return None


def launched_run_id() -> str | None:
    """The id that all ranks of this launch arrive at; None without a launcher."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return _scheduled(at_least=2)
    nodes = _number("GROUP_WORLD_SIZE") or 1
    return _named(
        "torchrun", (nodes > 1 and _across_nodes(nodes)) or torchrun.this_launch_on_this_node()
    )


def is_split_by_node() -> bool:
    nodes = _number("GROUP_WORLD_SIZE") or 1
    return "TORCHELASTIC_RUN_ID" in os.environ and nodes > 1 and not _across_nodes(nodes)


def may_have_several_nodes() -> bool:
    """For ranks that a program starts by itself, as with mp.spawn.

    WORLD_SIZE then often counts the nodes.
    """
    address, size = os.environ.get("MASTER_ADDR", ""), _number("WORLD_SIZE") or 1
    return bool(address and not torchrun.is_loopback(address)) or size not in (1, world_size())


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"


def shared_run_id() -> tuple[str, bool]:
    """The id that this process shares with its parent, its children and its peers, and whether it
    began here.

    A launcher comes before a parent: torchrun's own process imports torch too, once on each node.
    """
    inherited = os.environ.get(_INHERITED)
    os.environ[_INHERITED] = run = launched_run_id() or inherited or new_run_id()
    return run, run != inherited


def shared_dir(run: str, setting: str) -> str:
    """The absolute path for the setting `dir`.

    A child in its parent's run gets its parent's, even after a chdir.
    """
    key = f"{run} {setting!a} "
    folder = (
        _parents_dir.removeprefix(key) if _parents_dir.startswith(key) else os.path.abspath(setting)
    )
    os.environ[_INHERITED_DIR] = key + folder
    return folder


def forget_run() -> None:
    """Children started from now on begin runs of their own."""
    os.environ.pop(_INHERITED, None)
    os.environ.pop(_INHERITED_DIR, None)
