"""One row for each node: what it ends up with, its true owner, and its finding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypedDict

from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Finding
from graphlog.format.events import Labels, Place
from graphlog.logs import lineage
from graphlog.logs.compiles import whole_compiles
from graphlog.logs.model import Compile, Node, Process
from graphlog.logs.reader import Log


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


def node_rows(log: Log) -> Iterator[NodeRow]:
    """The nodes of every graph except Inductor's own patterns."""
    findings = {
        (f["rank"], f["pid"], f["graph"], f["node"]): f for f in Check().findings(log.events())
    }
    for compile in _compiles(log):
        _, rank, pid = compile.process
        blocks = {event.get("compiled_module") for event in compile.events("compile.started")}
        block = blocks.pop() if len(blocks) == 1 else None  # compiles that share an id come as one
        for node in compile.nodes():
            if not node.graph.is_pattern:
                yield _row(node, block, findings.get((rank, pid, node.graph.id, node.name), {}))


def _compiles(log: Log) -> Iterator[Compile]:
    """A graph from outside torch.compile can change at any later time, so a process's come as one,
    at the end.
    """
    has_others = False
    for compile in whole_compiles(log):
        if compile.compile_id:
            yield compile
        else:
            has_others |= bool(compile.graphs)
    others: dict[Process, Compile] = {}
    for event in log.events() if has_others else ():
        if "compile_id" not in event:
            process = Process.of(event)
            (others.get(process) or others.setdefault(process, Compile(process))).add(event)
    yield from others.values()


def _row(node: Node, compiled_module: str | None, found: Finding) -> NodeRow:
    graph, traced, final = node.graph, node.traced, node.final
    return {
        "rank": graph.compile.process.rank,
        "pid": graph.compile.process.pid,
        "compile_id": graph.compile_id,
        "compiled_module": compiled_module,
        "graph": graph.id,
        "purpose": graph.purpose,
        "subgraph": graph.path,
        "node": node.name,
        "op": final.get("op"),
        "target": final.get("target"),
        "seq_nr": final.get("seq_nr", traced.get("seq_nr")),
        "role": traced.get("role"),
        "custom": final.get("custom", {}),
        "module": final.get("module"),
        "module_class": final.get("module_class"),
        "file": final.get("file"),
        "line": final.get("line"),
        "dead": node.is_dead,
        "erased_by": final["pass"] if final["event"] in ("node.erased", "node.merged") else None,
        "kernels": lineage.kernels(node),
        "owner": found.get("owner") or traced.get("owner"),
        "rule": found.get("rule"),
        "severity": found.get("severity"),
        "message": found.get("message"),
    }
