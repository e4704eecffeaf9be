"""One row for each node: what it ends up with, its true owner, and its finding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Finding
from graphlog.format.events import Labels, Place
from graphlog.logs import lineage
from graphlog.logs.model import Node
from graphlog.logs.run import Run


class NodeRow(TypedDict):
    """Every row has every key, so that a list of rows makes a data frame."""

    rank: int
    pid: int
    compile_id: str | None
    compiled_module: str | None
    graph: str
    purpose: str
    subgraph: str
    node: str
    op: str | None
    target: str | None
    seq_nr: int | None
    role: str | None
    phase: str
    custom: Labels
    module: str | None
    module_class: str | None
    file: str | None
    line: int | None
    dead: bool
    erased_by: str | None
    kernels: list[str]
    owner: Place | None
    rule: str | None
    severity: str | None
    message: str | None


def node_rows(run: Run) -> Iterator[NodeRow]:
    """The nodes of every graph except Inductor's own patterns."""
    for compile in run.compiles():
        findings = {(f["graph"], f["node"]): f for f in Check().of_compile(compile)}
        for node in compile.nodes():
            if not node.graph.is_pattern:
                yield _row(node, findings.get((node.graph.id, node.name), {}))


def _row(node: Node, found: Finding) -> NodeRow:
    graph, traced, final = node.graph, node.traced, node.final
    return {
        "rank": graph.compile.process.rank,
        "pid": graph.compile.process.pid,
        "compile_id": graph.compile_id,
        "compiled_module": graph.compile.module,
        "graph": graph.id,
        "purpose": graph.purpose,
        "subgraph": graph.path,
        "node": node.name,
        "op": final.get("op"),
        "target": final.get("target"),
        "seq_nr": final.get("seq_nr", traced.get("seq_nr")),
        "role": traced.get("role"),
        "phase": node.phase,
        "custom": final.get("custom", {}),
        "module": final.get("module"),
        "module_class": final.get("module_class"),
        "file": final.get("file"),
        "line": final.get("line"),
        "dead": node.is_dead,
        "erased_by": final["pass"] if final["event"] in ("node.erased", "node.merged") else None,
        "kernels": lineage.kernels(node),
        "owner": node.owner,
        "rule": found.get("rule"),
        "severity": found.get("severity"),
        "message": found.get("message"),
    }
