"""Reads a followed graph again, and returns an event for each node that is no longer as the log has
it.
"""

from __future__ import annotations

from collections import Counter
from typing import cast

from graphlog.format.attributions import changed_aspects
from graphlog.format.events import Event, Relative
from graphlog.format.labels import same
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.ownership.rewrites import Rewrites
from graphlog.probes.tracing.followed import Difference, FollowedGraph, FollowedModule, NodeRecord
from graphlog.probes.tracing.places import node_fields, place_of


def read_again(module: FollowedModule, reason: str) -> list[Event]:
    differences = [(part, each) for part in module.parts for each in part.read_again()]
    # The partitioner takes it apart, and the `passes` artifact follows that.
    if module.root.purpose == "joint":
        differences = [
            (part, Difference(old, new)) for part, (old, new, *_) in differences if old and new
        ]
    _follow_renames(differences)
    _update_evidence(module, differences)
    events = []
    for part, difference in differences:
        if event := _event(part, difference):
            events.append(event | {"joint": module.root.id, "subgraph": sanitize_text(part.path)})
    if module.root.purpose == "make_fx" and (events or not module.was_reread):
        counts = dict(Counter(event["event"] for event in events))
        events.append(
            module.root.fields | {"event": "graph.reread", "reason": reason, "counts": counts}
        )
    module.was_reread = True
    return events


def _follow_renames(differences: list[tuple[FollowedGraph, Difference]]) -> None:
    for part, (old, new, *_) in differences:
        if old and new and old.name != new.name:
            if evidence := part.state.evidence.get(old.name):
                part.state.evidence[new.name] = evidence
            if owner := part.state.forward_owners.get(old.name):
                part.state.forward_owners[new.name] = owner


def _update_evidence(
    module: FollowedModule, differences: list[tuple[FollowedGraph, Difference]]
) -> None:
    rewrites = None
    for part, (old, new, _, replaced) in differences:
        stands_for = old or replaced
        evidence = part.state.evidence.get(stands_for.name) if stands_for else None
        if evidence and new and not (old and same(old.custom, new.custom)):
            rewrites = rewrites or Rewrites(module)
            part.state.evidence[new.name] = rewrites.updated(evidence, new)


def _event(part: FollowedGraph, difference: Difference) -> Event | None:
    old, new, inputs, replaced = difference
    if new is None:
        assert old
        return part.state.fields | {
            "event": "node.removed",
            "node": old.name,
            "op": old.op,
            "target": old.target,
        }
    event = node_fields(new, part.state.fields)
    if inputs is not None:
        event["inputs"] = inputs
    if old is None:
        event["event"] = "node.inserted"
        if replaced:
            named = {"graph": part.state.id, "node": replaced.name, "target": replaced.target}
            event["replaced"] = [cast(Relative, named | place_of(replaced.meta_as_read))]
    else:
        event |= _changes(old, new, event)
        if not event["fields"]:
            return None
    return event | _evidence(part, new, event)


def _changes(old: NodeRecord, new: NodeRecord, now: Event) -> Event:
    before = place_of(old.meta_as_read)
    fields = changed_aspects(before, now)
    changes: Event = {"event": "node.updated", "fields": fields, "before": before}
    if old.name != new.name:
        fields.append("name")
        changes["old_name"] = old.name
    fields += ["target"] * (old.target != new.target) + ["inputs"] * ("inputs" in now)
    return changes


def _evidence(part: FollowedGraph, node: NodeRecord, event: Event) -> Event:
    """The event may be read far from the trace, so it has all that is needed to judge the node."""
    if owner := part.state.forward_owners.get(node.name):
        return {"owner": owner.place}
    if (evidence := part.state.evidence.get(node.name)) is None:
        return {}
    if evidence.owner and "custom" in event and type(node.custom) is dict:
        return evidence.fields | {
            "owner": evidence.owner.with_current_values(node.custom, event["custom"]).place
        }
    return evidence.fields
