"""Finds the nodes that a question to `why` refers to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.compiled_modules import CompiledModules
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.explanation import explanation_of
from graphlog.analysis.memory.explanation import memory_lines
from graphlog.analysis.pass_history import describe_kernel
from graphlog.analysis.profile.kernel_owners import calls_of, describe_calls
from graphlog.format.attributions import Located, within_module
from graphlog.format.events import Event
from graphlog.logs import lineage
from graphlog.logs.index import CompileLog
from graphlog.logs.model import Node, Process
from graphlog.logs.run import Run
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import did_you_mean

_FINAL = ("make_fx", "inference", "export", "compiled_autograd")
_KERNEL = re.compile(r"(?:graph_\d+_)?(?:cpp|triton|halide|pallas|cutlass)_|extern_kernels\.|\w+::")

_Test = Callable[[Node], bool]


@dataclass
class _Match:
    """The nodes of one graph that match the question."""

    log: CompileLog
    graph: str
    subgraph: str
    nodes: list[str]
    is_final: bool  # false for an intermediate graph, such as Dynamo's or a retrace

    @property
    def rank(self) -> int:
        return self.log.process_log.process.rank

    def __str__(self) -> str:
        compile_id = self.log.compile_id
        where = [
            compile_id and f"compile {compile_id}",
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
                "owner": node.owner,
                "phase": node.phase,
                "kernels": [
                    k for each in (node, *lineage.descendants(node)) for k in lineage.kernels(each)
                ],
                "story": [{"topic": topic, "text": text} for topic, text in lines_of(node)],
                "events": sorted(
                    _events_of(node),
                    key=lambda e: e["ts"],
                ),
            }
            for node in self.nodes
        ]
        return {"nodes": nodes, "remarks": self.remarks} | (
            {"calls": self.calls} if self.calls else {}
        )


def lines_of(node: Node) -> list[tuple[str, str]]:
    """What happened to the node, and whether it is saved for the backward.

    Each line has a topic and a text.
    """
    return [*explanation_of(node), *memory_lines(node)]


def explain(query: str, run: Run, graph: str | None = None, limit: int = 20) -> Answer:
    """`query` is a node's name, a seq_nr, a module, FILE:LINE or a kernel.

    `graph` is a graph's id, a compile id or a subgraph's path.
    """
    query = query.strip().removeprefix("%")
    blocks = CompiledModules.of(run)
    kind, matches = _find(query, run, blocks)
    matches, remarks = _narrow(query, matches, graph)
    if kind == "name" and len({match.graph for match in matches}) > 1:
        raise GraphlogError(f"{query} is ambiguous; pick one with --graph: {_listed(matches, 40)}")
    nodes: list[Node] = []
    calls: list[dict[str, Any]] = []
    for match in matches[:1] if kind == "name" else matches:
        if len(nodes) >= limit:
            break
        compile = run.build(match.log)
        found = list(filter(None, (compile.node(match.graph, name) for name in match.nodes)))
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


def _find(query: str, run: Run, blocks: CompiledModules) -> tuple[str, list[_Match]]:
    """What kind of thing the query names, and its matches."""
    names: set[str] = set()
    for kind, text, test in _meanings(query, blocks):
        matches = []
        for log in run.logs():
            for graph in run.build(log, containing=text).graphs.values():
                if nodes := list(filter(test, graph.nodes.values())):
                    is_final = kind == "kernel" or _is_final(nodes)
                    found = [node.name for node in nodes]
                    matches.append(_Match(log, graph.id, graph.path, found, is_final))
                elif kind == "module" and not matches:
                    names.update(name for node in graph.nodes.values() for name in _names_of(node))
        if matches:
            return kind, matches
    hint = did_you_mean(query, filter(None, names))
    if _KERNEL.match(query) and not any(log.counts["node.lowered"] for log in run.processes):
        hint = " Kernels are recorded with GRAPHLOG=passes."
    message = f"no node, seq_nr, module, line or kernel {query!r} is in the log.{hint}"
    if gaps := Coverage(run).gaps():
        raise GraphlogError(f"{message} The log is incomplete: {gaps[0]}", ExitStatus.NO_ANSWER)
    raise GraphlogError(message)


def _events_of(node: Node) -> list[Event]:
    return list(filter(None, (node.created, node.verdict, *node.others, *node.changes)))


def _names_of(node: Node) -> list[str]:
    return [node.name, node.final.get("module", ""), *lineage.kernels(node)]


def _is_final(nodes: list[Node]) -> bool:
    graph = nodes[0].graph
    if not graph.is_pattern and (graph.purpose in _FINAL or any(n.verdict for n in nodes)):
        return True
    return any(event["event"] == "node.added" for node in nodes for event in node.changes)


def _meanings(query: str, blocks: CompiledModules) -> Iterator[tuple[str, str, _Test]]:
    """What the query could name, in the order in which that is tried.

    Each has a text that is in every line of the log that matters to it.
    """
    if re.fullmatch(r"(?:seq_nr=)?-?[0-9]{1,18}", query):
        number = int(query.removeprefix("seq_nr="))
        yield (
            "seq_nr",
            str(number),
            lambda node: any(e.get("seq_nr") == number for e in _events_of(node)),
        )
    elif match := re.fullmatch(r"(.+):([0-9]{1,9})", query):
        yield (
            "line",
            str(int(match[2])),
            _on_line("/" + match[1].removeprefix("./").lstrip("/"), int(match[2])),
        )
        return
    else:
        yield (
            "name",
            f'"{query}"' if query.isascii() else "",
            lambda node: node.name == query or node.graph.node(query) is node,
        )
        yield "kernel", '"node.lowered"', _in_kernel(query)
    yield "module", "", _in_module(query, blocks, shared=False)
    yield "module", "", _in_module(query, blocks, shared=True)


def _in_module(query: str, blocks: CompiledModules, shared: bool) -> _Test:
    """With `shared`, it finds the nodes that were traced for another block, whose graph this one
    runs.
    """

    @cache
    def is_inside(module: str, process: Process, compile_id: str | None) -> bool:
        paths = blocks.other_paths(process, compile_id, module) if shared else [module]
        return any(within_module(p, query) or within_module(p, f"*.{query}") for p in paths)

    def test(node: Node) -> bool:
        module = (node.owner or {}).get("module") or node.final.get("module")
        return bool(module and is_inside(module, node.graph.compile.process, node.graph.compile_id))

    return test


def _on_line(path_end: str, line: int) -> _Test:
    def test(node: Node) -> bool:
        places: list[Located] = [*_events_of(node), node.owner or {}]
        return any(p.get("line") == line and f"/{p.get('file')}".endswith(path_end) for p in places)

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
    return lambda node: any(
        kernel == name or (op and called.fullmatch(kernel)) for kernel in lineage.kernels(node)
    )


def _narrow(query: str, matches: list[_Match], graph: str | None) -> tuple[list[_Match], list[str]]:
    """Keeps one rank, and prefers final graphs. The remarks say what that leaves out."""
    chosen = [m for m in matches if graph in (None, m.graph, m.log.compile_id, m.subgraph)]
    if not chosen:
        raise GraphlogError(f"{query} is not there. It is in {_listed(matches)}")
    remarks = []
    if len(ranks := {m.rank for m in chosen}) > 1:
        remarks.append(
            f"This is rank {min(ranks)} of {wording.ranks(ranks)}; --rank picks another."
        )
        chosen = [m for m in chosen if m.rank == min(ranks)]
    final, earlier = [m for m in chosen if m.is_final], [m for m in chosen if not m.is_final]
    if final and earlier:
        remarks.append(f"Also in {_listed(earlier)}; --graph picks one.")
    return final or earlier, remarks


def _listed(matches: list[_Match], limit: int = 6) -> str:
    return wording.some(list(dict.fromkeys(map(str, matches))), limit)
