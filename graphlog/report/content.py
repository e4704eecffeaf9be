"""Gathers what the report shows from the same analysis that the commands print."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from graphlog.analysis import check_text, summary, wording
from graphlog.analysis.check import Check
from graphlog.analysis.files import LogError
from graphlog.analysis.findings import Finding, Group, cause, grouped
from graphlog.analysis.model import Unit
from graphlog.analysis.reader import Log
from graphlog.analysis.rules import RULES
from graphlog.report import coverage
from graphlog.report.census import Census
from graphlog.report.drawing import FLAGS, STORIES_PER_BLOB
from graphlog.report.gallery import Gallery, GroupNumbers
from graphlog.report.packing import Blobs
from graphlog.version import __version__

_EVENTS_KEPT = 300_000  # a log up to this size is decoded once for both passes


def gather(log: Log, blobs: Blobs, rank: int | None, max_nodes: int) -> dict[str, Any]:
    """The overview's data; each graph's goes to `blobs`. `rank` and `max_nodes` limit only which graphs are drawn."""
    run = summary.summarise(log)
    ranks = sorted(number for group in run["groups"] for number in group["ranks"])
    if rank is not None and rank not in ranks:
        raise LogError(f"rank {rank} is not in the log, which has {wording.ranks(ranks) if ranks else 'no events'}")
    check, census = Check(), Census()
    kept = list(log.events()) if run["events"] <= _EVENTS_KEPT else None
    log.tell("checking")
    findings = list(check.findings(census.count(kept or log.events())))
    groups = grouped(findings)
    gallery = Gallery(blobs, _numbered(findings, groups), max_nodes, log.tell)
    pictures = coverage.Pictures()

    def draw(unit: Unit) -> None:
        if rank in (None, unit.process.rank):
            gallery.add(unit)
            pictures.add(unit)

    census.visit(kept or log.events(), draw)

    notices = [*run["warnings"], *check.coverage.caveats(), *log.problems(), *gallery.notices()]
    if rank is not None and ranks[1:]:
        notices.append(f"only the graphs of rank {rank} are drawn; the findings are those of every rank")
    return {
        "version": __version__,
        "flags": FLAGS,
        "storiesPerBlob": STORIES_PER_BLOB,
        "runs": run["runs"],
        "command": shlex.join(run["command"]),
        "versions": run["versions"],
        "events": run["events"],
        "ranks": wording.ranks(ranks) if ranks else "no rank",
        "manyRanks": len(ranks) > 1,
        "conclusion": check_text.conclusion(groups, check.coverage),
        "checked": check.coverage.why_nothing() is None,
        "notices": list(dict.fromkeys(notices)),
        "compiles": [_compiles(group) for group in run["groups"]],
        "findings": [_finding(group, len(ranks) > 1) for group in groups],
        "graphs": gallery.entries(),
        "undrawn": gallery.skipped,
        "coverage": pictures.data(len(ranks) > 1),
    }


def _compiles(group: dict[str, Any]) -> dict[str, Any]:
    rows = [
        {
            "id": entry["compile_id"],
            "title": summary.title(entry),
            "started": bool(entry["function"]),
            "where": wording.line_of(entry),
            "seconds": entry["seconds"],
            "hits": list(dict.fromkeys(entry["cache_hits"])),
            "misses": list(entry["cache_misses"].items()),
            "error": entry["error"],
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
        "remedy": rule.remedy,
        "where": wording.line_of(first),
        "count": group.count,
        "modules": wording.some(list(group.modules), 4),
        "ranks": wording.ranks(group.by_rank) if many_ranks else "",
    }


def _numbered(findings: Iterable[Finding], groups: list[Group]) -> GroupNumbers:
    """Each finding's place among `groups`."""
    numbers = {cause(group.first): number for number, group in enumerate(groups)}
    result: GroupNumbers = defaultdict(dict)
    for found in findings:
        result[found["rank"], found["pid"]].setdefault((found["graph"], found["node"]), numbers[cause(found)])
    return result
