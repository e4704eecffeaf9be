import pytest
import torch

import graphlog
import programs
from support import write_log


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The log file of a program, recorded once."""
    logs = {}

    def log_of(program, *args):
        if (program, args) not in logs:
            torch.compiler.reset()
            with graphlog.capture() as run:
                program(*args)
            logs[program, args] = write_log(
                tmp_path_factory.mktemp("log") / "run.jsonl", run.events
            )
        return logs[program, args]

    return log_of


@pytest.fixture
def wrong(recorded):
    return recorded(programs.slice_assignment, 3)


@pytest.fixture
def right(recorded):
    return recorded(programs.fan_out)
