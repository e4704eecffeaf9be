"""Chooses the graphs to draw, and counts the rest."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.model import Graph, Unit
from graphlog.report.drawing import Drawing
from graphlog.report.packing import Blobs

# The number of each node's group of findings: by rank and process id, then by graph and node.
GroupNumbers = dict[tuple[int, int], dict[tuple[str, str], int]]

_NOT_DRAWN = ("pattern", "internal", "other", "dynamo_subgraph", "subgraph")


class Gallery:
    """The graphs that are drawn. One that is the same on several ranks is drawn once."""

    def __init__(self, blobs: Blobs, findings: GroupNumbers, room: int, tell: Callable[[str], None]) -> None:
        self._blobs, self._findings, self._room, self._tell = blobs, findings, room, tell
        self._drawn: dict[tuple[str | None, bytes], dict[str, Any]] = {}
        self._slugs: Counter[str] = Counter()
        self._crowded_out: list[str] = []
        self.skipped: Counter[str] = Counter()

    def add(self, unit: Unit) -> None:
        families: dict[str, list[Graph]] = defaultdict(list)
        for graph in unit.graphs.values():
            if graph.nodes:
                families[graph.root or graph.id].append(graph)
        findings = self._findings.get((unit.process.rank, unit.process.pid), {})
        for root, graphs in sorted(families.items(), key=lambda item: not item[1][0].root):
            graphs.sort(key=lambda graph: graph.id != root)
            has_findings = any((graph.id, name) in findings for graph in graphs for name in graph.nodes)
            if graphs[0].purpose in _NOT_DRAWN and not has_findings:
                self.skipped[graphs[0].purpose] += 1
            else:
                self._draw(unit, graphs[0], Drawing(unit, graphs, findings))

    def _draw(self, unit: Unit, graph: Graph, drawing: Drawing) -> None:
        rank = unit.process.rank
        key = (unit.compile_id or graph.id, drawing.fingerprint())
        if key in self._drawn:
            self._drawn[key]["ranks"].add(rank)
        elif len(drawing.nodes) > self._room:
            self._crowded_out.append(f"{graph.id} on rank {rank}")
        else:
            self._room -= len(drawing.nodes)
            self._slugs[graph.id] += 1
            slug = graph.id + (f"~{self._slugs[graph.id]}" if self._slugs[graph.id] > 1 else "")
            about = {"slug": slug, "id": graph.id, "purpose": graph.purpose, "compile": unit.compile_id}
            self._drawn[key] = about | {"rank": rank, "ranks": {rank}} | drawing.pack(self._blobs, self._tell)

    def entries(self) -> list[dict[str, Any]]:
        return [entry | {"on": wording.ranks(entry["ranks"])} for entry in self._drawn.values()]

    def notices(self) -> Iterator[str]:
        if names := self._crowded_out:
            count = wording.plural(len(names), "graph")
            remedy = "raise --max-nodes or pick a --rank"
            yield f"not drawn, to keep the file small: {count} ({wording.some(names)}); {remedy}"
