"""A run's summary: a table of compiles and a few counts for each group of identical ranks."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.summary import users_nodes
from graphlog.format.events import KINDS
from graphlog.reporters.text.table import table
from graphlog.runtime.stderr import printable

_MAX_ROWS = 40
_NOTABLE = ("state.leaked", "node.renamed", "meta.repaired", "torch.log")


def render(summary: dict[str, Any]) -> str:
    events = wording.plural(summary["events"], "event")
    lines = [f"an excerpt of {events}"]
    if summary["runs"]:
        torch = f", torch {summary['versions']['torch']}" if "torch" in summary["versions"] else ""
        size = f"{events} from {wording.plural(summary['processes'], 'process')}"
        lines = [
            f"run {wording.some(summary['runs'])}: {size}{torch}",
            f"$ {shlex.join(summary['command'])}",
        ]
    groups = summary["groups"]
    for group in groups:
        ranks, is_single = wording.ranks(group["ranks"]), len(group["ranks"]) == 1
        lines.append("")
        if group is not groups[0]:
            lines.append(
                f"{ranks}, which differ{'s' * is_single} from {wording.ranks(groups[0]['ranks'])}"
            )
        elif not is_single or len(groups) > 1:
            lines.append(ranks if is_single else f"{ranks}, identical")
        lines += _group(group)
    lines += [f"warning: {warning}" for warning in summary["warnings"]]
    if summary["dropped"]:
        lines.append(
            f"warning: {wording.plural(summary['dropped'], 'event')} dropped while recording"
        )
    if (unfinished := summary["processes"] - summary["finished"]) > 0:
        lines.append(
            f"warning: no run.finished line from {wording.plural(unfinished, 'process')}: "
            "killed, or running"
        )
    return "\n".join(map(printable, lines))


def _group(group: dict[str, Any]) -> Iterator[str]:
    empty = [compile for compile in group["compiles"] if _is_empty(compile)]
    if compiles := [compile for compile in group["compiles"] if not _is_empty(compile)]:
        yield from table(
            [["compile", "function", "time", "graphs (nodes)"], *map(_row, compiles[:_MAX_ROWS])]
        )
    if len(compiles) > _MAX_ROWS:
        yield f"and {len(compiles) - _MAX_ROWS:,} more compiles; --json lists them all"
    if empty:
        yield (
            "Dynamo found nothing to compile in "
            f"{wording.some(list(dict.fromkeys(map(title, empty))), 4)}"
        )
    notable = {
        name: count
        for name, count in group["counts"].items()
        if name in _NOTABLE or name not in KINDS
    }
    for label, counts in (
        ("seq_nr from", group["seq_nr_sources"]),
        ("copy step", group["verdicts"]),
        ("also", notable),
    ):
        if largest_first := sorted(counts.items(), key=lambda item: -item[1]):
            yield f"{label}: " + ", ".join(f"{count:,} {name}" for name, count in largest_first)


def _is_empty(compile: dict[str, Any]) -> bool:
    """Whether Dynamo went through the function, and that left no graph and nothing else to tell."""
    outcomes = (compile[key] for key in ("graphs", "cache_hits", "error", "fallback_reason"))
    return compile["seconds"] is not None and not any(outcomes)


def title(compile: dict[str, Any]) -> str:
    """What was compiled. An excerpt may not say."""
    if compile["function"] or not compile["compile_id"]:
        return str(compile["function"] or "outside torch.compile")
    return "compiled autograd" if compile["compile_id"].startswith("!") else "unknown"


def _row(compile: dict[str, Any]) -> list[str]:
    nodes, graphs = users_nodes(compile), compile["graphs"]
    traced = ", ".join(
        f"{f'{graphs[p]} ' if graphs[p] > 1 else ''}{p} ({count:,})" for p, count in nodes.items()
    )
    outcome = [traced or "no graph"]
    if compile["cache_hits"]:
        outcome.append("cache hit: " + ", ".join(dict.fromkeys(compile["cache_hits"])))
    if compile["fallback_reason"]:
        outcome.append(f"ran eagerly: {compile['fallback_reason'][:120]}")
    elif compile["error"]:
        outcome.append(f"failed: {compile['error'][:120]}")
    elif compile["function"] and compile["seconds"] is None:
        outcome.append("never finished")
    what = title(compile) + (f" ({wording.line_of(compile)})" if compile["function"] else "")
    seconds = "" if compile["seconds"] is None else f"{compile['seconds']:.1f} s"
    return [compile["compile_id"] or "-", what, seconds, "; ".join(outcome)]
