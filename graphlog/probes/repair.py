"""Repair: the one place where graphlog changes a graph. It changes only what the evidence proves wrong."""

from __future__ import annotations

from typing import Any

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.labels import is_users, rightful, same, users_labels
from graphlog.notices import warn
from graphlog.probes import cache_keys, graphs
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.places import about, place_of


def repair_joint(joint: Any, donors: dict[int, Any]) -> None:
    if graphs.of_graph(joint.graph).purpose != "pattern":
        cache_keys.note_repaired_compile()
        _repair(joint, donors)


def repair_whole_step(graph_module: Any) -> list[Event]:
    traced = graphs.known.get(id(graph_module.graph))
    if traced is None or traced.purpose == "untraced":
        warn("repair() changed nothing: trace the graph under graphlog.repairing(), and pass it, not a copy")
        return []
    return _repair(graph_module, {})


def _repair(graph_module: Any, donors: dict[int, Any]) -> list[Event]:
    root = graphs.of_graph(graph_module.graph)
    events = []
    for path, graph in graphs.with_subgraphs(graph_module):
        traced = graphs.of_graph(graph)
        for node in graph.nodes if traced.evidence else ():
            evidence = traced.evidence.get(node.name)
            if evidence is None or evidence.role not in ("backward", "recompute"):
                continue
            donor = donors.get(node.meta.get("seq_nr")) if "fwd_nn_module_stack" in node.meta else None
            if not (changes := _corrections(node.meta, evidence, donor, root)):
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


def _corrections(meta: dict[str, Any], evidence: Evidence, donor: Any, root: graphs.Traced) -> dict[str, Any]:
    owner = evidence.owner
    if owner is None:
        return {}
    changes: dict[str, Any] = {}
    # A Function's forward() may label its first op in order to label its backward. PyTorch honours that.
    copied_from_inside = donor is not None and graphs.of_graph(donor.graph).inside.get(donor.name) is owner
    donated = (donor is not None and donor.meta.get("custom")) or {}
    # The node holds deep copies of the donor's values, and only the originals can be told from other objects.
    has = {key: donated.get(key, value) for key, value in (meta.get("custom") or {}).items()}
    kept = [key for key in has if key not in donated or key in evidence.kept or copied_from_inside]
    labels, mine = rightful(has, owner.custom, evidence.written, kept), users_labels(has)
    if labels.keys() != mine.keys() or not all(same(value, mine[key]) for key, value in labels.items()):
        changes["custom"] = {key: value for key, value in meta.get("custom", {}).items() if not is_users(key)} | labels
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
