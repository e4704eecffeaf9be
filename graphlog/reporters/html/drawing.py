"""One graph, with its subgraphs, as the columns of numbers that the page draws."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from graphlog.analysis import wording
from graphlog.analysis.check.findings import Finding
from graphlog.format.attributions import Located
from graphlog.format.labels import users_labels
from graphlog.logs.model import Graph, Node
from graphlog.logs.run import Progress
from graphlog.reporters.html import node_facts
from graphlog.reporters.html.packing import Blobs, Table
from graphlog.reporters.html.placement import backward_nodes, in_order
from graphlog.reporters.html.stories import linked_story

STORIES_PER_BLOB = 1000
# The bits of the column `flags`, which the page's scripts look up by name. An edge is a placeholder
# or the output.
FLAGS = {"backward": 1, "dead": 2, "edge": 4, "accumulation": 8, "erased": 16}
_encode = msgspec.json.Encoder(order="sorted").encode

# A node's finding and the number of its group, by graph and node.
NodeFindings = Mapping[tuple[str, str], tuple[Finding, int]]


class _Row(NamedTuple):
    """One node. Its numbers point into the drawing's tables, and -1 means none."""

    name: str
    graph: int
    target: int
    flags: int
    seq: int | None
    labels: int
    site: int
    ownerLabels: int
    ownerSite: int
    home: int
    words: int
    donor: int
    finding: int


class Drawing:
    """Nodes are drawn with the name and the metadata that they end up with."""

    def __init__(self, graphs: Sequence[Graph], findings: NodeFindings) -> None:
        self._graphs = graphs
        self.nodes = [node for graph in graphs for node in in_order(graph)]
        self._backward = {node for graph in graphs for node in backward_nodes(graph)}
        self._index = {node: index for index, node in enumerate(self.nodes)}
        self._targets, self._words = Table(""), Table("")
        self._labels = Table(b"{}")
        self._sites = Table(("", "", 0))
        self._classes: dict[str, str] = {}
        numbers = {graph: number for number, graph in enumerate(graphs)}
        # The copies of a node in the partitioned graphs show its finding, but do not count.
        self._own_findings = Counter(
            findings.get((n.graph.id, n.name), (None, -1))[1] for n in self.nodes
        )
        rows = [self._row(node, numbers[node.graph], findings) for node in self.nodes]
        self._columns: dict[str, Sequence[Any]] = dict(
            zip(_Row._fields, zip(*rows, strict=True), strict=True)
        )
        self._columns["inputs"] = self._inputs()

    def _row(self, node: Node, graph: int, findings: NodeFindings) -> _Row:
        judged = node if (node.graph.id, node.name) in findings else node.unchanged_source
        finding, group = findings.get((judged.graph.id, judged.name), (None, -1))
        final, owner = node.final, node_facts.true_owner(node)
        return _Row(
            name=node_facts.names(node)[0],
            graph=graph,
            target=self._targets.number(final.get("target", "")),
            flags=self._flags(node),
            seq=node.traced.get("seq_nr"),
            labels=self._labels_of(final),
            site=self._site_of(final),
            ownerLabels=-1 if owner is None else self._labels_of(owner),
            ownerSite=-1 if owner is None else self._site_of(owner),
            home=self._site_of(node_facts.home(node, owner, finding)),
            words=self._words.number(node_facts.search_words(node)),
            donor=self._index.get(donor, -1) if (donor := node.donor) else -1,
            finding=group,
        )

    def _flags(self, node: Node) -> int:
        traced = node.traced
        return (
            FLAGS["backward"] * (node in self._backward)
            | FLAGS["dead"] * node.is_dead
            | FLAGS["edge"] * (traced.get("op") in ("placeholder", "output"))
            | FLAGS["accumulation"] * (traced.get("role") == "accumulation")
            | FLAGS["erased"] * node_facts.is_erased(node)
        )

    def _labels_of(self, place: Located) -> int:
        return (
            self._labels.number(_encode(users_labels(place["custom"]))) if "custom" in place else 0
        )

    def _site_of(self, place: Located) -> int:
        module = place.get("module", "")
        if "module_class" in place:
            self._classes[module] = place["module_class"]
        return self._sites.number((module, place.get("file", ""), place.get("line", 0)))

    def fingerprint(self) -> bytes:
        """The same for two ranks' graphs that differ in nothing but their raw numbers."""
        columns = [column for name, column in self._columns.items() if name != "seq"]
        tables = [
            table.values() for table in (self._targets, self._labels, self._sites, self._words)
        ]
        return hashlib.sha256(msgspec.json.encode([columns, tables])).digest()

    def _inputs(self) -> list[list[int]]:
        """As distances back, which compress far better than positions."""
        return [
            [index - self._index[other] for other in node.inputs]
            for index, node in enumerate(self.nodes)
        ]

    def _stories(self, blobs: Blobs, progress: Progress) -> list[int]:
        numbers = []
        for start in range(0, len(self.nodes), STORIES_PER_BLOB):
            progress.show(f"drawing {self._graphs[0].id}", 100 * start // len(self.nodes))
            nodes = self.nodes[start : start + STORIES_PER_BLOB]
            numbers.append(blobs.add([linked_story(node) for node in nodes]))
        return numbers

    def _files(self) -> list[tuple[str, str, list[tuple[int, str]]]]:
        """Each file's path, its short path and the lines of it that the log holds."""
        sources: dict[str, list[tuple[int, str]]] = {
            file: [] for _, file, _ in self._sites.values() if file
        }
        for (file, line), text in sorted(self._graphs[0].compile.sources.items()):
            if file in sources:
                sources[file].append((line, text))
        return [(file, wording.short_path(file), lines) for file, lines in sources.items()]

    def pack(self, blobs: Blobs, progress: Progress) -> dict[str, Any]:
        """Adds the nodes and their stories to `blobs`, and returns what the overview
        needs to know.
        """
        labels = [json.loads(text) for text in self._labels.values()]
        data = {
            "columns": self._columns,
            "paths": [graph.path for graph in self._graphs],
            "targets": self._targets.values(),
            "words": self._words.values(),
            "labels": [
                [(k, json.dumps(v, ensure_ascii=False)) for k, v in custom.items()]
                for custom in labels
            ],
            "sites": self._sites.values(),
            "classes": list(self._classes.items()),
            "files": self._files(),
            "earlierNames": [
                (name, i)
                for i, node in enumerate(self.nodes)
                for name in node_facts.names(node)[1:]
            ],
            "stories": self._stories(blobs, progress),
        }
        flags = self._columns["flags"]
        return {
            "blob": blobs.add(data),
            "ids": [graph.id for graph in self._graphs],
            "nodes": sum(not each & (FLAGS["dead"] | FLAGS["edge"]) for each in flags),
            "backward": sum(each & FLAGS["backward"] for each in flags),
            "findings": [
                (group, count) for group, count in self._own_findings.items() if group >= 0
            ],
        }
