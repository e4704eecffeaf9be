"""Each label's coverage from stage to stage, for the compiles that were recorded with
`passes` on.
"""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.stages import Stage, label_coverage
from graphlog.format.attributions import COMPUTING, sources_of
from graphlog.logs.model import Compile, Node
from graphlog.reporters.html.placement import root_of


class _Row(NamedTuple):
    name: str
    graph: str
    total: int
    values: tuple[tuple[str, int], ...]  # how many nodes have each value
    lost: int  # nodes that should have the label and lack it


class LabelCoverage:
    """Collects one chart for each label of each compile.

    Ranks with the same counts share a chart.
    """

    def __init__(self) -> None:
        self._ranks: dict[tuple[str, str | None, tuple[_Row, ...]], set[int]] = {}

    def add(self, compile: Compile) -> None:
        # A node whose later lines are missing would seem to have lost its labels.
        is_cut = compile.compile_id and not compile.events("compile.finished")
        if is_cut or not compile.events("stage.reached"):
            return
        stages = label_coverage(compile)
        keys = dict.fromkeys(key for stage in stages for key in stage.labelled)
        losses = [_losses(compile, stage) for stage in stages] if keys else []
        for key in keys:
            rows = tuple(
                _Row(
                    stage.name,
                    stage.graph,
                    stage.total,
                    tuple(sorted(stage.labelled.get(key, {}).items())),
                    lost[key],
                )
                for stage, lost in zip(stages, losses, strict=True)
            )
            self._ranks.setdefault((key, compile.compile_id, rows), set()).add(compile.process.rank)

    def data(self) -> list[dict[str, Any]]:
        return [
            {"key": key, "compile": compile_id, "rank": min(ranks), "on": wording.ranks(ranks)}
            | {"stages": [row._asdict() for row in rows]}
            for (key, compile_id, rows), ranks in self._ranks.items()
        ]


def _losses(compile: Compile, stage: Stage) -> Counter[str]:
    """By label key, the nodes that lack it at the end of the stage."""
    graphs = [graph for graph in compile.graphs.values() if root_of(graph) == stage.graph]
    return Counter(
        key
        for graph in graphs
        for node in graph.nodes.values()
        for key in _lost_keys(node, stage.ended)
    )


def _lost_keys(node: Node, time: int) -> set[str]:
    """The labels that its true owner has, or that a pass took from it, and that it lacked at that
    time.
    """
    changes = [event for event in node.changes if event["ts"] <= time]
    earlier = {event["event"] for event in node.others if event["ts"] <= time}
    if not (node.created or node.verdict or changes or earlier):
        return set()  # it was made later
    if "node.removed" in earlier or (node.verdict or {}).get("dead"):
        return set()
    state = changes[-1] if changes else node.traced
    if state["event"] in ("node.erased", "node.merged") or state.get("op") not in COMPUTING:
        return set()
    sources = [
        node.owner or {},
        *(source for event in changes if "lost" in event for source in sources_of(event)),
    ]
    return {key for source in sources for key in source.get("custom", ())} - state.get(
        "custom", {}
    ).keys()
