"""Compares a real graph with its shadow, says what differs, and brings the shadow up to date."""

from __future__ import annotations

import copy
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

from graphlog.attributions import ASPECTS, aspect, missing
from graphlog.events import Event, Place, Relative
from graphlog.probes import graphs
from graphlog.probes.graphs import Traced
from graphlog.probes.passes import shadows, sources
from graphlog.probes.passes.shadows import COMPUTING, Record, fingerprint
from graphlog.probes.places import about, target_name

MAX_REPLACED = 32
WRITE_BACK = "input_write_back"


class Comparison:
    """`context` names the pass, and `earlier` are the graphs that it began with."""

    def __init__(self, graph: Any, context: Event, earlier: Sequence[Any]) -> None:
        self.graph, self.context, self.earlier = graph, context, earlier
        self.shadow = shadows.of_graph(graph)
        self.records: dict[int, Record] = {}

    def events(self, purpose: str | None, path: str) -> list[Event]:
        shadow = self.shadow
        shadow.path = path or shadow.path
        events = self._adopt(purpose) if shadow.traced is None else []
        known, records, new = shadow.records, self.records, []
        for node in self.graph.nodes:
            record = known.get(key := id(node))
            if record is None or record.node() is not node:
                if node.op in COMPUTING:
                    new.append(node)
            elif record.print == fingerprint(node):
                records[key] = record
            else:
                records[key] = self._changed(node, record, events)
        if new or len(records) != len(known):
            gone = {record: None for key, record in known.items() if key not in records}
            direct = sources.replaced_by(new, shadow, gone)
            heirs = {record: node for node, replaced in direct.items() for record in replaced}
            fused = sources.fused(shadow, gone, heirs)
            for record, node in fused.items():
                direct[node][record] = None
            events += self._added(new, direct)
            events += self._erased(gone, heirs, fused)
        shadow.records, shadow.births, shadow.successors, shadow.wiring = records, {}, {}, None
        return events

    def _event(self, name: str, record: Record | shadows.Birth) -> Event:
        return self.shadow.event(name, record, self.context)

    def _record(self, node: Any) -> Record:
        assert self.shadow.traced
        return Record(node, self.shadow.traced.id)

    def _adopt(self, purpose: str | None) -> list[Event]:
        """The first look at a graph."""
        shadow = self.shadow
        twin, shadow.twin = shadow.twin, None
        if twin and self.context["compile_stage"] != "user" and id(self.graph) not in graphs.known:
            self._continue(twin)
            return []
        traced = graphs.known.get(id(self.graph))
        if traced is None or (purpose and traced.purpose == "untraced"):
            evidence = traced.evidence if traced else {}
            traced = graphs.register(self.graph, Traced(purpose or "untraced"))
            traced.evidence = evidence
        shadow.traced = traced
        return list(self._as_traced())

    def _continue(self, twin: shadows.Shadow) -> None:
        """PyTorch hands a deep copy of the backward to Inductor. To the user it is the same graph."""
        shadow = self.shadow
        shadow.traced, shadow.path = twin.traced, twin.path
        for node in self.graph.nodes:
            if (birth := shadow.birth(node)) and birth.copy_of:
                record = shadow.records[id(node)] = copy.copy(birth.copy_of)
                record.node, record.print = weakref.ref(node), ()

    def _as_traced(self) -> Iterator[Event]:
        """Takes traced nodes as they are now, and tells only what the `annotation` artifact could not."""
        shadow = self.shadow
        assert shadow.traced
        evidence, written = shadow.traced.evidence, {}
        traced = [(node, birth) for node in self.graph.nodes if (birth := shadow.birth(node)) and birth.traced]
        for node, birth in traced if shadow.traced.purpose in ("joint", "inference") else ():
            if sources.is_write(birth.target) and birth.name not in evidence:
                written.update(sources.written_back(node, shadow))
        origins = (birth.origin() for _, birth in traced if birth.origin)
        yield from filter(None, map(self._link, dict.fromkeys(origins)))
        for node, birth in traced:
            record = shadow.records[id(node)] = self._record(node)
            if record.name != birth.name:
                renamed: Event = {"fields": ["name"], "old_name": birth.name, "before": record.place}
                yield self._event("meta.changed", record) | renamed
            origin = birth.origin() if birth.origin and birth.name not in evidence else None
            source = written.get(node) or (shadows.in_log(origin) if origin is not None else None)
            is_replayed = "is_functional_regenerated" in node.meta and node not in written  # so not the origin's
            if source and not is_replayed and (lost := missing(record.place, [source.place])):
                event = self._event("meta.lost", record) | {"replaced": [source.relative()], "lost": lost}
                if node in written:
                    event["pass"] = WRITE_BACK
                record.due, record.lost_by = source.place, event["pass"]
                yield event
        for birth in (*shadow.stillborn, *shadow.births.values()):
            if birth.traced and ((node := birth.node()) is None or node._erased):
                yield self._event("node.erased", birth) | {"reason": "removed"}
        shadow.stillborn = []

    def _link(self, origin: Any) -> Event | None:
        """run_decompositions traces a copy of the exported graph, of which the log would know only the names."""
        theirs = shadows.known.get(origin.graph) if origin is not None else None
        birth = theirs.birth(origin) if theirs and not theirs.traced else None
        if birth is None or birth.copy_of is None:
            return None
        event = about(origin, "node.copied", graphs.of_graph(origin.graph).fields | self.context)
        event["inputs"] = [each.name for each in origin._input_nodes]
        return event | {"from_graph": birth.copy_of.graph, "from_node": birth.copy_of.name}

    def _changed(self, node: Any, old: Record, events: list[Event]) -> Record:
        record = self._record(node)
        fields = [name for name in ASPECTS if (aspect(record.place, name) or None) != (aspect(old.place, name) or None)]
        if old.due and missing(record.place, [old.due]):
            record.due, record.lost_by = old.due, old.lost_by
        event: Event = {"fields": fields, "before": old.place}
        if lost := missing(record.place, [old.place]):
            event["lost"] = lost
            record.due, record.lost_by = record.due or old.place, self.context["pass"]
        if fields and self.shadow.traced and (evidence := self.shadow.traced.evidence.get(old.name)):
            event.update(evidence.fields)
        if record.target != old.target:
            fields.append("target")
            event["old_target"] = old.target
        if record.name != old.name:
            fields.append("name")
            event["old_name"] = old.name
        if fields:
            events.append(self._event("meta.changed", record) | event)
        return record

    def _added(self, new: list[Any], direct: dict[Any, sources.Sources]) -> Iterator[Event]:
        shadow = self.shadow
        self.records.update({id(node): self._record(node) for node in new})
        others = [graph for graph in self.earlier if graph is not self.graph]
        rebuilt_from = None
        originals = {}
        for node in new:
            birth = shadow.birth(node)
            original = birth.copy_of if birth else None
            if not original and birth and birth.origin and (origin := birth.origin()) is not None:
                original = shadows.in_log(origin)
            if not original and not direct[node] and not shadow.records and others:
                rebuilt_from = rebuilt_from or sources.Originals(others)
                original = rebuilt_from.of(node)
            if original:
                originals[node] = original
        fed = sources.fed_by([node for node in new if node not in originals], direct)
        for node in new:
            record, original = self.records[id(node)], originals.get(node)
            event = self._event("node.copied" if original else "node.added", record)
            event["inputs"] = [each.name for each in node._input_nodes]
            if original:
                event["from_graph"], event["from_node"] = original.graph, original.name
                record.due, record.lost_by = original.due, original.lost_by
                if direct[node] or any(aspect(record.place, a) != aspect(original.place, a) for a in ASPECTS):
                    self._judge(record, event, [other.relative() for other in direct[node] or [original]])
            else:
                if (birth := shadow.birth(node)) and birth.made_by:
                    event["made_by"] = birth.made_by
                if direct[node]:
                    self._judge(record, event, [other.as_due() for other in direct[node]])
                elif fed[node]:
                    self._judge(record, event, [_without_blame(other.as_due()) for other in fed[node]])
                elif lost := self._bare(node, record):
                    event["lost"] = lost
            yield event

    def _judge(self, record: Record, event: Event, replaced: list[Relative]) -> None:
        event["replaced"] = replaced[:MAX_REPLACED]
        if len(replaced) > MAX_REPLACED:
            event["replaced_count"] = len(replaced)
        if lost := missing(record.place, replaced):
            event["lost"] = lost
            first = next(other for other in replaced if missing(record.place, [other]))
            record.due = cast(Place, {key: value for key, value in first.items() if key in Place.__annotations__})
            record.lost_by = first.get("lost_by", self.context["pass"])

    def _bare(self, node: Any, record: Record) -> list[str]:
        """For a node that stands for no other: what it has none of, although the nodes around it have."""
        around = [found for other in (*node._input_nodes, *node.users) if (found := self.shadow.record(other))]
        if not self.shadow.records:  # a new graph, in which a call to one of its parts stands for no one op
            if node.op == "call_module" or node.target is operator.getitem:
                return []
            around = [r for graph in self.earlier for r in shadows.of_graph(graph).records.values()]
        return [n for n in ASPECTS if not aspect(record.place, n) and any(aspect(r.place, n) for r in around)]

    def _erased(self, gone: sources.Sources, heirs: dict[Record, Any], fused: dict[Record, Any]) -> Iterator[Event]:
        for record in gone:
            successor, is_input = self.shadow.successors.get(record, (None, False))
            heir = successor() if successor else None
            if heir is None or heir._erased:
                heir = heirs.get(record)
            event = self._event("node.erased", record)
            event["reason"] = "replaced" if heir is not None else "fused" if record in fused else "removed"
            if (heir := heir or fused.get(record)) is not None:
                now = self.records.get(id(heir))
                event["into"] = now.relative() if now else {"node": heir.name, "target": target_name(heir.target)}
                if now and now.target == record.target and self.shadow.record(heir) and not is_input:
                    event["event"] = "node.merged"
                    del event["reason"]
            yield event


def _without_blame(relative: Relative) -> Relative:
    relative.pop("lost_by", None)
    return relative
