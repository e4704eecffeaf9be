"""Within which graph a node is listed, on which side of the page, and where."""

from __future__ import annotations

from graphlog.logs.model import Graph, Node


def root_of(graph: Graph) -> str:
    """The id of the graph within which this one is drawn."""
    parent = graph.compile.graphs.get((graph.started or {}).get("parent_graph", ""))
    return (
        root_of(parent) if parent and graph.purpose == "dynamo_subgraph" else graph.root or graph.id
    )


def _anchors(node: Node) -> list[Node]:
    """For a node that a pass made, the nodes of its graph that it replaced or else reads."""
    replaced = [parent for parent in node.parents if parent.graph is node.graph]
    return replaced or node.inputs


def in_order(graph: Graph) -> list[Node]:
    """The log does not say where a pass put a new node, so it is listed after the last of its
    anchors.
    """
    places: dict[Node, int] = {}
    for place, node in enumerate(graph.nodes.values()):
        is_new = not node.created and (
            node.traced["event"] == "node.added" or node.other("node.inserted")
        )
        anchors = [places[other] for other in _anchors(node) if other in places] if is_new else []
        places[node] = max(anchors, default=place)
    return sorted(places, key=places.__getitem__)


def backward_nodes(graph: Graph) -> set[Node]:
    """The nodes to list on the backward side.

    A graph that is all forward or all backward has only one side.
    """
    nodes: set[Node] = set()
    if graph.purpose in ("forward", "backward", "compiled_autograd"):
        return nodes
    for node in graph.nodes.values():
        is_tangent = node.traced.get("op") == "placeholder" and node.name.startswith("tangents_")
        if (
            node.is_backward
            or is_tangent
            or (not (node.created or node.verdict) and not nodes.isdisjoint(_anchors(node)))
        ):
            nodes.add(node)
    return nodes
