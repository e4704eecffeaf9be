"""Ranks that a program starts by itself."""

from support import named, read_log, script, warnings_in

SPAWN = """
    import os, graphlog, torch
    graphlog.register_artifact("mine", "")
    log = graphlog.get_artifact_logger(__name__, "mine")

    def work(rank):
        torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=3)
        log.info("hello", really=rank)
        torch.distributed.destroy_process_group()

    torch.multiprocessing.start_processes(work, nprocs=3, start_method="fork")
"""


def test_the_process_group_gives_the_rank_when_the_variable_counts_nodes(tmp_path):
    done = script(
        tmp_path,
        SPAWN,
        GRAPHLOG="mine",
        GRAPHLOG_RANKS="1-2",
        RANK=0,
        WORLD_SIZE=1,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert (done.returncode, warnings_in(done.stderr)) == (0, []), done.stderr
    events = read_log(tmp_path)
    assert [(e["rank"], e["really"]) for e in named(events, "hello")] == [(1, 1), (2, 2)]
    assert {e["world_size"] for e in named(events, "run.started")} == {3}
