"""Repair: the one place where graphlog changes a graph. It changes only what the evidence proves wrong."""

from __future__ import annotations

from typing import Any

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.labels import is_users, rightful, users_labels
from graphlog.notices import warn
from graphlog.probes import cache_keys, graphs
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.places import about, place_of
from graphlog.values import clean_labels


def repair_joint(joint: Any) -> None:
    if graphs.of_graph(joint.graph).purpose != "pattern":
        cache_keys.note_repaired_compile()
        _repair(joint)


def repair_whole_step(graph_module: Any) -> list[Event]:
    traced = graphs.known.get(graph_module.graph)
    if traced is None or traced.purpose == "untraced":
        warn("repair() changed nothing: trace the graph under graphlog.repairing(), and pass it, not a copy")
        return []
    return _repair(graph_module)


def _repair(graph_module: Any) -> list[Event]:
    every_graph = list(graphs.with_subgraphs(graph_module))
    root = graphs.of_graph(graph_module.graph)
    # A Function's forward() may label its first op in order to label its backward. PyTorch honours that.
    first_ops = {
        id(owner): node
        for _, graph in every_graph
        if (inside := graphs.of_graph(graph).inside)
        for node in graph.nodes
        if (owner := inside.get(node.name))
    }
    events = []
    for path, graph in every_graph:
        traced = graphs.of_graph(graph)
        for node in graph.nodes if traced.evidence else ():
            evidence = traced.evidence.get(node.name)
            if evidence is None or evidence.role not in ("backward", "recompute"):
                continue
            if not (changes := _corrections(node.meta, evidence, first_ops.get(id(evidence.owner)), root)):
                continue
            before = place_of(node.meta)
            node.meta.update(changes)
            if node.meta.get("custom") == {}:
                del node.meta["custom"]
            event = about(node, "meta.repaired", traced.fields) | evidence.fields
            event |= {"joint": root.id, "subgraph": path, "fields": list(changes)}
            events.append(event | {"before": before, "after": place_of(node.meta)})
    hub.emit(events, spans.current.span)
    return events


def _corrections(meta: dict[str, Any], evidence: Evidence, first_op: Any, root: graphs.Traced) -> dict[str, Any]:
    owner = evidence.owner
    if owner is None:
        return {}
    changes: dict[str, Any] = {}
    has = meta.get("custom") or {}
    copied_from_inside = (
        first_op is not None
        and "fwd_nn_module_stack" in meta
        and meta["fwd_nn_module_stack"] is first_op.meta.get("nn_module_stack")
    )
    kept = [*evidence.kept, *(first_op.meta.get("custom") or () if copied_from_inside else ())]
    labels = rightful(has, owner.custom, evidence.written, kept)
    if clean_labels(labels) != clean_labels(users_labels(has)):  # comparing the values could run tensor code
        changes["custom"] = {key: value for key, value in has.items() if not is_users(key)} | labels
    if copied_from_inside or (evidence.role == "recompute" and meta.get("nn_module_stack")):
        return changes

    # Where PyTorch gave a joint graph's forward no modules, a backward without them is not wrong.
    has_modules = owner.modules_from != "us" or not owner.module_stack or root.purpose != "joint"
    if has_modules and _paths(meta.get("fwd_nn_module_stack")) != _paths(owner.module_stack):
        changes["fwd_nn_module_stack"] = _module_stack(owner)
    if evidence.role == "backward" and _names(meta.get("fwd_source_fn_stack")) != _names(owner.source_fn_stack):
        changes["fwd_source_fn_stack"] = owner.source_fn_stack and list(owner.source_fn_stack)
    return changes


def _module_stack(owner: Owner) -> dict[str, Any]:
    """In the form that PyTorch gives a forward node: a tracer names the classes that Dynamo holds."""
    stack = dict(owner.module_stack or {})
    for key, (path, kind) in stack.items():
        if owner.modules_from != "node" and isinstance(kind, type):
            stack[key] = (path, f"{kind.__module__}.{kind.__qualname__}")
    return stack


def _paths(module_stack: Any) -> list[str]:
    return [entry[0] for entry in (module_stack or {}).values()]


def _names(source_fn_stack: Any) -> list[str]:
    return [entry[0] for entry in source_fn_stack or ()]
