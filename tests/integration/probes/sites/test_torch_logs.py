import logging

import pytest
import torch

import graphlog
from support import named, read_log, script, warnings_in

PROGRAM = """
    import torch

    @torch.compile(backend="eager")
    def model(x):
        x = x.sin()
        print(end="")
        return x.cos()

    model(torch.ones(2)), model(torch.ones(2, 2))
"""


def test_pytorchs_artifacts_join_the_stream_and_print_only_if_asked_to(tmp_path):
    done = script(
        tmp_path, PROGRAM, GRAPHLOG="torch:graph_breaks,torch:recompiles", TORCH_LOGS="recompiles"
    )
    events = named(read_log(tmp_path), "torch.log")
    assert {e["artifact"] for e in events} == {"torch:graph_breaks", "torch:recompiles"}
    assert (events[0]["compile_id"], "print" in events[0]["message"]) == ("0/0", True)
    assert "Recompiling function" in done.stderr
    assert "Graph break" not in done.stderr


def test_leaving_restores_the_loggers():
    model = torch.compile(lambda x: x + 1, backend="eager")
    logger = logging.getLogger("torch._dynamo.guards.__recompiles")
    before = logger.level, logger.propagate, list(logger.filters)
    with graphlog.capture("torch:recompiles") as run:
        model(torch.ones(2)), model(torch.ones(2, 2))
    assert len(named(run.events, "torch.log")) == 1
    assert (logger.level, logger.propagate, logger.filters) == before


def test_a_mistyped_name_gets_the_nearest(capsys):
    with graphlog.capture("torch:graph_brakes"):
        pass
    (warning,) = warnings_in(capsys.readouterr().err)
    assert "Did you mean 'torch:graph_breaks'?" in warning


@pytest.mark.parametrize("call", ["config.dictConfig({'version': 1})", "disable(logging.INFO)"])
def test_a_job_that_turns_the_logger_off_is_told(tmp_path, call):
    done = script(
        tmp_path,
        f"\n    import logging.config, torch._dynamo; logging.{call}{PROGRAM}",
        GRAPHLOG="torch:recompiles",
    )
    (warning,) = warnings_in(done.stderr)
    assert "turned off torch:recompiles" in warning
