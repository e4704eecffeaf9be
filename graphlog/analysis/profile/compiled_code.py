"""What interrupts or repeats compilation: graph breaks, recompiles and fallbacks to eager."""

from __future__ import annotations

import re
from collections import Counter

from graphlog.analysis import wording
from graphlog.analysis.coverage import Coverage
from graphlog.logs.run import Run

_RESUMED = re.compile(r"(?:.*\.)?torch_dynamo_resume_in_(.+?)(?:_at_(\d+))+")


def interruptions(run: Run) -> list[str]:
    """A sentence for each, on the lowest rank."""
    if not run.ranks:
        return []
    run = run.only(run.ranks[0])
    breaks: dict[str, None] = {}
    recompiles: Counter[str] = Counter()
    for compile in run.outlines():
        started = compile.last("compile.started")
        if not started or started.get("function_module", "").startswith("torch.optim."):
            continue
        where = f"{started['function']} ({wording.line_of(started)})"
        if resumed := _RESUMED.fullmatch(started["function"]):
            line = wording.line_of({"file": started["file"], "line": int(resumed[2])})
            breaks[f"graph break in {resumed[1]} ({line})"] = None
        if not (compile.compile_id or "/0").endswith("/0"):
            recompiles[where] += 1
    return [
        *breaks,
        *(f"{wording.plural(count, 'recompile')} of {name}" for name, count in recompiles.items()),
        *Coverage(run).not_compiled(),
    ]
