"""What spans are called, and the attributes that they and their process carry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from graphlog.events import ENVELOPE, KINDS, Event, verdict_of
from graphlog.values import clean
from graphlog_exporters.otel import variables

Key = tuple[str, str | None, str | None]  # an event's name, source and reason
Counts = dict[Key, int]
UNDECLARED: Key = ("other", None, None)

_CONVENTIONS = {"function": "code.function.name", "file": "code.file.path", "line": "code.line.number"}
_SAID_ELSEWHERE = frozenset({*ENVELOPE, "trace_id", "span_id", "parent_span_id", "link", "trace_state", "host"})
_NAMED_BY = {"compile": ("compile_id", "function"), "graph": ("graph",), "copy": ("joint",)}


def span_name(kind: str, line: Mapping[str, Any]) -> str:
    if kind == "run":
        rank = f" rank {line['rank']}" if line["rank"] or line.get("world_size", 1) > 1 else ""
        return f"run{rank}" + (f" restart {line['restart']}" if line.get("restart") else "")
    if kind == "phase":
        return str(line.get("phase", kind))
    return " ".join([kind, *(str(line[field]) for field in _NAMED_BY.get(kind, (kind,)) if field in line)])


def group_name(line: Event) -> str:
    if "node" not in line:
        return "events"
    return f"module {line['module']}" if line.get("module") else "nodes"


def of_edge(line: Mapping[str, Any]) -> dict[str, object]:
    """The scalar fields of a line that opens or closes a span."""
    attributes: dict[str, object] = {
        _CONVENTIONS.get(key) or f"graphlog.{key}": value
        for key, value in line.items()
        if key not in _SAID_ELSEWHERE and isinstance(value, str | int | float) and value != ""
    }
    if line.get("error"):
        attributes["error.type"] = line["error"].partition(":")[0]
    return attributes


def of_counts(counts: Counts) -> dict[str, object]:
    totals: defaultdict[str, int] = defaultdict(int)
    for (name, source, reason), count in counts.items():
        if name in KINDS and name.endswith((".started", ".finished")):
            continue
        totals[f"graphlog.count.{name}"] += count
        if verdict := verdict_of({"event": name, "source": source or "", "reason": reason or "unknown"}):
            totals[f"graphlog.verdict.{verdict[:100]}"] += count
        elif name == "seq_nr.assigned" and source:
            totals[f"graphlog.seq_nr.{source[:100]}"] += count
    return dict(sorted(totals.items(), reverse=True))  # verdicts first


def of_process(first: Event) -> dict[str, object]:
    """From the log, not from this process, which may be a replay. The user's own attributes have the last word."""
    attributes: dict[str, object] = {"service.name": "graphlog", "process.pid": first["pid"]}
    attributes |= {"graphlog.run": clean(first["run"]), "graphlog.rank": first["rank"]}
    if first["event"] == "run.started":
        attributes |= {"host.name": clean(first["host"]), "process.command_args": clean(first["command"])}
        attributes["service.instance.id"] = clean(f"{first['run']}/{first['host']}/{first['pid']}")
        names = {"python": "process.runtime.version", "graphlog": "graphlog.version", "torch": "graphlog.torch.version"}
        attributes |= {names[name]: clean(version) for name, version in first["versions"].items() if name in names}
    return attributes | variables.resource_attributes()
