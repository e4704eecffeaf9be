"""The stories of the nodes that `why` found."""

from __future__ import annotations

from graphlog.analysis.why import Answer, lines_of
from graphlog.logs.model import Node
from graphlog.runtime.stderr import printable


def render(answer: Answer) -> str:
    blocks = [
        [_heading(node), *(f"  {topic:<12} {text}" for topic, text in lines_of(node))]
        for node in answer.nodes
    ]
    return "\n\n".join(
        "\n".join(map(printable, lines)) for lines in [*blocks, answer.remarks] if lines
    )


def _heading(node: Node) -> str:
    graph = node.graph
    where = [f"graph {graph.id}", graph.path and f"subgraph {graph.path}"]
    where.append(f"compile {graph.compile_id}" if graph.compile_id else "")
    return f"{node.name} = {node.traced.get('target', '?')}  ({', '.join(filter(None, where))})"
