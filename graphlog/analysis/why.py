"""Finds the nodes that a question means, and tells their stories."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from graphlog.analysis import lineage, wording
from graphlog.analysis.files import LogError
from graphlog.analysis.model import Node, Process, Unit, units
from graphlog.analysis.reader import Log
from graphlog.analysis.story import heading, story
from graphlog.filters import within_module
from graphlog.notices import did_you_mean, printable

_FINAL = ("make_fx", "inference", "export", "compiled_autograd")
_MAX_NAMES = 50_000
_KERNEL = re.compile(r"(?:graph_\d+_)?(?:cpp|triton|halide|pallas|cutlass)_|extern_kernels\.|\w+::")


@dataclass
class _Match:
    """The nodes of one graph, with its subgraphs, that fit the question."""

    process: Process
    graph: str
    compile_id: str | None
    subgraph: str = ""
    is_final: bool = False  # not a step on the way, such as Dynamo's graph or a retrace
    nodes: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        where = [f"compile {self.compile_id}" if self.compile_id else "", self.subgraph and f"subgraph {self.subgraph}"]
        return f"{self.graph} ({', '.join(filter(None, where))})" if any(where) else self.graph


@dataclass
class Answer:
    stories: list[tuple[Unit, Node]]
    remarks: list[str]

    def text(self) -> str:
        blocks = []
        for unit, node in self.stories:
            lines = [heading(node), *(f"  {topic:<12} {text}" for topic, text in story(unit, node))]
            blocks.append("\n".join(map(printable, lines)))
        return "\n\n".join([*blocks, *(["\n".join(map(printable, self.remarks))] if self.remarks else [])])

    def data(self) -> dict[str, Any]:
        nodes = [
            {
                "node": node.name,
                "graph": node.graph.id,
                "compile_id": node.graph.compile_id,
                "subgraph": node.graph.path,
                "rank": unit.process.rank,
                "owner": node.now.get("owner"),
                "kernels": [k for each in (node, *lineage.descendants(unit, node)) for k in lineage.kernels(each)],
                "story": [{"topic": topic, "text": text} for topic, text in story(unit, node)],
                "events": sorted(
                    filter(None, (node.made, node.verdict, *node.others, *node.changes)), key=lambda e: e["ts"]
                ),
            }
            for unit, node in self.stories
        ]
        return {"nodes": nodes, "remarks": self.remarks}


def _reading(query: str) -> tuple[tuple[str, ...], Callable[[Any], bool]]:
    """The fields that a question needs, and the test of a row."""
    if re.fullmatch(r"(?:seq_nr=)?-?[0-9]{1,18}", query):
        number = int(query.removeprefix("seq_nr="))
        return ("seq_nr",), lambda row: row.seq_nr == number
    if match := re.fullmatch(r"(.+):([0-9]{1,9})", query):
        line, tail = int(match[2]), "/" + match[1].removeprefix("./").lstrip("/")

        def on_line(row: Any) -> bool:
            owner = row.owner or {}
            return (row.line == line and f"/{row.file}".endswith(tail)) or (
                owner.get("line") == line and f"/{owner.get('file')}".endswith(tail)
            )

        return ("file", "line", "owner"), on_line
    return (), lambda row: row.node == query


def _in_kernel(query: str) -> Callable[[Any], bool]:
    """A profile puts `graph_0_` before a C++ kernel, argument codes after a Triton one, and has `aten::mm`."""
    name = re.sub(r"^graph_\d+_|(?<=\d)_(?:\d+[a-z]{1,2})+$", "", query)
    library, _, op = name.partition("::")
    called = re.compile(rf"(?:extern_kernels|(?:torch\.ops\.)?{re.escape(library)})\.{re.escape(op)}(?:\.\w+)?")
    return lambda row: bool(row.kernel and (row.kernel == name or (op and called.fullmatch(row.kernel))))


def _search(log: Log, fields: tuple[str, ...], fits: Callable[[Any], bool], names: set[str]) -> list[_Match]:
    matches: dict[tuple[Process, str], _Match] = {}
    for rows in log.rows("node", "graph", "compile_id", "purpose", "joint", "subgraph", *fields):
        if len(names) < _MAX_NAMES and not matches:
            names.update([row.node for row in rows])
            for name in {"module", "kernel"}.intersection(fields):
                names.update([getattr(row, name) for row in rows])
        for row in filter(fits, rows):
            if row.node and row.graph:
                key = (Process(row.run, row.rank, row.pid), row.graph)
                match = matches.setdefault(key, _Match(*key, row.compile_id))
                match.nodes[row.node] = None
                match.subgraph = row.subgraph or match.subgraph
                match.is_final |= row.purpose != "pattern" and bool(row.joint or row.purpose in _FINAL)
                match.is_final |= row.event == "node.added" or "kernel" in fields
    return list(matches.values())


def _in_module(query: str) -> Callable[[Any], bool]:
    known: dict[str | None, bool] = {None: False}

    def fits(row: Any) -> bool:
        module = (row.owner or {}).get("module") or row.module
        if module not in known:
            known[module] = within_module(module, query) or within_module(module, f"*.{query}")
        return known[module]

    return fits


def explain(query: str, log: Log, graph: str | None = None, rank: int | None = None, limit: int = 20) -> Answer:
    """`query` is a node's name, a seq_nr, a module, FILE:LINE or a kernel.

    `graph` is a graph, a compile id or a subgraph's path.
    """
    query = query.strip().removeprefix("%")
    names: set[str] = set()
    fields, fits = _reading(query)
    matches = _search(log, fields, fits, names)
    by_name = bool(matches) and not fields
    by_kernel = False
    if not matches and not fields:
        matches = _search(log, ("kernel",), _in_kernel(query), names)
        by_kernel = bool(matches)
    if not matches and "file" not in fields:
        matches = _search(log, ("module", "owner"), _in_module(query), names)
    if not matches:
        hint = did_you_mean(query, filter(None, names))
        if _KERNEL.match(query) and not any(log.events(containing='"node.lowered"')):
            hint = " Kernels are recorded with GRAPHLOG=passes, when Inductor's cache does not serve them."
        raise LogError(f"no node, seq_nr, module, line or kernel {query!r} is in the log.{hint}")

    chosen = [m for m in matches if graph in (None, m.graph, m.compile_id, m.subgraph)]
    chosen = [m for m in chosen if rank in (None, m.process.rank)]
    if not chosen:
        ranks = wording.ranks(m.process.rank for m in matches)
        raise LogError(f"{query} is not there. It is in {_listed(matches)}, on {ranks}")
    remarks = []
    ranks_with_it = {m.process.rank for m in chosen}
    if len(ranks_with_it) > 1:
        remarks.append(f"This is rank {min(ranks_with_it)} of {wording.ranks(ranks_with_it)}; --rank picks another.")
        chosen = [m for m in chosen if m.process.rank == min(ranks_with_it)]
    final = [m for m in chosen if m.is_final] or chosen
    if by_name and len({m.graph for m in final}) > 1:
        raise LogError(f"{query} is ambiguous; pick one with --graph: {_listed(final, 40)}")
    if earlier := [m for m in chosen if not m.is_final and final is not chosen]:
        remarks.append(f"Also in {_listed(earlier)}; --graph picks one.")

    stories: list[tuple[Unit, Node]] = []
    loaded: dict[tuple[Process, str], Unit] = {}
    for match in final[:1] if by_name else final:
        if len(stories) < limit:
            key = (match.process, match.compile_id or match.graph)
            unit = loaded[key] = loaded.get(key) or load(log, match.process, match.compile_id, match.graph)
            nodes = [node for name in match.nodes if (node := unit.node(match.graph, name))]
            stories += [(unit, node) for node in nodes]
            remarks += lineage.describe_kernel(nodes) if by_kernel and nodes else ()
    if by_kernel and final[1:]:
        remarks.append(f"A kernel of this name is in {_listed(final)}; --graph picks one.")
    if not by_name and (total := sum(len(m.nodes) for m in final)) > limit:
        remarks.append(f"These are {limit} of {total:,} nodes; --limit shows more.")
    return Answer(stories[:limit], remarks)


def _listed(matches: list[_Match], limit: int = 6) -> str:
    return wording.some(list(dict.fromkeys(map(str, matches))), limit)


def load(log: Log, process: Process, compile_id: str | None, graph: str) -> Unit:
    """All of one compile, its lazily compiled backward included, or the stand-alone trace that made `graph`."""
    if compile_id:
        unit = Unit(process, compile_id)
        for event in log.events(containing=f'"{compile_id}"'):
            if event.get("compile_id") == compile_id and Process.of(event) == process:
                unit.add(event)
        return unit
    if family := _family(log, process, graph):
        unit = Unit(process)
        for event in log.events():
            if event.get("graph", event.get("joint")) in family and Process.of(event) == process:
                unit.add(event)
        return unit
    found = (u for u in units(log.events()) if u.process == process and graph in u.graphs)
    unit = next(found, None) or Unit(process)
    for event in log.events(containing='"meta.repaired"'):  # which may come long after the trace
        node = unit.node(event.get("graph"), event.get("node"))
        if node and Process.of(event) == process and event not in node.others:
            unit.add(event)
    return unit


def _family(log: Log, process: Process, graph: str) -> set[str]:
    """The graphs that nodes moved between, from or to `graph`. Empty where no passes were followed."""
    if not any(Process.of(event) == process for event in log.events(containing='"stage.reached"')):
        return set()
    links: dict[str, set[str]] = {}
    for rows in log.rows("graph", "origin_graph", "from_graph", "parent_graph", "joint", "replaced"):
        for row in rows:
            if row.graph and (row.run, row.rank, row.pid) == process:
                replaced = [other.get("graph") for other in row.replaced or ()]
                for other in filter(None, (row.origin_graph, row.from_graph, row.parent_graph, row.joint, *replaced)):
                    links.setdefault(row.graph, set()).add(other)
                    links.setdefault(other, set()).add(row.graph)
    family, queue = {graph}, [graph]
    for each in queue:
        queue += (more := links.get(each, set()) - family)
        family |= more
    return family
