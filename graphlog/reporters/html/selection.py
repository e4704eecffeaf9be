"""Chooses the graphs to draw, and counts the rest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from graphlog.analysis import wording
from graphlog.format.graph_purposes import TORCH_INTERNAL
from graphlog.logs.model import Compile, Graph
from graphlog.logs.run import Progress
from graphlog.reporters.html.drawing import Drawing, NodeFindings
from graphlog.reporters.html.packing import Blobs
from graphlog.reporters.html.placement import root_of

FindingsByProcess = Mapping[tuple[int, int], NodeFindings]  # by rank and process id


def _is_kept(graph: Graph) -> bool:
    """PyTorch traces a subgraph several times, and discards the traces that lead to no
    other node.
    """
    if not graph.nodes or graph.purpose in TORCH_INTERNAL:
        return False
    if graph.root or graph.purpose not in ("dynamo_subgraph", "subgraph"):
        return True
    return any(node.changes or node in graph.compile.successors for node in graph.nodes.values())


class GraphSelection:
    """The graphs that are drawn. One that is the same on several ranks is drawn once."""

    def __init__(
        self, blobs: Blobs, findings: FindingsByProcess, max_nodes: int, progress: Progress
    ) -> None:
        self._blobs, self._findings, self._nodes_left, self._progress = (
            blobs,
            findings,
            max_nodes,
            progress,
        )
        self._drawn: dict[tuple[str | None, bytes], dict[str, Any]] = {}
        self._slugs: Counter[str] = Counter()
        self._left_out: list[str] = []
        self.skipped: Counter[str] = Counter()

    def add(self, compile: Compile) -> None:
        by_root: dict[str, list[Graph]] = defaultdict(list)
        findings = self._findings.get((compile.process.rank, compile.process.pid), {})
        for graph in compile.graphs.values():
            if _is_kept(graph) or any(
                (graph.id, node.name) in findings for node in graph.nodes.values()
            ):
                by_root[root_of(graph)].append(graph)
            elif graph.nodes:
                self.skipped[graph.purpose] += 1
        # Joint graphs have the first claim on the nodes that may be drawn.
        for root, graphs in sorted(by_root.items(), key=lambda item: not item[1][0].root):
            graphs.sort(key=lambda graph: graph.id != root)
            self._draw(compile, graphs[0], Drawing(graphs, findings))

    def _draw(self, compile: Compile, graph: Graph, drawing: Drawing) -> None:
        rank = compile.process.rank
        key = (compile.compile_id or graph.id, drawing.fingerprint())
        if key in self._drawn:
            self._drawn[key]["ranks"].add(rank)
        elif len(drawing.nodes) > self._nodes_left:
            self._left_out.append(f"{graph.id} on rank {rank}")
        else:
            self._nodes_left -= len(drawing.nodes)
            self._slugs[graph.id] += 1
            slug = graph.id + (f"~{self._slugs[graph.id]}" if self._slugs[graph.id] > 1 else "")
            about = {
                "slug": slug,
                "id": graph.id,
                "path": graph.path,
                "compile": compile.compile_id,
            }
            process = {"rank": rank, "pid": compile.process.pid, "ranks": {rank}}
            self._drawn[key] = about | process | drawing.pack(self._blobs, self._progress)

    def entries(self) -> list[dict[str, Any]]:
        return [entry | {"on": wording.ranks(entry["ranks"])} for entry in self._drawn.values()]

    def notices(self) -> Iterator[str]:
        if names := self._left_out:
            count = wording.plural(len(names), "graph")
            remedy = "raise --max-nodes or pick a --rank"
            yield f"not drawn, to keep the file small: {count} ({wording.some(names)}); {remedy}"
