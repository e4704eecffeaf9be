"""Which processes share a run, from the variables that each launcher sets."""

import os
import shutil
import subprocess
import sys

import pytest

from graphlog.runtime import launchers
from support import python, read_log, script, warnings_in
from training_scripts import HELLO

STEP = {
    "SLURM_JOB_ID": 71,
    "SLURM_STEP_ID": 0,
    "SLURM_NTASKS": 2,
    "SLURM_STEP_NUM_TASKS": 2,
    "SLURM_PROCID": 0,
}
MPI = {
    "OMPI_COMM_WORLD_SIZE": 2,
    "OMPI_COMM_WORLD_RANK": 0,
    "PMIX_NAMESPACE": "prterun-node1-4242@1",
}
NODE = {
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_USE_AGENT_STORE": "True",
    "TORCHELASTIC_ERROR_FILE": "/tmp/torchelastic_a/none_a/attempt_0/0/error.json",
    "MASTER_ADDR": "node1",
    "MASTER_PORT": 29500,
    "GROUP_WORLD_SIZE": 1,
    "RANK": 0,
    "LOCAL_RANK": 0,
}
STATIC = NODE | {"GROUP_WORLD_SIZE": 2, "GRAPHLOG_PARENT_RUN": "first-agent"}
C10D = STATIC | {"PET_RDZV_BACKEND": "c10d", "MASTER_PORT": 41001}
OTHER_AGENT = {"TORCHELASTIC_ERROR_FILE": "/tmp/torchelastic_b/none_b/attempt_0/0/error.json"}
OTHER_NODE = OTHER_AGENT | {"RANK": 1, "GRAPHLOG_PARENT_RUN": "second-agent"}


def given(monkeypatch, variables, function):
    with monkeypatch.context() as patch:
        patch.setenv("GRAPHLOG_PARENT_RUN", "")
        for name, value in variables.items():
            patch.setenv(name, str(value))
        return function()


@pytest.mark.parametrize(
    ("first", "change", "shared"),
    [
        pytest.param(STEP, {"SLURM_PROCID": 1}, True, id="tasks of a step"),
        pytest.param(STEP, {"SLURM_STEP_ID": 1}, False, id="the next step"),
        pytest.param(STEP, {"SLURM_RESTART_COUNT": 1}, False, id="a requeued job"),
        pytest.param(STEP, {"SLURM_CLUSTER_NAME": "other"}, False, id="another cluster"),
        pytest.param(STEP | {"SLURM_STEP_ID": ""}, {}, False, id="two commands of a batch script"),
        pytest.param(STEP | {"SLURM_PTY_PORT": 1}, {}, False, id="two commands of srun --pty"),
        pytest.param(STEP | {"SLURM_STEP_ID": 4294967290}, {}, False, id="two commands of salloc"),
        pytest.param(
            STEP | MPI,
            {"OMPI_COMM_WORLD_RANK": 1, "SLURM_STEP_ID": ""},
            True,
            id="mpirun in a batch script",
        ),
        pytest.param(MPI, {"PMIX_NAMESPACE": "prterun-node1-4300@1"}, False, id="the next mpirun"),
        pytest.param(
            NODE,
            {"TORCHELASTIC_ERROR_FILE": "/tmp/torchelastic_a/none_a/attempt_1/1/e"},
            True,
            id="restart",
        ),
        pytest.param(NODE, {"MASTER_PORT": 29501}, True, id="a restart on another port"),
        pytest.param(
            NODE | {"GRAPHLOG_PARENT_RUN": "notebook"},
            OTHER_AGENT,
            False,
            id="launches of one parent",
        ),
        pytest.param(NODE | STEP, OTHER_AGENT, False, id="one-node jobs in one step"),
        pytest.param(C10D, OTHER_NODE, True, id="nodes, c10d"),
        pytest.param(C10D, {"MASTER_PORT": 41002}, False, id="the next launch, c10d"),
        pytest.param(
            STATIC | STEP, OTHER_NODE | {"SLURM_PROCID": 1}, True, id="nodes, static, under srun"
        ),
        pytest.param(
            STATIC | STEP, {"SLURM_STEP_ID": 1}, False, id="the next launch, static, under srun"
        ),
        pytest.param(STATIC, OTHER_AGENT, False, id="the next launch, static"),
        pytest.param(
            C10D | STEP | {"SLURM_STEP_NUM_TASKS": 1},
            {"SLURM_STEP_ID": 1},
            True,
            id="a step for each node",
        ),
    ],
)
def test_who_shares_a_run(monkeypatch, first, change, shared):
    runs = {
        given(monkeypatch, variables, launchers.shared_run_id)[0]
        for variables in (first, first | change)
    }
    assert len(runs) == (1 if shared else 2)


