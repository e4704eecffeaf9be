"""What a rule reports, and how reports with one cause are grouped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, TypedDict, cast

from graphlog.format.attributions import is_compiled_autograds_file
from graphlog.format.events import Labels, Place
from graphlog.logs.model import Graph, Node

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
_MAX_EXAMPLES = 200

Finding = TypedDict(
    "Finding",
    {
        "rule": str,
        "severity": Severity,
        "message": str,
        "compile_id": str | None,
        "subgraph": str,
        "node": str,  # "" for a finding about a whole graph
        "owner": Place | None,
        "graph": str,
        "target": str,
        "custom": Labels,  # what the node has
        "module": str,
        "file": str,  # the line to look at: the owner's, or else the node's own
        "line": int,
        "text": str,
        "rank": int,
        "pid": int,
        "pass": str,
    },
    total=False,
)


def finding(
    rule: str,
    severity: Severity,
    message: str,
    graph: Graph,
    node: Node | None,
    owner: Place | None,
) -> Finding:
    compile = graph.compile
    if owner and is_compiled_autograds_file(owner.get("file", "")):
        owner = (
            cast(Place, {key: value for key, value in owner.items() if key not in ("file", "line")})
            or None
        )
    if owner and node and node.owner and "modules" in node.owner:
        owner = node.owner
    result: Finding = {
        "rule": rule,
        "severity": severity,
        "message": message,
        "compile_id": graph.compile_id,
    }
    result |= {"subgraph": graph.path, "node": node.name if node else "", "graph": graph.id}
    result["owner"] = None if owner is None else {"custom": {}, **owner}
    traced = node.traced if node else {}
    if node:
        result |= {"target": traced.get("target", ""), "custom": traced.get("custom", {})}
        result["module"] = traced.get("module", "")
    where = owner if owner and "file" in owner else traced
    if "file" in where and "line" in where:
        result["file"], result["line"] = where["file"], where["line"]
        if text := compile.sources.get((where["file"], where["line"])):
            result["text"] = text
    return result | {"rank": compile.process.rank, "pid": compile.process.pid}


@dataclass
class Group:
    """Findings with one cause and source line. It keeps counts and samples, not the findings."""

    first: Finding
    by_rank: Counter[int] = field(default_factory=Counter)
    nodes: dict[str, None] = field(default_factory=dict)  # dicts as ordered sets
    modules: dict[str, None] = field(default_factory=dict)
    compiles: dict[str, None] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return sum(self.by_rank.values())

    def add(self, found: Finding) -> None:
        self.by_rank[found["rank"]] += 1
        module = (found["owner"] or {}).get("module") or found.get("module")
        where = found["compile_id"] or found["graph"]
        for sample, value in (
            (self.nodes, found["node"]),
            (self.modules, module),
            (self.compiles, where),
        ):
            if value and len(sample) < _MAX_EXAMPLES:
                sample[value] = None


Cause = tuple[int, str, int, str, str]


def cause(found: Finding) -> Cause:
    """What the findings of one group share.

    It sorts errors first, then in the order of the source.
    """
    where = found.get("file", ""), found.get("line", 0)
    return SEVERITIES.index(found["severity"]), *where, found["rule"], found.get("pass", "")


def grouped(findings: Iterable[Finding]) -> list[Group]:
    groups: dict[Cause, Group] = {}
    for found in findings:
        key = cause(found)
        if key not in groups:
            groups[key] = Group(found)
        groups[key].add(found)
    return [groups[key] for key in sorted(groups)]
