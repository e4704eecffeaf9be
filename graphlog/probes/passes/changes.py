"""Compares a real graph with its snapshot, returns an event for each difference, and updates the
snapshot.
"""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

from graphlog.format.attributions import ASPECTS, COMPUTING, aspect, changed_aspects, missing
from graphlog.format.events import Event, Place, Relative
from graphlog.probes.passes import snapshots, sources
from graphlog.probes.passes.snapshots import GraphSnapshot, NodeOrigin, NodeSnapshot, fingerprint
from graphlog.probes.passes.sources import Sources
from graphlog.probes.torch_api import REGENERATED, is_write_back
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import input_names, node_fields, target_name

MAX_REPLACED = 32
WRITE_BACK = "input_write_back"


class Comparison:
    """`context` has the fields that name the pass, and `earlier` are the graphs that the pass began
    with.
    """

    def __init__(self, graph: Any, context: Event, earlier: Sequence[Any]) -> None:
        self.graph, self.context, self.earlier = graph, context, earlier
        self.before = snapshots.of_graph(graph)
        self.now: dict[int, NodeSnapshot] = {}

    def events(self, purpose: str | None, path: str) -> list[Event]:
        before = self.before
        before.path = path or before.path
        events = self._first_look(purpose) if before.state is None else []
        new = []
        for node in self.graph.nodes:
            old = before.of(node)
            if old is None:
                if node.op in COMPUTING:
                    new.append(node)
            elif old.fingerprint == fingerprint(node):
                self.now[id(node)] = old
            else:
                self.now[id(node)] = self._snapshot(node)
                events += self._changed(old, self.now[id(node)])
        if new or len(self.now) != len(before.nodes):
            gone = {old: None for key, old in before.nodes.items() if key not in self.now}
            replaced = sources.replaced_by(new, before, gone)
            replacements = {old: node for node, olds in replaced.items() for old in olds}
            fused = sources.fused(before, gone, replacements)
            for old, node in fused.items():
                replaced[node][old] = None
            events += self._added(new, replaced)
            events += (self._erased(old, replacements.get(old), fused.get(old)) for old in gone)
        before.nodes, before.origins, before.successors, before.inputs_before = (
            self.now,
            {},
            {},
            None,
        )
        return events

    def _event(self, name: str, node: NodeSnapshot | NodeOrigin) -> Event:
        return self.before.event(name, node, self.context)

    def _snapshot(self, node: Any) -> NodeSnapshot:
        assert self.before.state
        return NodeSnapshot(node, self.before.state.id)

    def _first_look(self, purpose: str | None) -> list[Event]:
        original, self.before.deep_copy_of = self.before.deep_copy_of, None
        state = graphs.known(self.graph)
        if original and self.context["compile_stage"] != "user" and not state:
            self._continue_from(original)
            return []
        if state is None or (purpose and state.purpose == "untraced"):
            evidence = state.evidence if state else {}
            state = graphs.register(self.graph, graphs.new_state(purpose or "untraced"))
            state.evidence = evidence
        self.before.state = state
        return list(self._since_tracing())

    def _continue_from(self, original: GraphSnapshot) -> None:
        """PyTorch hands a deep copy of the backward to Inductor.

        To the user, it is the same graph.
        """
        before = self.before
        before.state, before.path = original.state, original.path
        for node in self.graph.nodes:
            if (origin := before.origin(node)) and origin.copy_of:
                snapshot = before.nodes[id(node)] = copy.copy(origin.copy_of)
                snapshot.node, snapshot.fingerprint = weakref.ref(node), ()

    def _since_tracing(self) -> Iterator[Event]:
        """Takes snapshots of the traced nodes, and reports only what the `annotation` artifact
        could not.
        """
        before = self.before
        assert before.state
        evidence, written_back = before.state.evidence, {}
        traced = [
            (node, origin)
            for node in self.graph.nodes
            if (origin := before.origin(node)) and origin.was_traced
        ]
        for node, origin in traced if before.state.purpose in ("joint", "inference") else ():
            if is_write_back(origin.target) and origin.name not in evidence:
                written_back.update(sources.written_back(node, before))
        traced_from = (origin.traced_from() for _, origin in traced if origin.traced_from)
        yield from filter(None, map(self._unlogged_copy, dict.fromkeys(traced_from)))
        for node, origin in traced:
            now = before.nodes[id(node)] = self._snapshot(node)
            if now.name != origin.name:
                renamed: Event = {"fields": ["name"], "old_name": origin.name, "before": now.place}
                yield self._event("meta.changed", now) | renamed
            if node in written_back:
                yield from self._lost(now, written_back[node], WRITE_BACK)
            elif (
                origin.traced_from and origin.name not in evidence and REGENERATED not in node.meta
            ):
                source = origin.traced_from()
                yield from self._lost(
                    now,
                    None if source is None else snapshots.as_logged(source),
                    self.context["pass"],
                )
        for origin in (*before.erased_early, *before.origins.values()):
            if origin.was_traced and ((node := origin.node()) is None or node._erased):
                yield self._event("node.erased", origin) | {"reason": "removed"}
        before.erased_early = []

    def _lost(
        self, now: NodeSnapshot, source: NodeSnapshot | None, lost_by: str
    ) -> Iterator[Event]:
        if source and (lost := missing(now.place, [source.place])):
            now.expected, now.lost_by = source.place, lost_by
            yield self._event("meta.lost", now) | {
                "pass": lost_by,
                "replaced": [source.relative()],
                "lost": lost,
            }

    def _unlogged_copy(self, node: Any) -> Event | None:
        """run_decompositions traces a copy of the exported graph.

        This links a node of that copy to its original.
        """
        graph = snapshots.known.get(node.graph) if node is not None else None
        origin = graph.origin(node) if graph and not graph.state else None
        if origin is None or origin.copy_of is None:
            return None
        event = node_fields(node, graphs.of_graph(node.graph).fields | self.context)
        event |= {"event": "node.copied", "inputs": input_names(node)}
        return event | {"from_graph": origin.copy_of.graph, "from_node": origin.copy_of.name}

    def _changed(self, old: NodeSnapshot, now: NodeSnapshot) -> list[Event]:
        fields = changed_aspects(old.place, now.place)
        if old.expected and missing(now.place, [old.expected]):
            now.expected, now.lost_by = old.expected, old.lost_by
        event: Event = {"fields": fields, "before": old.place}
        if lost := missing(now.place, [old.place]):
            event["lost"] = lost
            now.expected, now.lost_by = now.expected or old.place, self.context["pass"]
        if fields and self.before.state and (evidence := self.before.state.evidence.get(old.name)):
            event.update(evidence.fields)
        if now.target != old.target:
            fields.append("target")
            event["old_target"] = old.target
        if now.name != old.name:
            fields.append("name")
            event["old_name"] = old.name
        return [self._event("meta.changed", now) | event] if fields else []

    def _added(self, new: list[Any], replaced: dict[Any, Sources]) -> Iterator[Event]:
        self.now.update({id(node): self._snapshot(node) for node in new})
        originals = {
            node: original for node in new if (original := self._original_of(node, replaced[node]))
        }
        indirect = sources.replaced_indirectly(
            [node for node in new if node not in originals], replaced
        )
        for node in new:
            now, original = self.now[id(node)], originals.get(node)
            event = self._event("node.copied" if original else "node.added", now) | {
                "inputs": input_names(node)
            }
            if original:
                event["from_graph"], event["from_node"] = original.graph, original.name
                now.expected, now.lost_by = original.expected, original.lost_by
                if replaced[node] or any(
                    aspect(now.place, a) != aspect(original.place, a) for a in ASPECTS
                ):
                    event |= self._stands_for(
                        now, [other.relative() for other in replaced[node] or [original]]
                    )
            else:
                if (origin := self.before.origin(node)) and origin.made_by:
                    event["made_by"] = origin.made_by
                if replaced[node]:
                    event |= self._stands_for(
                        now, [other.relative_as_expected() for other in replaced[node]]
                    )
                elif indirect[node]:
                    event |= self._stands_for(
                        now, [_without_lost_by(other) for other in indirect[node]]
                    )
                elif lost := self._lacks_what_neighbours_have(node, now):
                    event["lost"] = lost
            yield event

    def _original_of(self, node: Any, replaced: Sources) -> NodeSnapshot | None:
        """The node of which a new node is a copy, a retrace, or a version rebuilt by hand."""
        origin = self.before.origin(node)
        original = origin.copy_of if origin else None
        if (
            not original
            and origin
            and origin.traced_from
            and (source := origin.traced_from()) is not None
        ):
            original = snapshots.as_logged(source)
        if not original and not replaced and not self.before.nodes:
            original = self._originals.of(node)
        return original

    @cached_property
    def _originals(self) -> sources.Originals:
        return sources.Originals([graph for graph in self.earlier if graph is not self.graph])

    def _stands_for(self, now: NodeSnapshot, replaced: list[Relative]) -> Event:
        fields: Event = {"replaced": replaced[:MAX_REPLACED]}
        if len(replaced) > MAX_REPLACED:
            fields["replaced_count"] = len(replaced)
        if lost := missing(now.place, replaced):
            fields["lost"] = lost
            first = next(other for other in replaced if missing(now.place, [other]))
            now.expected = cast(
                Place, {key: value for key, value in first.items() if key in Place.__annotations__}
            )
            now.lost_by = first.get("lost_by", self.context["pass"])
        return fields

    def _lacks_what_neighbours_have(self, node: Any, now: NodeSnapshot) -> list[str]:
        """For a new node that stands for no other."""
        around = [
            found for other in (*node._input_nodes, *node.users) if (found := self.before.of(other))
        ]
        if not self.before.nodes:  # the whole graph is new
            if node.op == "call_module" or node.target is operator.getitem:
                # A call to one of its parts stands for many ops, so it rightly has no attribution.
                return []
            around = [
                each for graph in self.earlier for each in snapshots.of_graph(graph).nodes.values()
            ]
        return [
            a
            for a in ASPECTS
            if not aspect(now.place, a) and any(aspect(each.place, a) for each in around)
        ]

    def _erased(self, old: NodeSnapshot, replacement: Any, fused_into: Any) -> Event:
        reference, was_its_input = self.before.successors.get(old, (None, False))
        successor = reference() if reference else None
        if successor is None or successor._erased:
            successor = replacement
        event = self._event("node.erased", old)
        event["reason"] = (
            "replaced" if successor is not None else "removed" if fused_into is None else "fused"
        )
        if (successor := successor or fused_into) is not None:
            now = self.now.get(id(successor))
            event["into"] = (
                now.relative()
                if now
                else {"node": successor.name, "target": target_name(successor.target)}
            )
            if now and now.target == old.target and self.before.of(successor) and not was_its_input:
                event["event"] = "node.merged"
                del event["reason"]
        return event


def _without_lost_by(snapshot: NodeSnapshot) -> Relative:
    relative = snapshot.relative_as_expected()
    relative.pop("lost_by", None)
    return relative
