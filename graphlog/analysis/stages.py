"""How many nodes carry each label, at the end of each stage of a compile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphlog.format.attributions import COMPUTING, count_labels
from graphlog.format.events import Event
from graphlog.logs.model import Compile, Graph

_PARTITIONS = ("forward", "backward")


@dataclass
class Stage:
    name: str
    graph: str
    total: int  # computing nodes, those of subgraphs included
    # Nodes by the user's label key and by the JSON text of its value.
    labelled: dict[str, dict[str, int]]
    ended: int  # the `ts` of the event that ends it


def _stage_name(event: Event) -> str:
    """`post_grad (backward)`, or the name of a user's own pass."""
    name = event.get("pass", "user") if event["compile_stage"] == "user" else event["compile_stage"]
    return f"{name} ({event['purpose']})" if event.get("purpose") in _PARTITIONS else name


def label_coverage(compile: Compile) -> list[Stage]:
    """In the order of the pipeline. Without `passes` the stages are the traced graphs."""
    counted = {(e["graph"], e["compile_stage"]) for e in compile.events("stage.reached")}
    exported = any(stage in ("export", "run_decompositions") for _, stage in counted)
    stages = []
    for event in compile.context:
        if event["event"] == "stage.reached":
            name = _stage_name(event)
            stages.append(
                Stage(name, event["graph"], event["node_count"], event["labelled"], event["ts"])
            )
        elif event["event"] == "graph.finished" and "error" not in event:
            graph = compile.graphs[event["graph"]]
            is_counted = (graph.id, graph.purpose) in counted or (
                exported and graph.purpose in ("export", "inference")
            )
            if not is_counted and (graph.root == graph.id or graph.purpose == "dynamo"):
                stages.append(_as_traced(graph, _members(compile, graph), event["ts"]))
    return stages


def _members(compile: Compile, root: Graph) -> Iterable[Graph]:
    if root.root:
        return [graph for graph in compile.graphs.values() if graph.root == root.id]
    members = {root.id: root}
    for graph in compile.graphs.values():
        if (
            graph.purpose == "dynamo_subgraph"
            and (graph.started or {}).get("parent_graph") in members
        ):
            members[graph.id] = graph
    return members.values()


def _as_traced(root: Graph, graphs: Iterable[Graph], ended: int) -> Stage:
    nodes = (node for graph in graphs for node in graph.nodes.values() if node.was_traced)
    events = [
        node.traced for node in nodes if node.traced.get("op") in COMPUTING and not node.is_dead
    ]
    return Stage(
        root.purpose,
        root.id,
        len(events),
        count_labels(event.get("custom") for event in events),
        ended,
    )
