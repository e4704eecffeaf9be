"""What was compiled and what was decided, with identical ranks told once."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.reader import Log
from graphlog.events import KINDS
from graphlog.notices import printable

_FIELDS = ("source", "reason", "purpose", "compile_id", "function", "file", "line", "error", "cache", "node_count",
           "versions", "command", "dropped", "message")  # fmt: skip
_HOT = frozenset({"seq_nr.assigned", "node.created", "meta.indexed", "meta.copied", "meta.skipped"})
_VERDICTS = {"meta.indexed": "indexed", "meta.copied": "copied"}
_MAX_ROWS = 40


@dataclass
class _Compile:
    compile_id: str | None
    function: str = ""
    file: str = ""
    line: int = 0
    started: int = 0
    seconds: float | None = None
    cache_hits: list[str] = field(default_factory=list)
    cache_misses: dict[str, str] = field(default_factory=dict)  # cache: reason
    error: str | None = None
    graphs: Counter[str] = field(default_factory=Counter)
    nodes: Counter[str] = field(default_factory=Counter)


@dataclass
class _Rank:
    decisions: Counter[tuple[str, str | None, str | None, str | None]] = field(default_factory=Counter)
    events: Counter[str] = field(default_factory=Counter)
    compiles: list[_Compile] = field(default_factory=list)
    latest: dict[tuple[int, str | None], _Compile] = field(default_factory=dict)

    def add(self, row: Any) -> None:
        name = row.event
        self.events[name] += 1
        if name not in ("compile.started", "compile.finished", "cache.hit", "cache.missed", "graph.finished"):
            return
        entry = self.latest.get((row.pid, row.compile_id))
        if entry is None or name == "compile.started":
            entry = self.latest[row.pid, row.compile_id] = _Compile(row.compile_id)
            self.compiles.append(entry)
        if name == "compile.started":
            entry.function, entry.file, entry.line, entry.started = row.function or "", row.file, row.line, row.ts
        elif name == "compile.finished":
            entry.seconds, entry.error = (row.ts - entry.started) / 1e6 if entry.started else None, row.error
        elif name == "cache.hit":
            entry.cache_hits.append(str(row.cache))
        elif name == "cache.missed":
            entry.cache_misses[str(row.cache)] = row.reason or ""
        else:
            entry.graphs[str(row.purpose)] += 1
            entry.nodes[str(row.purpose)] += row.node_count or 0

    def data(self) -> dict[str, Any]:
        events, sources, verdicts = self.events.copy(), Counter[str](), Counter[str]()
        for (name, source, reason, purpose), count in self.decisions.items():
            events[name] += count
            if purpose == "pattern":  # Inductor traces its patterns under the same hooks
                continue
            if name == "seq_nr.assigned":
                sources[str(source)] += count
            elif name != "node.created" and source != "replay_node":
                verdicts[_VERDICTS.get(name) or str(reason)] += count
        hidden = ("started",)
        compiles = [{key: value for key, value in vars(c).items() if key not in hidden} for c in self.compiles]
        return {"compiles": compiles, "seq_nr_sources": sources, "verdicts": verdicts, "counts": events}


def summarise(log: Log) -> dict[str, Any]:
    ranks: dict[int, _Rank] = {}
    result: dict[str, Any] = {"runs": [], "command": [], "versions": {}, "processes": 0, "finished": 0, "dropped": 0}
    warnings: dict[str, None] = {}
    for rows in log.rows(*_FIELDS):
        hot = Counter([(r.rank, r.event, r.source, r.reason, r.purpose) for r in rows if r.event in _HOT])
        for (rank, name, source, reason, purpose), count in hot.items():
            (ranks.get(rank) or ranks.setdefault(rank, _Rank())).decisions[name, source, reason, purpose] += count
        for row in [row for row in rows if row.event not in _HOT]:
            (ranks.get(row.rank) or ranks.setdefault(row.rank, _Rank())).add(row)
            if row.event == "run.started":
                result["processes"] += 1
                result["command"] = result["command"] or row.command or []
                result["versions"] = result["versions"] or row.versions or {}
                if row.run not in result["runs"]:
                    result["runs"].append(row.run)
            elif row.event == "run.finished":
                result["finished"] += 1
                result["dropped"] += row.dropped or 0
            elif row.event in ("probe.failed", "log.capped"):
                warnings[str(row.message)] = None

    groups: dict[str, dict[str, Any]] = {}
    counts: Counter[str] = Counter()
    for rank in sorted(ranks):
        data = ranks[rank].data()
        counts.update(data["counts"])
        shape = [
            [c["compile_id"], c["function"], c["cache_hits"], bool(c["error"]), _own(c["nodes"])]
            for c in data["compiles"]
        ]
        groups.setdefault(repr([shape, sorted(data["verdicts"].items())]), {"ranks": [], **data})["ranks"].append(rank)
    ordered = sorted(groups.values(), key=lambda group: -len(group["ranks"]))
    return result | {"events": sum(counts.values()), "counts": counts, "warnings": list(warnings), "groups": ordered}


def _own(by_purpose: Counter[str]) -> dict[str, int]:
    """Without the graphs that PyTorch traces for its own ends, which depend on what its caches hold."""
    return {purpose: count for purpose, count in by_purpose.items() if purpose not in ("pattern", "internal", "other")}


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def title(entry: dict[str, Any]) -> str:
    """What was compiled. An excerpt may not say."""
    if entry["function"] or not entry["compile_id"]:
        return str(entry["function"] or "outside torch.compile")
    return "compiled autograd" if entry["compile_id"].startswith("!") else "unknown"


def _row(entry: dict[str, Any]) -> list[str]:
    nodes, graphs = _own(entry["nodes"]), entry["graphs"]
    traced = ", ".join(f"{f'{graphs[p]} ' if graphs[p] > 1 else ''}{p} ({count:,})" for p, count in nodes.items())
    outcome = [traced or "no graph"]
    if entry["cache_hits"]:
        outcome.append("cache hit: " + ", ".join(dict.fromkeys(entry["cache_hits"])))
    if entry["error"]:
        outcome.append(f"failed: {entry['error'][:120]}")
    elif entry["function"] and entry["seconds"] is None:
        outcome.append("never finished")
    what = title(entry) + (f" ({wording.line_of(entry)})" if entry["function"] else "")
    seconds = "" if entry["seconds"] is None else f"{entry['seconds']:.1f} s"
    return [entry["compile_id"] or "-", what, seconds, "; ".join(outcome)]


def render(summary: dict[str, Any]) -> str:
    torch = f", torch {summary['versions']['torch']}" if "torch" in summary["versions"] else ""
    size = f"{wording.plural(summary['events'], 'event')} from {wording.plural(summary['processes'], 'process')}"
    lines = [f"run {wording.some(summary['runs'])}: {size}{torch}", f"$ {shlex.join(summary['command'])}"]
    if not summary["runs"]:
        lines = [f"an excerpt of {wording.plural(summary['events'], 'event')}"]
    for index, group in enumerate(groups := summary["groups"]):
        lines.append("")
        if len(groups) > 1 or len(group["ranks"]) > 1:
            differs = f", which differ{'s' * (len(group['ranks']) == 1)} from {wording.ranks(groups[0]['ranks'])}"
            lines.append(
                wording.ranks(group["ranks"]) + (differs if index else ", identical" * (group["ranks"][1:] != []))
            )
        if rows := [_row(entry) for entry in group["compiles"][:_MAX_ROWS]]:
            rows.insert(0, ["compile", "function", "time", "graphs (nodes)"])
            widths = [max(len(row[column]) for row in rows) for column in range(3)]
            lines += ["  ".join([*map(str.ljust, row, widths), row[3]]) for row in rows]
        if (more := len(group["compiles"]) - _MAX_ROWS) > 0:
            lines.append(f"and {more:,} more compiles; --json lists them all")
        rare = ("state.leaked", "node.renamed", "meta.repaired")
        notable = {n: c for n, c in group["counts"].items() if n in rare or n not in KINDS or n == "torch.log"}
        for label, counts in (
            ("seq_nr from", group["seq_nr_sources"]),
            ("copy step", group["verdicts"]),
            ("also", notable),
        ):
            if counts:
                lines.append(f"{label}: {_tally(counts)}")
    lines += [f"warning: {warning}" for warning in summary["warnings"]]
    if summary["dropped"]:
        lines.append(f"warning: {wording.plural(summary['dropped'], 'event')} dropped while recording")
    if (unfinished := summary["processes"] - summary["finished"]) > 0:
        lines.append(f"warning: no run.finished line from {wording.plural(unfinished, 'process')}: killed, or running")
    return "\n".join(map(printable, lines))
