"""The history of a label: a table of stages, then what happened to it and where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.label import OUTCOMES, History
from graphlog.reporters.text.table import table
from graphlog.runtime.stderr import printable


def render(history: History, limit: int) -> str:
    lines = list(_stages(history))
    for outcome in OUTCOMES:
        lines += ["", *_outcome(history, outcome, limit)]
    if caveats := history.caveats():
        lines += ["", *caveats]
    if len(history.coverage.ranks) > 1:
        lines.append(
            f"These are {wording.ranks(history.coverage.ranks)}, added up; --rank picks one."
        )
    return "\n".join(map(printable, lines))


def _stages(history: History) -> Iterator[str]:
    by_value = history.value is None
    asked = history.key if by_value else f"{history.key}={history.value}"
    rows = [["compile", "after", f"with {asked}", "of", "by value"]]
    for (where, name), stage in history.stages.items():
        values = wording.some(
            [f"{_short(text)}: {count:,}" for text, count in stage.values.items()]
        )
        rows.append([where, name, f"{stage.values.total():,}", f"{stage.total:,}", values])
    return table(rows if by_value else [row[:-1] for row in rows], right_aligned=(2, 3))


def _outcome(history: History, outcome: str, limit: int) -> Iterator[str]:
    steps = history.ordered_steps(outcome)
    yield (
        f"{outcome}: "
        f"{wording.plural(sum(nodes.count for _, nodes in steps), 'node') if steps else 'nowhere'}"
    )
    if outcome == "inherited":
        causes: Counter[str] = Counter()
        for step, nodes in steps:
            causes[step.by] += nodes.count
        yield from (
            f"  {wording.plural(count, 'node')} through {by}" for by, count in causes.items()
        )
        return
    for step, nodes in steps[:limit]:
        values = [
            f"{history.key}={_short(text)}"
            for text in (step.old_value, step.value)
            if text is not None
        ]
        more = f" ({nodes.count:,} in all)" if nodes.count > len(nodes.names) else ""
        yield f"  {' became '.join(values)} by {step.by}: {', '.join(nodes.names)}{more}"
        if step.file:
            yield f"      {wording.line_of(step._asdict())}  {nodes.text}".rstrip()
    if steps[limit:]:
        yield f"  and {wording.plural(len(steps) - limit, 'more place')}; --limit shows more"


def _short(text: str) -> str:
    return text if len(text) <= 40 else text[:39] + "…"
