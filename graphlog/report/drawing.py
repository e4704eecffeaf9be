"""One graph, with its subgraphs, as the columns of numbers that the page draws."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from graphlog.analysis import wording
from graphlog.analysis.model import Graph, Node, Unit
from graphlog.analysis.story import story
from graphlog.labels import users_labels
from graphlog.report.packing import Blobs, Table
from graphlog.report.placement import backward_nodes, in_order, is_traced

STORIES_PER_BLOB = 1000
# The bits of the column `flags`, which the page is told of by name.
FLAGS = {"backward": 1, "dead": 2, "edge": 4, "accumulation": 8, "erased": 16}
_COLUMNS = ("name", "graph", "target", "flags", "seq", "labels", "site", "ownerLabels", "ownerSite", "donor", "finding")
_encode = msgspec.json.Encoder(order="sorted").encode


class Drawing:
    """`findings` gives the number of a node's group of findings, by graph and name. -1 is none, in every column."""

    def __init__(self, unit: Unit, graphs: Sequence[Graph], findings: Mapping[tuple[str, str], int]) -> None:
        self._unit, self._graphs = unit, graphs
        self.nodes = [node for graph in graphs for node in in_order(unit, graph)]
        self._backward = {node for graph in graphs for node in backward_nodes(unit, graph)}
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._targets = Table("")
        self._labels = Table(b"{}")
        self._sites = Table(("", "", 0))
        self._classes: dict[str, str] = {}
        numbers = {graph: number for number, graph in enumerate(graphs)}
        rows = [self._row(node, numbers[node.graph], findings) for node in self.nodes]
        self._columns: dict[str, Sequence[Any]] = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
        self._columns["inputs"] = self._inputs()

    def _row(self, node: Node, graph: int, findings: Mapping[tuple[str, str], int]) -> tuple[Any, ...]:
        verdict = node.verdict or {}
        now = node.now if is_traced(node) else node.last
        owner = now.get("owner")
        is_erased = bool(node.changes) and node.last["event"] in ("node.erased", "node.merged")
        flags = (
            FLAGS["backward"] * (node in self._backward)
            | FLAGS["dead"] * verdict.get("dead", False)
            | FLAGS["edge"] * (now.get("op") in ("placeholder", "output"))
            | FLAGS["accumulation"] * (now.get("role") == "accumulation")
            | FLAGS["erased"] * is_erased
        )
        donor = self._unit.from_node(verdict) if verdict.get("event") == "meta.copied" else None
        return (
            node.name,
            graph,
            self._targets.number(now.get("target", "")),
            flags,
            now.get("seq_nr"),
            *self._place(now),
            *((-1, -1) if owner is None else self._place(owner)),
            self._index.get(donor, -1) if donor else -1,
            findings.get((node.graph.id, node.name), -1),
        )

    def _place(self, place: wording.Located) -> tuple[int, int]:
        module = place.get("module", "")
        if "module_class" in place:
            self._classes[module] = place["module_class"]
        labels = self._labels.number(_encode(users_labels(place["custom"]))) if "custom" in place else 0
        return labels, self._sites.number((module, place.get("file", ""), place.get("line", 0)))

    def fingerprint(self) -> bytes:
        """The same for two ranks' graphs that differ in nothing but their raw numbers."""
        columns = [column for name, column in self._columns.items() if name != "seq"]
        tables = [self._targets.values(), self._labels.values(), self._sites.values()]
        return hashlib.sha256(msgspec.json.encode([columns, tables])).digest()

    def _inputs(self) -> list[list[int]]:
        """As distances back, which compress far better than positions."""
        inputs = []
        for index, node in enumerate(self.nodes):
            read = [self._unit.node(node.graph.id, name) for name in (node.made or node.now).get("inputs", ())]
            inputs.append([index - self._index[other] for other in read if other])
        return inputs

    def _stories(self, blobs: Blobs, tell: Callable[[str], None]) -> list[int]:
        numbers = []
        for start in range(0, len(self.nodes), STORIES_PER_BLOB):
            tell(f"drawing {self._graphs[0].id}: {start / len(self.nodes):.0%}")
            nodes = self.nodes[start : start + STORIES_PER_BLOB]
            numbers.append(blobs.add([story(self._unit, node) for node in nodes]))
        return numbers

    def pack(self, blobs: Blobs, tell: Callable[[str], None]) -> dict[str, Any]:
        """Adds the nodes and their stories to `blobs`, and returns what the overview needs to know."""
        sites = self._sites.values()
        files = {file for _, file, _ in sites if file}
        sources: dict[str, list[tuple[int, str]]] = {file: [] for file in files}
        for (file, line), text in sorted(self._unit.sources.items()):
            if file in files:
                sources[file].append((line, text))
        labels = [json.loads(text) for text in self._labels.values()]
        data = {
            "columns": self._columns,
            "graphs": [{"id": graph.id, "path": graph.path} for graph in self._graphs],
            "targets": self._targets.values(),
            "labels": [[(k, json.dumps(v, ensure_ascii=False)) for k, v in custom.items()] for custom in labels],
            "sites": sites,
            "classes": list(self._classes.items()),
            "files": [(file, wording.short_path(file), lines) for file, lines in sources.items()],
            "stories": self._stories(blobs, tell),
        }
        return {
            "blob": blobs.add(data),
            "nodes": len(self.nodes),
            "backward": sum(flags & FLAGS["backward"] for flags in self._columns["flags"]),
            "subgraphs": len(self._graphs) - 1,
            "findings": [(group, n) for group, n in Counter(self._columns["finding"]).items() if group >= 0],
        }
