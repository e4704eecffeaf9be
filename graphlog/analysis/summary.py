"""What was compiled and what PyTorch decided. Ranks that are identical form one group."""

from __future__ import annotations

from collections import Counter
from typing import Any

from graphlog.format.command_line import shareable
from graphlog.format.graph_purposes import TORCH_INTERNAL, is_pattern
from graphlog.logs.outline import Outline
from graphlog.logs.run import Run

_ABOUT_A_COMPILE = {
    *("compile.started", "compile.finished", "cache.hit", "cache.missed"),
    *("graph.started", "graph.finished", "phase.started"),
}


def summarise(run: Run) -> dict[str, Any]:
    """What `graphlog summary --json` prints."""
    groups: dict[str, dict[str, Any]] = {}
    counts: Counter[str] = Counter()
    for rank in run.ranks:
        data = _of_rank(run.only(rank))
        counts.update(data["counts"])
        shape = [
            [c["compile_id"], c["function"], c["cache_hits"], bool(c["error"]), users_nodes(c)]
            for c in data["compiles"]
        ]
        groups.setdefault(repr([shape, sorted(data["verdicts"].items())]), {"ranks": [], **data})[
            "ranks"
        ].append(rank)
    starts = [log.started for log in run.processes if log.started]
    ends = [log.finished for log in run.processes if log.finished]
    return {
        "runs": list(dict.fromkeys(event["run"] for event in starts)),
        "command": next(
            (shareable(event["command"]) for event in starts if event.get("command")), []
        ),
        "versions": next((event["versions"] for event in starts if event.get("versions")), {}),
        "processes": len(starts),
        "finished": len(ends),
        "dropped": sum(event.get("dropped", 0) for event in ends),
        "events": counts.total(),
        "counts": counts,
        "warnings": list(
            dict.fromkeys(str(e.get("message")) for log in run.processes for e in log.faults)
        ),
        "groups": sorted(groups.values(), key=lambda group: -len(group["ranks"])),
    }


def _of_rank(run: Run) -> dict[str, Any]:
    """What the rank itself logged, without the graphs that stand in for its cache hits."""
    sources, verdicts = Counter[str](), Counter[str]()
    compiles = []
    for log in run.logs():
        for lines, count in log.outline.lines():
            if is_pattern(lines.purpose):
                continue
            if lines.event == "seq_nr.assigned":
                sources[str(lines.source)] += count
            elif lines.verdict:
                verdicts[lines.verdict] += count
        if any(event["event"] in _ABOUT_A_COMPILE for event in log.outline.context):
            compiles.append({"compile_id": log.compile_id, **_of_compile(log.outline)})
    counts = sum((process.counts for process in run.processes), Counter[str]())
    return {"compiles": compiles, "seq_nr_sources": sources, "verdicts": verdicts, "counts": counts}


def _of_compile(compile: Outline) -> dict[str, Any]:
    started, finished = compile.last("compile.started"), compile.last("compile.finished")
    graphs, nodes = Counter[str](), Counter[str]()
    abandoned = _abandoned_graphs(compile)
    for event in [
        event for event in compile.events("graph.finished") if event.get("graph") not in abandoned
    ]:
        graphs[str(event.get("purpose"))] += 1
        nodes[str(event.get("purpose"))] += event.get("node_count", 0)
    return {
        "function": started.get("function", ""),
        "file": started.get("file", ""),
        "line": started.get("line", 0),
        "seconds": (finished["ts"] - started["ts"]) / 1e6 if started and finished else None,
        "cache_hits": [str(event.get("cache")) for event in compile.events("cache.hit")],
        "cache_misses": {
            str(event.get("cache")): event.get("reason", "")
            for event in compile.events("cache.missed")
        },
        "error": finished.get("error"),
        "fallback_reason": finished.get("fallback_reason"),
        "graphs": graphs,
        "nodes": nodes,
    }


def _abandoned_graphs(compile: Outline) -> set[str | None]:
    """Dynamo's traces that reached no backend, because it started again, gave up or found nothing
    to compile.
    """
    abandoned: set[str | None] = set()
    attempt: set[str | None] = set()  # the latest trace and its subgraphs
    for event in compile.context:
        if event["event"] == "graph.started" and event.get("purpose", "").startswith("dynamo"):
            if event["purpose"] == "dynamo":
                abandoned |= attempt
                attempt = set()
            attempt.add(event.get("graph"))
        elif event.get("phase") == "backend":
            attempt = set()
    can_tell = compile.events("phase.started") and compile.events("compile.finished")
    return abandoned | attempt if can_tell else abandoned


def users_nodes(compile: dict[str, Any]) -> dict[str, int]:
    """Node counts by purpose, without PyTorch's internal graphs, which depend on what its caches
    hold.
    """
    return {
        purpose: count
        for purpose, count in compile["nodes"].items()
        if purpose not in TORCH_INTERNAL
    }
