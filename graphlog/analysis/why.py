"""Finds the nodes that a question to `why` refers to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.compiled_modules import CompiledModules
from graphlog.analysis.memory.node_story import memory_lines
from graphlog.analysis.pass_story import describe_kernel
from graphlog.analysis.profile.kernel_owners import calls_of, describe_calls
from graphlog.analysis.story import story
from graphlog.format.attributions import COMPUTING, within_module
from graphlog.format.graph_purposes import is_pattern
from graphlog.logs import lineage
from graphlog.logs.compiles import find_compile
from graphlog.logs.model import Compile, Node, Process
from graphlog.logs.reader import Log
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean

_FINAL = ("make_fx", "inference", "export", "compiled_autograd")
_MAX_NAMES = 50_000
_KERNEL = re.compile(r"(?:graph_\d+_)?(?:cpp|triton|halide|pallas|cutlass)_|extern_kernels\.|\w+::")
_FIELDS = {
    "name": (),
    "seq_nr": ("seq_nr",),
    "line": ("file", "line", "owner"),
    "kernel": ("kernel",),
    "module": ("module", "owner", "op"),
}

_Test = Callable[[Any], bool]  # of a row of the log


@dataclass
class _Match:
    """The nodes of one graph that match the question."""

    process: Process
    graph: str
    compile_id: str | None
    subgraph: str = ""
    is_final: bool = False  # false for an intermediate graph, such as Dynamo's or a retrace
    nodes: dict[str, None] = field(default_factory=dict)

    def __str__(self) -> str:
        where = [
            f"compile {self.compile_id}" if self.compile_id else "",
            self.subgraph and f"subgraph {self.subgraph}",
        ]
        return f"{self.graph} ({', '.join(filter(None, where))})" if any(where) else self.graph


@dataclass
class Answer:
    nodes: list[Node]
    remarks: list[str]
    calls: list[dict[str, Any]] = field(default_factory=list)  # of a kernel, each with its owners

    def data(self) -> dict[str, Any]:
        nodes = [
            {
                "node": node.name,
                "graph": node.graph.id,
                "compile_id": node.graph.compile_id,
                "subgraph": node.graph.path,
                "rank": node.graph.compile.process.rank,
                "owner": node.traced.get("owner"),
                "kernels": [
                    k for each in (node, *lineage.descendants(node)) for k in lineage.kernels(each)
                ],
                "story": [{"topic": topic, "text": text} for topic, text in lines_of(node)],
                "events": sorted(
                    filter(None, (node.created, node.verdict, *node.others, *node.changes)),
                    key=lambda e: e["ts"],
                ),
            }
            for node in self.nodes
        ]
        return {"nodes": nodes, "remarks": self.remarks} | (
            {"calls": self.calls} if self.calls else {}
        )


def lines_of(node: Node) -> list[tuple[str, str]]:
    """The node's story, and whether it is saved for the backward.

    Each line has a topic and a text.
    """
    return [*story(node), *memory_lines(node)]


def explain(
    query: str, log: Log, graph: str | None = None, rank: int | None = None, limit: int = 20
) -> Answer:
    """`query` is a node's name, a seq_nr, a module, FILE:LINE or a kernel.

    `graph` is a graph's id, a compile id or a subgraph's path.
    """
    query = query.strip().removeprefix("%")
    blocks = CompiledModules.of(log)
    kind, matches = _find(query, log, blocks)
    matches, remarks = _narrow(query, matches, graph, rank)
    if kind == "name" and len({match.graph for match in matches}) > 1:
        raise GraphlogError(f"{query} is ambiguous; pick one with --graph: {_listed(matches, 40)}")
    nodes: list[Node] = []
    calls: list[dict[str, Any]] = []
    compiles: dict[tuple[Process, str], Compile] = {}
    for match in matches[:1] if kind == "name" else matches:
        if len(nodes) >= limit:
            break
        key = (match.process, match.compile_id or match.graph)
        compiles[key] = compiles.get(key) or find_compile(
            log, match.process, match.compile_id, match.graph
        )
        named = (compiles[key].node(match.graph, name) for name in match.nodes)
        # A node that was renamed matches under both names.
        found = list(dict.fromkeys(filter(None, named)))
        match.nodes = dict.fromkeys(node.name for node in found)
        nodes += found
        if kind == "kernel" and found:
            calls += (own := calls_of(found))
            remarks += [*describe_kernel(found), *(describe_calls(own) if own else ())]
    if kind == "kernel" and matches[1:]:
        remarks.append(f"A kernel of this name is in {_listed(matches)}; --graph picks one.")
    if kind != "name" and (total := sum(len(match.nodes) for match in matches)) > limit:
        remarks.append(f"These are {limit} of {total:,} nodes; --limit shows more.")
    return Answer(nodes[:limit], [*_blocks_of(nodes[:limit], blocks), *remarks], calls)


def _blocks_of(nodes: list[Node], blocks: CompiledModules) -> Iterator[str]:
    """Says which block a compile was traced for, where the nodes' own modules do not tell all."""
    for key in dict.fromkeys((node.graph.compile.process, node.graph.compile_id) for node in nodes):
        if sentence := blocks.sentence(*key):
            yield f"One graph may serve several blocks: {sentence}."
        elif block := blocks.module_of(*key):
            yield f"Compile {key[1]} runs inside {block}."


