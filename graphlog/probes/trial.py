"""For `graphlog doctor`: tries every patch on the installed torch, and records one tiny training compile."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterator
from typing import Literal

import torch

from graphlog import api
from graphlog.notices import describe
from graphlog.probes import version_problem

Result = tuple[Literal["ok", "warning", "error"], str, str]


def results() -> Iterator[Result]:
    problem = version_problem()
    if problem and not problem[0]:
        yield "error", "torch", problem[1]
        return
    yield ("warning", "torch", problem[1]) if problem else ("ok", "torch", str(torch.__version__))
    from graphlog.probes import table

    for name, patches in table.ALL.items():
        problems = {}
        for patch in patches.patches:
            try:
                importlib.import_module(patch.module)
            except Exception as error:
                if not patch.optional:
                    problems[patch.name] = describe(error)
        patches.apply()
        patches.undo()
        for where, reason in (problems | patches.problems).items():
            yield "error", f"probes: {name}", f"{where}: {reason}"
        if not problems and not patches.problems:
            yield "ok", f"probes: {name}", f"{len(patches.patches)} of {len(patches.patches)} attach"
    yield _compile()


def _compile() -> Result:
    def model(x: torch.Tensor) -> torch.Tensor:
        with torch.fx.traceback.annotate({"trial": 1}):
            return x.sin()

    try:
        with api.capture("annotation") as run, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.compile(model, backend="aot_eager")(torch.ones(2, requires_grad=True))
    except Exception as error:
        return "error", "a trial compile", describe(error)
    if not any(e["event"] == "meta.copied" and e.get("owner", {}).get("custom") == {"trial": 1} for e in run.events):
        return "error", "a trial compile", "no copy with a known owner was recorded"
    return "ok", "a trial compile", f"{len(run.events)} events, with owners"
