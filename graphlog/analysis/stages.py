"""How many nodes carry each label, at the end of each stage of a compile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphlog.analysis.model import COMPUTING, Graph, Unit
from graphlog.attributions import count_labels
from graphlog.events import Event

_HALVES = ("forward", "backward")


@dataclass
class Stage:
    name: str
    graph: str
    total: int  # computing nodes, those of subgraphs included
    labelled: dict[str, dict[str, int]]  # nodes by the user's label key and by the JSON text of its value


def stage_name(event: Event) -> str:
    """`post_grad (backward)`, or the name of a user's own pass."""
    name = event.get("pass", "user") if event["compile_stage"] == "user" else event["compile_stage"]
    return f"{name} ({event['purpose']})" if event.get("purpose") in _HALVES else name


def label_coverage(unit: Unit) -> list[Stage]:
    """In the order of the pipeline. Without `passes` the stages are the traced graphs."""
    counted = {(e["graph"], e["compile_stage"]) for e in unit.context if e["event"] == "stage.reached"}
    exported = any(stage in ("export", "run_decompositions") for _, stage in counted)
    stages = []
    for event in unit.context:
        if event["event"] == "stage.reached":
            stages.append(Stage(stage_name(event), event["graph"], event["node_count"], event["labelled"]))
        elif event["event"] == "graph.finished" and "error" not in event:
            graph = unit.graphs[event["graph"]]
            twice = (graph.id, graph.purpose) in counted or (exported and graph.purpose in ("export", "inference"))
            if not twice and (graph.root == graph.id or graph.purpose == "dynamo"):
                stages.append(_as_traced(graph, _members(unit, graph)))
    return stages


def _members(unit: Unit, root: Graph) -> Iterable[Graph]:
    if root.root:
        return [graph for graph in unit.graphs.values() if graph.root == root.id]
    held = {root.id: root}
    for graph in unit.graphs.values():
        if graph.purpose == "dynamo_subgraph" and (graph.started or {}).get("parent_graph") in held:
            held[graph.id] = graph
    return held.values()


def _as_traced(root: Graph, graphs: Iterable[Graph]) -> Stage:
    nodes = (node for graph in graphs for node in graph.nodes.values() if node.made or node.verdict)
    events = [node.now for node in nodes if node.now.get("op") in COMPUTING and not (node.verdict or {}).get("dead")]
    return Stage(root.purpose, root.id, len(events), count_labels(event.get("custom") for event in events))
