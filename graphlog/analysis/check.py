"""Runs the rules over a log, one unit at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from graphlog.analysis.coverage import Coverage
from graphlog.analysis.files import LogError
from graphlog.analysis.findings import Finding, finding
from graphlog.analysis.model import Graph, Node, Process, Unit, units
from graphlog.analysis.rules import NODE_RULES, RULES, Subject
from graphlog.analysis.rules.attribution import describe_leak
from graphlog.events import Event
from graphlog.notices import did_you_mean


class Check:
    """`coverage` is complete once `findings` has been read to its end."""

    def __init__(self, select: Collection[str] = (), ignore: Collection[str] = ()) -> None:
        for name in (*select, *ignore):
            if name not in RULES:
                raise LogError(f"unknown rule {name!r}.{did_you_mean(name, RULES)} `graphlog rules` lists them.")
        self.rules = set(select or RULES) - set(ignore)
        self.coverage = Coverage()

    def findings(self, events: Iterable[Event]) -> Iterator[Finding]:
        """At most one finding per node."""
        # A make_fx graph may be repaired or copied much later, which overrules what we think of it now.
        held: dict[tuple[Process, str, str], Finding] = {}
        for unit in units(events):
            self.coverage.add(unit)
            for graph in unit.graphs.values() if held else ():
                for name, node in graph.nodes.items():
                    if node.verdict or node.other("meta.repaired"):
                        held.pop((unit.process, graph.id, name), None)
            for found in self.of_unit(unit):
                graph_now = unit.graphs.get(found["graph"])
                root = unit.graphs.get(graph_now.root or "") if graph_now else None
                if root and root.purpose == "make_fx" and found["node"] and "pass" not in found:
                    held[unit.process, found["graph"], found["node"]] = found
                else:
                    yield found
        yield from held.values()

    def of_unit(self, unit: Unit) -> Iterator[Finding]:
        for graph in unit.graphs.values():
            if graph.purpose == "pattern":
                continue
            harmed = False
            for node in graph.nodes.values():
                if found := self.of_node(unit, node):
                    harmed |= found["rule"] == "false-accumulation"
                    yield found
            yield from self._leaks(unit, graph, harmed)

    def of_node(self, unit: Unit, node: Node) -> Finding | None:
        now = node.now
        if not (node.graph.root or now["event"] == "meta.repaired" or node.other("state.leaked")):
            return None  # a trace that PyTorch threw away or only read from
        if now.get("purpose") == "pattern" or now.get("op") in ("placeholder", "output"):
            return None
        if node.verdict and node.verdict.get("dead"):
            return None  # PyTorch removes it straight after the copy step
        self.coverage.nodes += 1
        if "role" not in now and not node.others and now.get("tag") != "is_backward":
            return None
        subject = Subject(unit, node)
        self.coverage.unknown_owners += subject.role == "backward" and subject.owner is None
        for rule, judge in NODE_RULES:
            if judgement := judge(subject):
                wanted = rule.id in self.rules
                return finding(rule.id, *judgement, unit, node.graph, node, subject.owner) if wanted else None
        return None

    def _leaks(self, unit: Unit, graph: Graph, harmed: bool) -> Iterator[Finding]:
        if graph.leaks and "leaked-state" in self.rules:
            causes = "; ".join(describe_leak(leak["what"], leak.get("left_by")) for leak in graph.leaks)
            message = f"state leaked into {graph.id}: {causes}"
            yield finding("leaked-state", "error" if harmed else "warning", message, unit, graph, None, None)
