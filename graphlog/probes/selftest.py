"""For `graphlog doctor`: checks that every patch attaches to the installed torch, and that our
assumptions hold.
"""

from __future__ import annotations

import importlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch

from graphlog import probes
from graphlog.runtime.stderr import describe

# A status, what was checked, and the detail.
Result = tuple[Literal["ok", "warning", "error"], str, str]
Capture = Callable[[str], AbstractContextManager[Any]]


def results(capture: Capture) -> Iterator[Result]:
    warning = probes.version_warning()
    if not probes.can_attach():
        yield "error", "torch", str(warning)
        return
    yield ("warning", "torch", warning) if warning else ("ok", "torch", str(torch.__version__))
    try:
        yield from _patches()
        yield from _outcome("names in PyTorch's source", _missing_from_source(), "all are there")
        yield from _outcome(
            "a trial compile", list(_failed_trials(capture)), "gives every expected event"
        )
    except Exception as error:  # torch_api.py looks up some private names as it is imported
        yield "error", "probes", f"cannot be loaded: {describe(error)}"


def _outcome(name: str, problems: list[str], success: str) -> Iterator[Result]:
    for problem in problems:
        yield "error", name, problem
    if not problems:
        yield "ok", name, success


def _patches() -> Iterator[Result]:
    from graphlog.probes import table

    for name, patch_set in table.ALL.items():
        problems = {}
        for patch in patch_set.patches:
            try:
                importlib.import_module(patch.module)
            except Exception as error:
                problems[patch.name] = describe(error)
        patch_set.apply()
        patch_set.undo()
        failures = [
            f"{where}: {reason}" for where, reason in (problems | patch_set.problems).items()
        ]
        yield from _outcome(
            f"probes: {name}",
            failures,
            f"{len(patch_set.patches)} of {len(patch_set.patches)} attach",
        )


def _missing_from_source() -> list[str]:
    from graphlog.probes.torch_api import IN_SOURCE, TORCH_DIR

    def is_there(path: Path, text: str) -> bool:
        return path.is_file() and text in path.read_text(encoding="utf-8")

    return [
        f"torch/{file} lacks {text}"
        for file, text in IN_SOURCE
        if not is_there(Path(TORCH_DIR, file), text)
    ]


def _failed_trials(capture: Capture) -> Iterator[str]:
    from graphlog.probes.trials import TRIALS

    for trial in TRIALS:
        try:
            with capture("annotation") as run, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                trial.program()
        except Exception as error:
            yield f"{trial.name} raised {describe(error)}"
            continue
        yield from (
            f"{trial.name}: {event['message']}"
            for event in run.events
            if event["event"] == "probe.failed"
        )
        for expected in trial.expected:
            if not any(_has(event, expected) for event in run.events):
                yield f"{trial.name} gave no event with {json.dumps(expected)}"


def _has(value: object, expected: object) -> bool:
    if isinstance(expected, dict):
        return isinstance(value, dict) and all(
            _has(value.get(key), item) for key, item in expected.items()
        )
    return value == expected