def _find(query: str, log: Log, blocks: CompiledModules) -> tuple[str, list[_Match]]:
    """What kind of thing the query names, and its matches."""
    names: set[str] = set()
    for kind, test in _meanings(query, blocks):
        if matches := _search(log, kind, test, names):
            return kind, matches
    hint = did_you_mean(query, filter(None, names))
    if _KERNEL.match(query) and not any(log.events(containing='"node.lowered"')):
        hint = (
            " Kernels are recorded with GRAPHLOG=passes, when Inductor's cache does not serve them."
        )
    raise GraphlogError(f"no node, seq_nr, module, line or kernel {query!r} is in the log.{hint}")


def _meanings(query: str, blocks: CompiledModules) -> Iterator[tuple[str, _Test]]:
    """What the query could name, in the order in which that is tried."""
    if re.fullmatch(r"(?:seq_nr=)?-?[0-9]{1,18}", query):
        number = int(query.removeprefix("seq_nr="))
        yield "seq_nr", lambda row: row.seq_nr == number
    elif match := re.fullmatch(r"(.+):([0-9]{1,9})", query):
        yield "line", _on_line("/" + match[1].removeprefix("./").lstrip("/"), int(match[2]))
        return
    else:
        yield "name", lambda row: row.node == query
        yield "kernel", _in_kernel(query)
    yield "module", _in_module(query, blocks, shared=False)
    yield "module", _in_module(query, blocks, shared=True)


def _in_module(query: str, blocks: CompiledModules, shared: bool) -> _Test:
    """With `shared`, it finds the nodes that were traced for another block, whose graph this one
    runs.
    """

    @cache
    def is_inside(
        module: str | None, computes: bool, compile_id: str | None, *process_key: Any
    ) -> bool:
        process = Process(*process_key)
        module = module or (blocks.module_of(process, compile_id) if computes else None)
        paths = (
            []
            if module is None
            else blocks.other_paths(process, compile_id, module)
            if shared
            else [module]
        )
        return any(
            within_module(path, query) or within_module(path, f"*.{query}") for path in paths
        )

    def test(row: Any) -> bool:
        module = (row.owner or {}).get("module") or row.module
        return is_inside(module, row.op in COMPUTING, row.compile_id, row.run, row.rank, row.pid)

    return test


def _on_line(path_end: str, line: int) -> _Test:
    def test(row: Any) -> bool:
        owner = row.owner or {}
        return (row.line == line and f"/{row.file}".endswith(path_end)) or (
            owner.get("line") == line and f"/{owner.get('file')}".endswith(path_end)
        )

    return test


def _in_kernel(query: str) -> _Test:
    """Accepts a profile's names too: `graph_0_` before a C++ kernel, argument codes after a Triton
    one, `aten::mm`.
    """
    name = re.sub(r"^graph_\d+_|(?<=\d)_(?:\d+[a-z]{1,2})+$", "", query)
    library, _, op = name.partition("::")
    called = re.compile(
        rf"(?:extern_kernels|(?:torch\.ops\.)?{re.escape(library)})\.{re.escape(op)}(?:\.\w+)?"
    )
    return lambda row: bool(
        row.kernel and (row.kernel == name or (op and called.fullmatch(row.kernel)))
    )


def _search(log: Log, kind: str, test: _Test, names: set[str]) -> list[_Match]:
    """Also adds the names that it passes to `names`, for suggesting one if nothing matches."""
    matches: dict[tuple[Process, str], _Match] = {}
    for rows in log.rows(
        "node", "graph", "compile_id", "purpose", "joint", "subgraph", *_FIELDS[kind]
    ):
        if len(names) < _MAX_NAMES and not matches:
            names.update([row.node for row in rows])
            if kind in ("module", "kernel"):
                names.update([getattr(row, kind) for row in rows])
        for row in filter(test, rows):
            if row.node and row.graph:
                key = (Process(row.run, row.rank, row.pid), row.graph)
                match = matches.setdefault(key, _Match(*key, row.compile_id))
                match.nodes[row.node] = None
                match.subgraph = row.subgraph or match.subgraph
                match.is_final |= not is_pattern(row.purpose) and bool(
                    row.joint or row.purpose in _FINAL
                )
                match.is_final |= row.event == "node.added" or kind == "kernel"
    return list(matches.values())


def _narrow(
    query: str, matches: list[_Match], graph: str | None, rank: int | None
) -> tuple[list[_Match], list[str]]:
    """Keeps one rank, and prefers final graphs. The remarks say what that leaves out."""
    chosen = [
        m
        for m in matches
        if graph in (None, m.graph, m.compile_id, m.subgraph) and rank in (None, m.process.rank)
    ]
    if not chosen:
        where = f"{_listed(matches)}, on {wording.ranks(m.process.rank for m in matches)}"
        raise GraphlogError(f"{query} is not there. It is in {where}")
    remarks = []
    if len(ranks := {m.process.rank for m in chosen}) > 1:
        remarks.append(
            f"This is rank {min(ranks)} of {wording.ranks(ranks)}; --rank picks another."
        )
        chosen = [m for m in chosen if m.process.rank == min(ranks)]
    final, earlier = [m for m in chosen if m.is_final], [m for m in chosen if not m.is_final]
    if final and earlier:
        remarks.append(f"Also in {_listed(earlier)}; --graph picks one.")
    return final or earlier, remarks


def _listed(matches: list[_Match], limit: int = 6) -> str:
    return wording.some(list(dict.fromkeys(map(str, matches))), limit)