@pytest.mark.parametrize(
    ("variables", "rank", "size"),
    [
        (STEP | {"SLURM_PROCID": 1}, 1, 2),
        (STEP | {"SLURM_STEP_ID": ""}, 0, None),
        (STEP | MPI | {"OMPI_COMM_WORLD_RANK": 5, "OMPI_COMM_WORLD_SIZE": 8}, 5, 8),
        (STEP | MPI | {"RANK": 9, "WORLD_SIZE": 16}, 9, 16),
        ({"PMI_RANK": 3, "PMI_SIZE": 4}, 3, 4),
        ({"RANK": "-1", "WORLD_SIZE": "many"}, 0, None),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, rank, size):
    assert given(monkeypatch, variables, lambda: (launchers.rank(), launchers.world_size())) == (
        rank,
        size,
    )


def test_static_nodes_are_told_of_graphlog_run_which_joins_them(tmp_path):
    (warning,) = warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **STATIC).stderr)
    assert "GRAPHLOG_RUN" in warning
    for node in (STATIC, STATIC | OTHER_NODE):
        assert not warnings_in(
            script(tmp_path, HELLO, GRAPHLOG="mine", GRAPHLOG_RUN="job-7", **node).stderr
        )
    lines = read_log(tmp_path)
    assert {(line["run"], line["rank"]) for line in lines} == {("job-7", 0), ("job-7", 1)}
    assert len({line["trace_id"] for line in lines}) == 1


def test_ranks_of_an_unknown_launcher_are_told_once(tmp_path):
    said = "".join(
        script(tmp_path, HELLO, GRAPHLOG="mine", RANK=rank, WORLD_SIZE=3).stderr
        for rank in range(3)
    )
    (warning,) = warnings_in(said)
    assert "GRAPHLOG_RUN" in warning


def test_variables_that_are_set_after_the_start_still_name_the_run(tmp_path):
    """As in a worker that `elastic_launch` spawns from a function."""
    for rank in ("0", "1"):
        variables = {name: str(value) for name, value in NODE.items()} | {"RANK": rank}
        script(
            tmp_path,
            HELLO.replace("log.info", f"os.environ.update({variables}); log.info"),
            GRAPHLOG="mine",
        )
    assert {line["rank"] for line in read_log(tmp_path)} == {0, 1}


def test_graphlog_run_under_a_launcher_shares_the_run_and_concludes_once(tmp_path):
    (tmp_path / "train.py").write_text(HELLO)
    command = ("-m", "graphlog", "run", "-a", "mine", "train.py")
    second, first = (
        python(tmp_path, *command, **STEP | {"SLURM_PROCID": rank}).stderr for rank in (1, 0)
    )
    assert "from 2 processes" in first
    assert "from 1 process" not in second


@pytest.mark.slow
def test_a_real_mpirun(tmp_path):
    mpirun = shutil.which("mpirun")
    if (
        not mpirun
        or b"Open MPI"
        not in subprocess.run([mpirun, "--version"], capture_output=True, check=False).stdout
    ):
        pytest.skip("Open MPI's mpirun is not on PATH")
    (tmp_path / "train.py").write_text(HELLO)
    env = os.environ | {
        "GRAPHLOG": "mine",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    runs = set()
    for _ in range(2):
        command = [mpirun, "--oversubscribe", "-n", "2", sys.executable, "train.py"]
        subprocess.run(command, cwd=tmp_path, env=env, timeout=120, check=True)
        lines = read_log(tmp_path)
        assert sorted(line["rank"] for line in lines if line["event"] == "hello") == [0, 1]
        runs |= {line["run"] for line in lines}
    assert len(runs) == 2


@pytest.mark.parametrize(
    ("variables", "says"),
    [
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, "the launcher is unknown"),
        (STEP | {"SLURM_PROCID": 1, "SLURM_PTY_PORT": 1}, "the launcher is unknown"),
        ({"RANK": 2, "WORLD_SIZE": 4, "GRAPHLOG_RANKS": "0,2"}, "the launcher is unknown"),
        (
            {"RANK": 1, "WORLD_SIZE": 4, "MASTER_ADDR": "node1", "GRAPHLOG_PARENT_RUN": "parent"},
            "several nodes",
        ),
        (C10D | {"TORCHELASTIC_RESTART_COUNT": 1}, "restart is recorded as a new run"),
    ],
    ids=[
        "MPICH",
        "srun in an interactive shell",
        "without rank 1",
        "children on several nodes",
        "a moved restart",
    ],
)
def test_ranks_that_may_not_share_a_run_are_told_of_graphlog_run(tmp_path, variables, says):
    (warning,) = warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **variables).stderr)
    assert (says in warning, "GRAPHLOG_RUN" in warning) == (True, True)


def test_a_launcher_that_repeats_its_id_is_noticed(tmp_path):
    first, second = (
        warnings_in(script(tmp_path, HELLO, GRAPHLOG="mine", **MPI).stderr) for _ in range(2)
    )
    assert (first, ["mix two launches" in warning for warning in second]) == ([], [True])
