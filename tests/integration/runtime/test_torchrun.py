"""Real torchrun jobs, on gloo."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from collector import assert_is_a_sound_trace, of_lines, of_spans
from support import cli, log_files, named, python, read_log, warnings_in
from training_scripts import HELLO, TRAINING

pytestmark = pytest.mark.slow

GROUP = """
import torch.distributed as dist
dist.init_process_group("gloo")
"""


def torchrun(folder, *options, **env):
    result = python(
        folder,
        "-m",
        "torch.distributed.run",
        "--monitor-interval=0.05",
        *options,
        "train.py",
        **env,
    )
    assert result.returncode == 0, result.stderr
    return result


def ranks_by_run(folder):
    runs = [
        run for run in (folder / "graphlog-runs").iterdir() if run.name != "latest" and run.is_dir()
    ]
    return [
        sorted(int(file.name.split("-")[0].removeprefix("rank")) for file in run.iterdir())
        for run in runs
    ]


def test_ddp_is_one_run_and_one_trace_and_its_ranks_are_told_once(tmp_path, collector):
    step = """
ddp = torch.nn.parallel.DistributedDataParallel(model)
torch.compile(ddp, backend="aot_eager")(torch.ones(4, 4)).sum().backward()
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(TRAINING + GROUP + step)
    options = ("--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1")
    result = torchrun(tmp_path, *options, GRAPHLOG="annotation", **collector.env)
    assert not warnings_in(result.stderr)
    assert "0 events:" not in result.stderr  # from torchrun's own process
    assert ranks_by_run(tmp_path) == [[0, 1]]
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(read_log(tmp_path))
    assert sorted(span.name for span in spans if not span.parent_id) == ["run rank 0", "run rank 1"]

    # As if each had been copied from a node's own disk.
    for host, file in enumerate(log_files(tmp_path)):
        folder = tmp_path / "gathered" / f"host{host}" / file.resolve().parent.name
        folder.mkdir(parents=True)
        shutil.copy(file, folder)
    summary = json.loads(cli("summary", "--json", tmp_path / "gathered").stdout)
    assert [group["ranks"] for group in summary["groups"]] == [[0, 1]]
    check = cli("check", tmp_path / "gathered")
    assert check.returncode == 1
    assert check.stdout.count("h[1:3] = self.w") == 1


@pytest.mark.release
def test_fsdp2_and_dtensor_are_checked_and_the_odd_rank_shows(tmp_path):
    steps = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

mesh = init_device_mesh("cpu", (2,))
class Layer(torch.nn.Linear):
    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight, self.bias).relu()

sharded = torch.nn.Sequential(Layer(4, 4), torch.nn.Linear(4, 2))
sharded[0].compile(backend="aot_eager")
fully_shard(sharded, mesh=mesh)
sharded(torch.ones(4, 4)).sum().backward()

def gather(weight):
    with fx_traceback.annotate({"stage": 0}):
        return weight.sin().redistribute(placements=[Replicate()]).to_local()

weight = distribute_tensor(torch.ones(4, 4, requires_grad=True), mesh, [Shard(0)])
torch.compile(gather, backend="aot_eager")(weight).sum().backward()
if dist.get_rank() == 1:
    torch.compile(model, backend="aot_eager")(torch.ones(4, 4)).sum().backward()
dist.barrier()
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(TRAINING + GROUP + steps)
    result = torchrun(
        tmp_path,
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        GRAPHLOG="annotation",
    )
    assert not warnings_in(result.stderr)
    lines, logs = read_log(tmp_path), tmp_path / "graphlog-runs"
    for word in ("addmm", "all_gather"):
        assert {
            line["rank"] for line in named(lines, "meta.indexed") if word in line["target"]
        } == {0, 1}
    assert "rank 1, which differs from rank 0" in cli("summary", logs).stdout
    findings = json.loads(cli("check", "--json", logs).stdout)["findings"]
    assert {found["rank"] for found in findings if found.get("text") == "h[1:3] = self.w"} == {1}
    assert "rank 1" in cli("check", logs).stdout


def test_a_restart_stays_in_its_run_and_the_next_launch_does_not(tmp_path, free_port):
    """All from one recording parent, on one port, with the default id; then without torchrun's
    error files.
    """
    fail_once = """
import glob, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "0":
    while not os.path.exists(sys.argv[1]): time.sleep(0.01)
    os._exit(1)
if os.environ["RANK"] == "1": open(sys.argv[1], "w").close()
"""
    (tmp_path / "train.py").write_text(HELLO + fail_once)
    parent = f"""
import os, sys
from torch.distributed.run import main
options = ["--nproc-per-node=2", "--master-port={free_port}", "--max-restarts=1", "--monitor-interval=0.05"]
main([*options, "train.py", "first"])
main([*options, "train.py", "second"])
behind_a_shell = ["--no-python", "sh", "-c", f'"{{sys.executable}}" train.py third && true']
main([*options, "--log-dir", os.devnull, *behind_a_shell])
"""
    result = python(tmp_path, "-c", parent, GRAPHLOG="mine")
    assert result.returncode == 0, result.stderr
    assert ranks_by_run(tmp_path) == [[0, 0, 1, 1]] * 3
    starts = named(read_log(tmp_path), "run.started")
    assert sorted((line["restart"], line["rank"]) for line in starts) == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]


@pytest.mark.parametrize("backend", ["c10d", "static"])
def test_two_agents_share_a_run_and_their_next_launch_gets_another(tmp_path, free_port, backend):
    (tmp_path / "train.py").write_text(HELLO)

    def agent(node):
        options = [
            f"--rdzv-backend={backend}",
            f"--rdzv-endpoint=127.0.0.1:{free_port}",
            "--rdzv-id=same",
        ]
        options += ["--nnodes=2", f"--node-rank={node}", "--local-addr=127.0.0.1"]
        return torchrun(tmp_path, *options, GRAPHLOG="mine").stderr

    for _ in range(2):
        with ThreadPoolExecutor() as pool:
            assert not warnings_in("".join(pool.map(agent, (0, 1))))
    assert ranks_by_run(tmp_path) == [[0, 1]] * 2
