"""Dynamo renames its nodes after it has made them, makes some without its tracer, and removes the
unused ones.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from graphlog.format.events import Event
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import input_names, node_fields
from graphlog.probes.tracing.state import GraphState
from graphlog.recording import dispatcher, spans


def read_again(graph_module: Any) -> None:
    """Logs how the graph that Dynamo hands to the backend differs from the nodes that
    were logged.
    """
    for _, fx_graph in graphs.with_subgraphs(graph_module):
        if (graph := graphs.known(fx_graph)) and graph.logged:
            logged, graph.logged = graph.logged, None
            dispatcher.emit(list(_changes(graph, fx_graph, logged)), spans.current.span)


def _changes(
    graph: GraphState, fx_graph: Any, logged: dict[weakref.ref[Any], Event]
) -> Iterator[Event]:
    name_now: dict[str, str] = {}
    for node in fx_graph.nodes:
        inputs = input_names(node)
        if (created := logged.pop(weakref.ref(node), None)) is None:
            yield node_fields(node, graph.fields) | {"event": "node.inserted", "inputs": inputs}
            continue
        name_now[created["node"]] = node.name
        has_same_inputs = [name_now.get(name, name) for name in created["inputs"]] == inputs
        if created["node"] != node.name or not has_same_inputs:
            event = node_fields(node, graph.fields)
            event |= {
                "event": "node.updated",
                "fields": [] if has_same_inputs else ["inputs"],
                "inputs": inputs,
            }
            if created["node"] != node.name:
                event["fields"].append("name")
                event["old_name"] = created["node"]
            yield event
    for gone in logged.values():
        yield graph.fields | {
            "event": "node.removed",
            "node": gone["node"],
            "op": gone["op"],
            "target": gone["target"],
        }
