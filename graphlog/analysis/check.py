"""Runs the rules over a log, one unit at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from graphlog.analysis.coverage import Coverage
from graphlog.analysis.files import LogError
from graphlog.analysis.findings import Finding, finding
from graphlog.analysis.model import Graph, Node, Process, Unit, units
from graphlog.analysis.rules import NODE_RULES, RULES, Subject, passes
from graphlog.analysis.rules.attribution import describe_leak
from graphlog.attributions import sources_of
from graphlog.events import Event
from graphlog.notices import did_you_mean

_REMEMBERED = 50_000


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
        # Passes go on with a backward or an exported graph in a later unit.
        told: dict[tuple[Process, str, str], None] = {}
        for unit in units(events):
            self.coverage.add(unit)
            for graph in unit.graphs.values() if held else ():
                for name, node in graph.nodes.items():
                    if node.verdict or node.other("meta.repaired") or _is_settled_by_a_pass(node):
                        held.pop((unit.process, graph.id, name), None)
            for found in self.of_unit(unit):
                graph_now = unit.graphs.get(found["graph"])
                root = unit.graphs.get(graph_now.root or "") if graph_now else None
                key = (unit.process, found["graph"], found["node"])
                if "pass" not in found:
                    if root and root.purpose == "make_fx" and found["node"]:
                        held[key] = found
                    else:
                        yield found
                elif key not in told and (key not in held or held[key]["severity"] == "note"):
                    held.pop(key, None)
                    told[key] = None
                    if len(told) > 2 * _REMEMBERED:
                        told = dict.fromkeys(list(told)[_REMEMBERED:])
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
        """What went wrong first, unless that is by design or a pass has put it right."""
        if not node.changes:
            return self._as_traced(unit, node)
        found = self._as_traced(unit, node) if node.made or node.verdict or node.others else None
        if found and not node.verdict and _is_settled_by_a_pass(node):
            found = None
        if found is None or found["severity"] == "note":
            return self._after_passes(unit, node) or found
        return found

    def _after_passes(self, unit: Unit, node: Node) -> Finding | None:
        self.coverage.nodes += not (node.graph.root and (node.made or node.verdict))
        verdict = passes.judge(node)
        if verdict is None or verdict.rule.id not in self.rules:
            return None
        found = finding(verdict.rule.id, verdict.severity, verdict.message, unit, node.graph, node, verdict.owner)
        last = node.last
        found |= {"pass": verdict.culprit, "target": last["target"], "custom": last.get("custom", {})}
        found["module"] = last.get("module", "")
        lined = next((source for source in sources_of(verdict.event) if "line" in source), None)
        if lined and "line" not in (verdict.owner or ()):  # it stands for several lines, and the first is shown
            found |= {"file": lined.get("file", ""), "line": lined["line"]}
            found["text"] = unit.sources.get((found["file"], found["line"]), "")
        return found

    def _as_traced(self, unit: Unit, node: Node) -> Finding | None:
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


def _is_settled_by_a_pass(node: Node) -> bool:
    """A user's own forward-to-backward copy takes the place of the one that make_fx does not run."""
    return any(map(passes.is_users_copy, node.changes))
