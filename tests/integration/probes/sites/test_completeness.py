"""PyTorch's own `annotation` log, taken in the same process, is the oracle."""

import logging
import re

import pytest

import graphlog
import models
import programs
from graphlog.format.events import verdict_of
from support import named

_SOURCES = {
    "current_meta grad_fn_seq_nr": "grad_fn",
    "current_meta": "grad_fn",
    "current_meta seq_nr": "preserved",
}


@pytest.fixture
def torchs_log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    modules = ("torch.fx.proxy", "torch._functorch._aot_autograd.utils")
    loggers = [logging.getLogger(f"{module}.__annotation") for module in modules]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        logger.propagate = False
    yield lines
    for logger in loggers:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
        logger.propagate = True


def parse(lines):
    assigned, donors, visited, accumulations = [], [], [], []
    source, about = "counter", None
    for line in lines:
        if match := re.search(r"(?:(\S+): )?seq_nr from (.+)", line):
            source, about = _SOURCES.get(match[2], match[2]), match[1]
        elif match := re.fullmatch(r"Assigning new_seq_nr (\S+) to (\S+)", line):
            assigned.append(
                (match[2], int(match[1]), source if about in (None, match[2]) else "counter")
            )
            source = "counter"
        elif match := re.fullmatch(r"forward:: key: (\S+), value: (\S+)", line):
            donors.append((match[2], int(match[1])))
        elif line.startswith("node: "):
            visited.append(line.removeprefix("node: "))
        elif line == "is_gradient_acc":
            accumulations.append(visited[-1])
    return assigned, donors, visited, accumulations


def llama():
    models.train_step("llama")


def checkpointed_gpt2():
    models.train_step("gpt2", checkpointing=True)


@pytest.mark.parametrize("program", [*programs.ALL, llama, checkpointed_gpt2])
def test_decisions_match_one_for_one(program, torchs_log):
    with graphlog.capture("annotation") as run:
        program()
    assigned, donors, visited, accumulations = parse(torchs_log)
    events = run.events
    assert assigned
    assert [
        (e["node"], e["seq_nr"], e["source"]) for e in named(events, "seq_nr.assigned")
    ] == assigned
    assert [(e["node"], e["seq_nr"]) for e in named(events, "meta.indexed")] == donors
    assert [e["node"] for e in events if verdict_of(e)] == visited
    assert [
        e["node"] for e in named(events, "meta.skipped", reason="gradient_accumulation")
    ] == accumulations
    assert events[-1]["dropped"] == 0
