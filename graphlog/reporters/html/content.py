"""Gathers what the report shows from the same analysis that the commands print."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from graphlog.analysis import summary, wording
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Finding, Group, cause, grouped
from graphlog.analysis.check.rules import RULES
from graphlog.analysis.check.rules.passes import advice
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.memory.answer import Memory, memory_of
from graphlog.analysis.profile.result import profile, traces_of
from graphlog.format import trace_marks
from graphlog.logs.run import Run
from graphlog.reporters.html.drawing import FLAGS, STORIES_PER_BLOB
from graphlog.reporters.html.heading import heading
from graphlog.reporters.html.label_coverage import LabelCoverage
from graphlog.reporters.html.memory_costs import memory_costs
from graphlog.reporters.html.packing import Blobs
from graphlog.reporters.html.selection import FindingsByProcess, GraphSelection
from graphlog.reporters.html.step_views import peak_view, step_view
from graphlog.reporters.html.time_costs import TimeCosts
from graphlog.reporters.text.summary import title
from graphlog.runtime.errors import GraphlogError
from graphlog.version import __version__


class Options(NamedTuple):
    rank: int | None
    max_nodes: int  # it does not limit the findings
    trace: str | None  # the default is the traces that the run kept


def gather(whole: Run, blobs: Blobs, options: Options, against: Run | None) -> dict[str, Any]:
    """The overview's data; each graph's goes to `blobs`."""
    rank, max_nodes = options.rank, options.max_nodes
    traces = options.trace or whole.kept_traces(trace_marks.TIME_FOLDER)
    time = TimeCosts(traces, whole, rank) if traces else None
    # A rank that recorded nothing can still have a trace.
    run = whole if time and rank not in whole.ranks else whole.only(rank)
    ranks, coverage = run.ranks, Coverage(run)
    run.progress.show("checking")
    check = Check()
    findings = list(check.findings(run))
    groups = grouped(findings)
    selection = GraphSelection(blobs, _numbered(findings, groups), max_nodes, run.progress)
    labels, has_sizes = LabelCoverage(), False
    for compile in run.compiles():
        selection.add(compile)
        labels.add(compile)
        if time:
            time.add(compile)
        has_sizes |= bool(compile.events("tensors.listed"))
    costs, notices = [time.costs()] if time else [], [*run.problems, *selection.notices()]
    step = peak = None
    if time:
        before = (
            profile(traces_of(against), against, rank)
            if against and against.kept_traces(trace_marks.TIME_FOLDER)
            else None
        )
        step = step_view(time.of_all_ranks, before)
    try:
        if memory := _memory(run, options.trace, has_sizes, time):
            costs.append(memory_costs(memory.saved))
            peak = peak_view(memory, memory_of(against, rank) if against else None, blobs)
    except GraphlogError as error:
        notices.append(f"memory is not shown: {error}")
    return _about(summary.summarise(run), ranks) | {
        **heading(groups, check, coverage, bool(time)),
        "notices": list(dict.fromkeys(notices)),
        "findings": [_finding(group, len(ranks) > 1) for group in groups],
        "graphs": selection.entries(),
        "undrawn": selection.skipped,
        "coverage": labels.data(),
        "step": step,
        "peak": peak,
        "costs": [each.pack(blobs) for each in costs],
    }


def _memory(run: Run, trace: str | None, has_sizes: bool, time: TimeCosts | None) -> Memory | None:
    if trace:
        with suppress(GraphlogError):  # it was made without profile_memory=True
            return memory_of(run, run.chosen_rank, trace=trace)
    if not has_sizes and not run.kept_traces(trace_marks.MEMORY_FOLDER):
        return None
    memory = memory_of(run, run.chosen_rank)
    if memory.step:
        memory.add_advice(run, None, time.of_all_ranks if time else None)
    return memory


def _about(run: dict[str, Any], ranks: list[int]) -> dict[str, Any]:
    return {
        "version": __version__,
        "flags": FLAGS,
        "storiesPerBlob": STORIES_PER_BLOB,
        **{key: run[key] for key in ("versions", "events")},
        "command": shlex.join(run["command"]),
        "ranks": wording.ranks(ranks) if ranks else "no rank",
        "manyRanks": len(ranks) > 1,
        "compiles": [_compiles(group) for group in run["groups"]],
    }


def _compiles(group: dict[str, Any]) -> dict[str, Any]:
    rows = [
        {
            "id": entry["compile_id"],
            "title": title(entry),
            "started": bool(entry["function"]),
            "where": wording.line_of(entry),
            "seconds": entry["seconds"],
            "hits": list(dict.fromkeys(entry["cache_hits"])),
            "misses": list(entry["cache_misses"].items()),
            "error": entry["error"],
            "fallback": entry["fallback_reason"],
        }
        for entry in group["compiles"]
    ]
    return {
        "ranks": group["ranks"],
        "title": wording.ranks(group["ranks"]),
        "rows": rows,
        "verdicts": group["verdicts"],
    }


def _finding(group: Group, many_ranks: bool) -> dict[str, Any]:
    first, rule = group.first, RULES[group.first["rule"]]
    return {
        **{key: first.get(key) for key in ("rule", "severity", "message", "line", "text", "pass")},
        "title": rule.title,
        "why": rule.why,
        "remedy": advice(first),
        "where": wording.line_of(first),
        "count": group.count,
        "modules": wording.some(list(group.modules), 4),
        "ranks": wording.ranks(group.by_rank) if many_ranks else "",
    }


def _numbered(findings: Iterable[Finding], groups: list[Group]) -> FindingsByProcess:
    """Each finding, with its place among `groups`."""
    numbers = {cause(group.first): number for number, group in enumerate(groups)}
    result: dict[tuple[int, int], dict[tuple[str, str], tuple[Finding, int]]] = defaultdict(dict)
    for found in findings:
        result[found["rank"], found["pid"]].setdefault(
            (found["graph"], found["node"]), (found, numbers[cause(found)])
        )
    return result
