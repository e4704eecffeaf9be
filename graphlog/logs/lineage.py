"""Follows a node from graph to graph: back to the node that was first traced, and on to its
kernels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphlog.format.events import Event

if TYPE_CHECKING:
    from graphlog.logs.model import Node


def creation_by_pass(node: Node) -> Event | None:
    return next(
        (event for event in node.changes if event["event"] in ("node.added", "node.copied")), None
    )


def kernels(node: Node) -> list[str]:
    return list(
        dict.fromkeys(event["kernel"] for event in node.changes if event["event"] == "node.lowered")
    )


def ancestors(node: Node, limit: int = 12) -> list[Node]:
    """Nearest first, following the first parent of each."""
    chain = [node]
    while len(chain) <= limit and (parents := chain[-1].parents) and parents[0] not in chain:
        chain.append(parents[0])
    return chain[1:]


def descendants(node: Node, limit: int = 200) -> list[Node]:
    """The nodes that do its work later on, nearest first."""
    compile = node.graph.compile
    found, queue = {node}, [node]
    for each in queue:
        successors = compile.successors.get(each, [])
        final = each.final
        if (into := final.get("into")) and (
            replacement := compile.node(into.get("graph"), into.get("node"))
        ):
            # A no-op is replaced with its own input, which does none of its work.
            is_new = (creation_by_pass(replacement) or {}).get("pass") == final["pass"]
            successors = (
                [*successors, replacement]
                if is_new or final["event"] == "node.merged"
                else successors
            )
        for successor in successors:
            if successor not in found and len(found) <= limit:
                found.add(successor)
                queue.append(successor)
    return queue[1:]
