"""A node's story, with the other nodes that it names, which the page turns into links."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphlog.analysis.why import lines_of
from graphlog.logs import lineage
from graphlog.logs.model import Node
from graphlog.reporters.html.node_facts import names

_MAX_NAMED = 16  # a story cuts its lists of nodes before this


def linked_story(node: Node) -> tuple[Any, list[tuple[str, str]]]:
    """The lines, and each named node as its name and its graph's id.

    Only nodes that the log relates to this one count, because a name such as `to` or `view` is also
    a plain word.
    """
    lines = lines_of(node)
    text = " ".join(line[1] for line in lines)
    related = dict.fromkeys(
        other for other in _related(node, " read by " in text) if other and other is not node
    )
    return lines, [
        (name, other.graph.id) for other in related for name in names(other) if name in text
    ]


def _related(node: Node, has_readers: bool) -> Iterator[Node | None]:
    compile = node.graph.compile
    yield from node.parents
    if has_readers:
        yield from node.graph.readers.get(node, ())
    yield from compile.copy_targets.get(node, ())[:_MAX_NAMED]
    for event in (node.verdict or {}, *node.others, *node.changes):
        if "from_node" in event:
            yield compile.from_node(event)
        for other in (event.get("into", {}), *event.get("replaced", ())):
            yield compile.node(other.get("graph"), other.get("node"))
    if node.graph.root and "seq_nr" in node.traced:
        yield from compile.possible_donors(node.graph.root, node.traced["seq_nr"])[:_MAX_NAMED]
    if compile.has_passes:
        yield from lineage.ancestors(node)
        yield from lineage.descendants(node)
