"""Finds the forward nodes whose labels are not those of the code that made them.

Most have the right ones.
"""

from __future__ import annotations

from typing import Any

from torch.fx import traceback as fx_traceback

from graphlog.format.labels import same, users_labels
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.evidence import Owner
from graphlog.probes.tracing.state import GraphState, InterpretedNode, state


def note_annotate(labels: dict[Any, Any]) -> None:
    """Called before annotate() writes `labels`.

    While an Interpreter runs a node, the dict that annotate() writes into is that node's own
    `custom`, and it puts back only a copy. The next run of the graph then gives those labels to all
    the code that the node calls.
    """
    context = fx_traceback.current_meta
    sources = context.get("from_node")
    if sources and (graph := state.graphs.get(sources[0].graph_id)):
        _, written = graph.annotated.setdefault(
            sources[0].name, (users_labels(context.get("custom")), set())
        )
        written.update(labels)


def leaked_labels(graph: GraphState, node: Any) -> dict[Any, Any]:
    """The keys that annotate() has left in `node`, each with the value that the node had, or `...`
    if it had none.
    """
    own, written = graph.annotated.get(node.name, ({}, set()))
    has = users_labels(node.meta.get("custom"))
    return {
        key: own.get(key, ...)
        for key in written
        if key in has and not same(has[key], own.get(key, ...))
    }


def without_leaks(custom: Any, interpreted: InterpretedNode) -> dict[Any, Any]:
    """The labels that would be in force if none had leaked into the node that is being
    interpreted.
    """
    set_here = {
        key
        for block in state.annotate_blocks
        if block.within is interpreted
        for key in block.labels
    }
    labels = users_labels(custom) | {
        key: own for key, own in (interpreted.leaked or {}).items() if key not in set_here
    }
    return {key: value for key, value in labels.items() if value is not ...}


def owner_of_view(replayed: Any) -> Owner:
    """The code that made a view which functionalization is making again."""
    return graphs.of_graph(replayed.graph).forward_owners.get(replayed.name) or Owner.of_meta(
        replayed.meta
    )


def has_other_labels(node: Any, owner: Owner) -> bool:
    labels = users_labels(node.meta.get("custom"))
    return labels.keys() != owner.labels.keys() or not all(
        same(labels[key], owner.labels[key]) for key in labels
    )


def lost_in_retrace(node: Any, original: Any) -> bool:
    """Whether `node`, traced while `original` ran, lacks one of its labels."""
    theirs = original.meta.get("custom")
    return (
        type(theirs) is dict
        and not users_labels(theirs).keys() <= users_labels(node.meta.get("custom")).keys()
    )
