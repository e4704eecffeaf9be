"""Runs the rules over a log, one compile at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from graphlog.analysis import wording
from graphlog.analysis.check.findings import SEVERITIES, Finding, finding
from graphlog.analysis.check.rules import NODE_RULES, RULES, Subject, passes, rewrites
from graphlog.analysis.check.rules.attribution import describe_leak
from graphlog.analysis.check.rules.caches import STALE_CACHE, describe_stale_code
from graphlog.analysis.coverage import Coverage
from graphlog.format.attributions import sources_of
from graphlog.logs.model import Compile, Graph, Node
from graphlog.logs.run import Run
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean

_ABOUT_LABELS = (passes.WRONG_COPY.id, passes.SWAPPED.id)


class Check:
    """The counts are right once `findings` has been read to its end."""

    def __init__(self, select: Collection[str] = (), ignore: Collection[str] = ()) -> None:
        for name in (*select, *ignore):
            if name not in RULES:
                raise GraphlogError(
                    f"unknown rule {name!r}.{did_you_mean(name, RULES)} `graphlog "
                    "rules` lists them."
                )
        self.rules = set(select or RULES) - set(ignore)
        self.nodes = self.unknown_owners = 0

    def findings(self, run: Run) -> Iterator[Finding]:
        """At most one finding per node."""
        for compile in run.compiles():
            yield from self.of_compile(compile)

    def caveats(self, coverage: Coverage) -> list[str]:
        nodes = wording.plural(self.unknown_owners, "backward node")
        unknown = [f"the owner of {nodes} is unknown"] if self.unknown_owners else []
        return [*unknown, *coverage.caveats()]

    def of_compile(self, compile: Compile) -> Iterator[Finding]:
        for hit in compile.hits:
            if (stale := hit.other_labels) and STALE_CACHE.id in self.rules:
                graph = compile.graphs.get(stale.graph) or Graph(compile, "", "", None)
                node = graph.nodes.get(stale.node)
                message = describe_stale_code(stale, hit.run)
                owner = node.owner if node else None
                yield finding(STALE_CACHE.id, "error", message, graph, node, owner)
        for graph in compile.graphs.values():
            if graph.is_pattern:
                continue
            affected = False
            for node in graph.nodes.values():
                if found := self.of_node(node):
                    affected |= found["rule"] == "false-accumulation"
                    yield found
            yield from self._leaks(graph, affected)

    def of_node(self, node: Node) -> Finding | None:
        """The node's first problem, unless that is by design or a pass has corrected it."""
        if not node.changes:
            return self._as_traced(node)
        found = self._as_traced(node) if node.was_traced else None
        if node.was_relabelled or node.other("node.inserted"):
            return self._with_name_of_pass(node, found)
        if found and not node.verdict and _has_users_copy(node):
            found = None
        if found is None or found["severity"] == "note" or found["rule"] == "lost-in-retrace":
            return self._after_passes(node) or found
        return found

    def _with_name_of_pass(self, node: Node, found: Finding | None) -> Finding | None:
        """Both a watched pass and reading the graph again have logged the change.

        The latter knows what is allowed.
        """
        named = self._after_passes(node)
        is_wrong = found is not None and found["severity"] == "error"
        if named and (is_wrong or "role" not in node.traced or named["rule"] not in _ABOUT_LABELS):
            return min(
                filter(None, (named, found)), key=lambda each: SEVERITIES.index(each["severity"])
            )
        change = next(
            (event for event in reversed(node.changes) if event["event"] == "meta.changed"), None
        )
        return found | {"pass": change["pass"]} if found and change and is_wrong else found

    def _after_passes(self, node: Node) -> Finding | None:
        self.nodes += not (node.graph.root and (node.created or node.verdict))
        problem = passes.judge(node)
        if problem is None or problem.rule.id not in self.rules:
            return None
        found = finding(
            problem.rule.id, problem.severity, problem.message, node.graph, node, problem.owner
        )
        final = node.final
        found |= {
            "pass": problem.pass_name,
            "target": final["target"],
            "custom": final.get("custom", {}),
        }
        found["module"] = final.get("module", "")
        with_line = next((source for source in sources_of(problem.event) if "line" in source), None)
        # It stands for several lines, and the first is shown.
        if with_line and "line" not in (problem.owner or ()):
            found |= {"file": with_line.get("file", ""), "line": with_line["line"]}
            found["text"] = node.graph.compile.sources.get((found["file"], found["line"]), "")
        return found

    def _as_traced(self, node: Node) -> Finding | None:
        traced = node.traced
        if not (
            node.graph.root or traced["event"] == "meta.repaired" or node.other("state.leaked")
        ):
            return None  # a trace that PyTorch discarded or only inspected
        if node.graph.is_pattern or traced.get("op") in ("placeholder", "output"):
            return None
        if node.is_dead:
            return None  # PyTorch removes it straight after the copy step
        self.nodes += bool(node.created or node.verdict or traced["event"] == "node.inserted")
        if (
            "role" not in traced
            and "owner" not in traced
            and not node.others
            and not node.is_tagged_backward
        ):
            return None
        subject = Subject(node)
        if node.created or node.verdict:
            self.unknown_owners += subject.role == "backward" and subject.owner is None
        if node.others and (rewritten := rewrites.judge(subject)):
            rule, severity, message, owner = rewritten
            return (
                finding(rule.id, severity, message, node.graph, node, owner)
                if rule.id in self.rules
                else None
            )
        for rule, judge in NODE_RULES:
            if judgement := judge(subject):
                wanted = rule.id in self.rules
                return (
                    finding(rule.id, *judgement, node.graph, node, subject.owner)
                    if wanted
                    else None
                )
        return None

    def _leaks(self, graph: Graph, affected: bool) -> Iterator[Finding]:
        if graph.leaks and "leaked-state" in self.rules:
            causes = "; ".join(
                describe_leak(leak["what"], leak.get("left_by")) for leak in graph.leaks
            )
            message = f"state leaked into {graph.id}: {causes}"
            yield finding(
                "leaked-state", "error" if affected else "warning", message, graph, None, None
            )


def _has_users_copy(node: Node) -> bool:
    """A user's own forward-to-backward copy takes the place of the one that make_fx does
    not run.
    """
    return any(map(passes.is_users_copy, node.changes))
