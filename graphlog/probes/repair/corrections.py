"""Corrects the metadata of nodes. It changes only what the evidence proves wrong."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from graphlog.format.events import Event
from graphlog.format.graph_purposes import is_pattern
from graphlog.format.labels import expected_labels, is_users, same, users_labels
from graphlog.probes.ownership import rereading
from graphlog.probes.ownership.rewrites import with_foreign_labels
from graphlog.probes.repair import cache_keys
from graphlog.probes.tracing import followed, graphs
from graphlog.probes.tracing.evidence import Evidence, Owner
from graphlog.probes.tracing.followed import FollowedModule
from graphlog.probes.tracing.places import node_fields, place_of
from graphlog.probes.tracing.state import GraphState
from graphlog.recording import dispatcher, spans
from graphlog.runtime.stderr import warn


def repair_joint(joint: Any, donors: dict[int, Any]) -> None:
    if not is_pattern(graphs.of_graph(joint.graph).purpose):
        cache_keys.note_repaired_compile()
        _repair(list(graphs.with_subgraphs(joint)), donors)


def repair_inference(fx_graph: Any, root: Any) -> None:
    """For a graph without a backward, on which PyTorch runs no copy step.

    `root` holds its subgraphs.
    """
    cache_keys.note_repaired_compile()
    _repair([("", fx_graph), *(each for each in graphs.with_subgraphs(root) if each[0])], {})


def repair_followed(module: FollowedModule) -> None:
    """For a make_fx graph that has just been traced or read again."""
    module.root.repairs += _repair(module.live_graphs(), {})
    for part in module.parts:
        part.read_again()  # the log has these changes already


def repair_whole_step(graph_module: Any) -> list[Event]:
    """Also returns the changes that were made to the graph while repair was on."""
    graph_state = graphs.known(graph_module.graph)
    if graph_state is None or graph_state.purpose == "untraced":
        warn(
            "repair() changed nothing: trace the graph under graphlog.repairing(), and pass "
            "it, not a copy"
        )
        return []
    module = followed.modules.get(weakref.ref(graph_module.graph))
    if module and (events := rereading.read_again(module, "repair")):
        dispatcher.emit(events, spans.current.span)
    changes, graph_state.repairs = (
        graph_state.repairs + _repair(list(graphs.with_subgraphs(graph_module)), {}),
        [],
    )
    for part in module.parts if module else ():
        part.read_again()
    return changes


def _repair(parts: list[tuple[str, Any]], donors: dict[int, Any]) -> list[Event]:
    """`parts` are a graph and then its subgraphs, each with its path."""
    root = graphs.of_graph(parts[0][1])
    # All are found before any is made, because a forward node that is corrected may have been a
    # donor.
    found = [(path, *each) for path, graph in parts for each in _wrong_nodes(graph, donors, root)]
    events = []
    for path, node, changes, evidence in found:
        before = place_of(node.meta)
        node.meta.update(changes)
        if node.meta.get("custom") == {}:
            del node.meta["custom"]
        event = node_fields(node, graphs.of_graph(node.graph).fields) | evidence
        event |= {
            "event": "meta.repaired",
            "joint": root.id,
            "subgraph": path,
            "fields": list(changes),
        }
        events.append(event | {"before": before, "after": place_of(node.meta)})
    if events:
        dispatcher.emit(events, spans.current.span)
    return events


def _wrong_nodes(
    graph: Any, donors: dict[int, Any], root: GraphState
) -> Iterator[tuple[Any, dict[str, Any], Event]]:
    """Each with the entries that its `meta` should have, and the evidence for them."""
    known = graphs.of_graph(graph)
    for node in graph.nodes if known.evidence or known.forward_owners else ():
        meta, changes = node.meta, {}
        if evidence := known.evidence.get(node.name):
            if evidence.role != "accumulation":
                donor = donors.get(meta.get("seq_nr")) if "fwd_nn_module_stack" in meta else None
                changes = _corrections(meta, evidence, donor, root)
            elif meta.get("custom"):
                foreign = (
                    with_foreign_labels(evidence, meta["custom"]) if donors else evidence
                ).foreign
                changes = _relabelled(
                    meta,
                    {k: v for k, v in users_labels(meta["custom"]).items() if k not in foreign},
                )
            if changes:
                yield node, changes, evidence.fields
        elif (owner := known.forward_owners.pop(node.name, None)) and (
            changes := _relabelled(meta, owner.labels)
        ):
            yield node, changes, {"owner": owner.place}


def _relabelled(
    meta: dict[str, Any], labels: dict[Any, Any], has: dict[Any, Any] | None = None
) -> dict[str, Any]:
    """The change that gives a node these labels of the user's.

    It is empty if the node `has` them.
    """
    current = users_labels(meta.get("custom") if has is None else has)
    if labels.keys() == current.keys() and all(
        same(value, current[key]) for key, value in labels.items()
    ):
        return {}
    return {
        "custom": {
            key: value for key, value in (meta.get("custom") or {}).items() if not is_users(key)
        }
        | labels
    }


def _corrections(
    meta: dict[str, Any], evidence: Evidence, donor: Any, root: GraphState
) -> dict[str, Any]:
    owner = evidence.owner
    if owner is None:
        return {}
    # A Function's forward() may label its first op in order to label its backward. PyTorch honours
    # that.
    copied_from_inside = (
        donor is not None
        and graphs.of_graph(donor.graph).first_in_function.get(donor.name) is owner
    )
    donated = (donor is not None and donor.meta.get("custom")) or {}
    # The node holds deep copies of the donor's values, and only the originals can be told from
    # other objects.
    has = {key: donated.get(key, value) for key, value in (meta.get("custom") or {}).items()}
    kept = [key for key in has if key not in donated or key in evidence.kept or copied_from_inside]
    kept = [key for key in kept if key not in evidence.foreign]
    changes = _relabelled(meta, expected_labels(has, owner.labels, evidence.written, kept), has)
    if (
        copied_from_inside
        or evidence.role == "inner_backward"
        or (evidence.role == "recompute" and meta.get("nn_module_stack"))
    ):
        return changes

    # If a copy step has run and PyTorch gave the forward no modules, the backward is right to have
    # none.
    was_copied = root.purpose == "joint" or root.has_own_copy_step
    has_modules = owner.module_stack_from != "graphlog" or not owner.module_stack or not was_copied
    if has_modules and _paths(meta.get("fwd_nn_module_stack")) != _paths(owner.module_stack):
        changes["fwd_nn_module_stack"] = _module_stack(owner)
    if evidence.role == "backward" and _names(meta.get("fwd_source_fn_stack")) != _names(
        owner.source_fn_stack
    ):
        changes["fwd_source_fn_stack"] = owner.source_fn_stack and list(owner.source_fn_stack)
    return changes


def _module_stack(owner: Owner) -> dict[str, Any]:
    """In the form that a forward node has.

    A tracer's own stack holds classes, where a node has their names.
    """
    stack = dict(owner.module_stack or {})
    for key, (path, kind) in stack.items():
        if owner.module_stack_from != "node" and isinstance(kind, type):
            stack[key] = (path, f"{kind.__module__}.{kind.__qualname__}")
    return stack


def _paths(module_stack: Any) -> list[str]:
    return [entry[0] for entry in (module_stack or {}).values()]


def _names(source_fn_stack: Any) -> list[str]:
    return [entry[0] for entry in source_fn_stack or ()]
