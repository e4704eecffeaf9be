"""The names of spans, and the attributes of spans and of their resource."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from graphlog.format.events import ENVELOPE, KINDS, Event, verdict_of
from graphlog.format.sanitize import sanitize
from graphlog_exporters.otel import variables

EventCounts = dict[tuple[str, str | None, str | None], int]  # by an event's name, source and reason
USER_EVENT = ("other", None, None)  # all of a user's own events are counted under this key

_SEMANTIC_CONVENTIONS = {
    "function": "code.function.name",
    "file": "code.file.path",
    "line": "code.line.number",
}
# These fields become part of the span itself or of its resource.
_NOT_ATTRIBUTES = frozenset(
    {*ENVELOPE, "trace_id", "span_id", "parent_span_id", "link", "trace_state", "host"}
)
_FIELDS_IN_NAME = {"compile": ("compile_id", "function"), "graph": ("graph",), "copy": ("joint",)}
_GROUP_FIELDS = ("compile_id", "graph", "purpose", "module", "module_class")
_VERSIONS = {
    "python": "process.runtime.version",
    "graphlog": "graphlog.version",
    "torch": "graphlog.torch.version",
}


def span_name(kind: str, line: Mapping[str, Any]) -> str:
    if kind == "run":
        rank = f" rank {line['rank']}" if line["rank"] or line.get("world_size", 1) > 1 else ""
        return f"run{rank}" + (f" restart {line['restart']}" if line.get("restart") else "")
    if kind == "phase":
        return str(line.get("phase", kind))
    return " ".join(
        [kind, *(str(line[field]) for field in _FIELDS_IN_NAME.get(kind, (kind,)) if field in line)]
    )


def group_name(first_line: Event) -> str:
    if "node" not in first_line:
        return "events"
    return f"module {first_line['module']}" if first_line.get("module") else "nodes"


def span_attributes(line: Mapping[str, Any]) -> dict[str, object]:
    """The scalar fields of a line that opens or closes a span."""
    attributes: dict[str, object] = {
        _SEMANTIC_CONVENTIONS.get(key) or f"graphlog.{key}": value
        for key, value in line.items()
        if key not in _NOT_ATTRIBUTES and isinstance(value, str | int | float) and value != ""
    }
    if module := line.get("function_module"):  # older logs lack it
        attributes["code.function.name"] = f"{module}.{line.get('function')}"
    if line.get("error"):
        attributes["error.type"] = line["error"].partition(":")[0]
    return attributes


def group_attributes(first_line: Mapping[str, Any]) -> dict[str, object]:
    if "node" not in first_line:
        return {}
    return {f"graphlog.{name}": first_line[name] for name in _GROUP_FIELDS if first_line.get(name)}


def count_attributes(counts: EventCounts) -> dict[str, object]:
    totals: defaultdict[str, int] = defaultdict(int)
    for (name, source, reason), count in counts.items():
        if name in KINDS and name.endswith((".started", ".finished")):
            continue
        totals[f"graphlog.count.{name}"] += count
        if verdict := verdict_of(
            {"event": name, "source": source or "", "reason": reason or "unknown"}
        ):
            totals[f"graphlog.verdict.{verdict[:100]}"] += count
        elif name == "seq_nr.assigned" and source:
            totals[f"graphlog.seq_nr.{source[:100]}"] += count
    return dict(sorted(totals.items(), reverse=True))  # reversed, so that the verdicts come first


def resource_attributes(first_line: Event) -> dict[str, object]:
    """Describes the process that wrote the log, which in a replay is not this one.

    The user's variables override it.
    """
    run, pid = first_line["run"], first_line["pid"]
    attributes: dict[str, object] = {"service.name": "graphlog", "process.pid": pid}
    attributes |= {"graphlog.run": sanitize(run), "graphlog.rank": first_line["rank"]}
    if first_line["event"] == "run.started":
        host, versions = first_line["host"], first_line["versions"]
        attributes |= {
            "host.name": sanitize(host),
            "process.command_args": sanitize(first_line["command"]),
        }
        attributes["service.instance.id"] = sanitize(f"{run}/{host}/{pid}")
        attributes |= {
            _VERSIONS[name]: sanitize(version)
            for name, version in versions.items()
            if name in _VERSIONS
        }
    return attributes | variables.resource_attributes()
