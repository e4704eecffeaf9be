"""On which side of the page a node is listed, and where."""

from __future__ import annotations

from graphlog.analysis.model import Graph, Node, Unit

_BACKWARD_ROLES = ("backward", "accumulation", "recompute")


def is_traced(node: Node) -> bool:
    return bool(node.made or node.verdict or node.others)


def _anchors(unit: Unit, node: Node) -> list[Node]:
    """For a node that a pass made, the nodes of its graph that it replaced or else reads."""
    replaced = [parent for parent in unit.parents(node) if parent.graph is node.graph]
    return replaced or [other for name in node.now.get("inputs", ()) if (other := unit.node(node.graph.id, name))]


def in_order(unit: Unit, graph: Graph) -> list[Node]:
    """The log does not say where a pass put a new node, so that goes after its last anchor."""
    places: dict[Node, int] = {}
    for place, node in enumerate(graph.nodes.values()):
        is_new = not is_traced(node) and node.now["event"] == "node.added"
        anchors = [places[other] for other in _anchors(unit, node) if other in places] if is_new else []
        places[node] = max(anchors, default=place)
    return sorted(places, key=places.__getitem__)


def backward_nodes(unit: Unit, graph: Graph) -> set[Node]:
    """By the evidence, whatever PyTorch's tag says. A graph that is all backward has no sides."""
    nodes: set[Node] = set()
    if graph.purpose in ("forward", "backward", "compiled_autograd"):
        return nodes
    for node in graph.nodes.values():
        now = node.now
        if (
            now.get("role") in _BACKWARD_ROLES
            or (node.verdict or now).get("tag") == "is_backward"
            or (now.get("op") == "placeholder" and node.name.startswith("tangents_"))
            or (not is_traced(node) and not nodes.isdisjoint(_anchors(unit, node)))
        ):
            nodes.add(node)
    return nodes
