"""Whether all nodes of each graph are in the log, with the evidence to judge them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphlog.format.attributions import COMPUTING
from graphlog.logs.model import Compile, Graph, Node


class TracedGraph(NamedTuple):
    """A joint, make_fx, inference or export graph, together with its subgraphs."""

    id: str
    is_complete: bool
    has_nodes: bool
    # It has backward nodes, and no probe said which forward code any of them belongs to.
    lacks_owners: bool


def traced_graphs(compile: Compile) -> Iterator[TracedGraph]:
    copy_sizes = {event["joint"]: event["node_count"] for event in compile.events("copy.started")}
    members: dict[str, list[Graph]] = {}
    for graph in compile.graphs.values():
        if graph.root or graph.purpose in ("joint", "make_fx"):
            members.setdefault(graph.root or graph.id, []).append(graph)
    for root, graphs in members.items():
        outermost = compile.graphs.get(root, graphs[0])
        finished = outermost.finished or {}
        if "error" in finished or any(graph.is_pattern for graph in graphs):
            continue
        nodes = [node for graph in graphs for node in graph.nodes.values()]
        has_nodes = any(node.traced.get("op") in COMPUTING for node in nodes)
        verdicts = sum(node.verdict is not None for node in nodes)
        if verdicts or root in copy_sizes or (outermost.purpose == "joint" and outermost.started):
            yield TracedGraph(
                root, verdicts == copy_sizes.get(root), has_nodes, _lacks_owners(nodes)
            )
        elif outermost.started or finished:
            created = sum(node.created is not None for node in outermost.nodes.values())
            # Export and others add nodes after the trace has ended, so there can be more than it
            # counted.
            yield TracedGraph(
                root,
                bool(finished) and created >= finished["node_count"],
                has_nodes,
                _lacks_owners(nodes),
            )


def _lacks_owners(nodes: list[Node]) -> bool:
    events = [
        event
        for node in nodes
        if not node.is_dead
        and (event := node.verdict or node.created)
        # A graph that is compiled while a compiled backward runs is not a trace of that backward.
        and (node.verdict or "role" in event or event.get("grad_fn") != "CompiledFunctionBackward")
    ]
    if any("role" in event for event in events):
        return False
    return any(
        e.get("op") in COMPUTING and ("grad_fn" in e or e.get("tag") == "is_backward")
        for e in events
    )
