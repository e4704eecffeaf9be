"""What a rule is, and the facts about a node that the rules share."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from graphlog.analysis.check.findings import Severity
from graphlog.format.events import Event, Place, verdict_of
from graphlog.format.labels import expected_labels, users_labels
from graphlog.logs.model import Node

REPAIR = "Run with GRAPHLOG_REPAIR=1"
_SIZE_ARITHMETIC = re.compile(r"operator\.(?!getitem)|math\.|(?:aten|torch)\.(?:\w+\.)*sym_")


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity  # the highest that it reports
    title: str
    why: str
    remedy: str

    def remedy_for(self, graph: str) -> str:
        whole_step = graph.startswith("make_fx")
        return (
            self.remedy.replace(REPAIR, f"{REPAIR} or call graphlog.repair()")
            if whole_step
            else self.remedy
        )

    def page(self) -> str:
        return (
            f"**What happened.** {self.title}.\n\n**Why.** {self.why}\n\n**What you can do.** "
            f"{self.remedy}"
        )


RULES: dict[str, Rule] = {}


def declare(id: str, severity: Severity, title: str, why: str, remedy: str) -> Rule:
    RULES[id] = Rule(id, severity, title, " ".join(why.split()), " ".join(remedy.split()))
    return RULES[id]


def is_size_arithmetic(event: Event) -> bool:
    return bool(_SIZE_ARITHMETIC.match(event.get("target", "")))


class Subject:
    """The node that a rule looks at: the attribution that it has, and the one that it
    should have.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.traced = traced = node.traced
        self.created: Event = node.created or {}
        self.verdict = verdict_of(node.verdict) if node.verdict else None
        self.repaired = traced["event"] == "meta.repaired"
        # make_fx traces arithmetic on sizes wherever it is first needed, so its role says nothing
        # about its owner.
        self.is_size = not node.verdict and not self.repaired and is_size_arithmetic(traced)
        self.role = None if self.is_size else traced.get("role")
        self.owner: Place | None = None if self.is_size else traced.get("owner")
        self.actual = self.expected = users_labels(traced.get("custom"))
        self.module_is_wrong = self.line_is_wrong = False
        if self.owner is not None:
            self._compare(self.owner)
        if foreign := traced.get("foreign_labels"):
            own = self.owner.get("custom", {}) if self.owner else {}
            self.expected = {
                key: value
                for key, value in self.expected.items()
                if key in own or key not in foreign
            }
        self.labels_are_wrong = self.actual != self.expected

    def _compare(self, owner: Place) -> None:
        traced, copy = self.traced, self.node.verdict or {}
        kept = traced.get("kept", [])
        in_function = copy.get("in_function", False)
        if in_function:
            kept = [*kept, *copy.get("custom", ())]
        self.expected = expected_labels(
            traced.get("custom"), owner.get("custom"), traced.get("written"), kept
        )
        if "written" in traced:
            self.owner = owner | {"custom": owner.get("custom", {}) | traced["written"]}
        if in_function or self.role in (None, "inner_backward"):
            return  # only the labels of such a node are judged
        module = traced.get("module")
        if module is None and self.verdict == "copied":
            # PyTorch may record no module where we know one. The donor is then right if it is in
            # the owner's module.
            donor = self.node.donor
            module = (donor.created if donor and donor.created else owner).get("module")
        elif module is None and (self.role == "recompute" or self._needs_no_module):
            module = owner.get("module")
        self.module_is_wrong = module != owner.get("module")
        if "line" in owner and "line" in traced and not self.repaired:
            self.line_is_wrong = (traced["line"], traced.get("file")) != (
                owner["line"],
                owner.get("file"),
            )

    @property
    def _needs_no_module(self) -> bool:
        """A copy step can pass on only the modules that the forward has, and plain make_fx gives it
        none.

        Where nothing suggests a copy step, the owner's module is still reported as missing: repair
        can supply it.
        """
        node, graph = self.node, self.node.graph
        if node.was_relabelled or (not node.created and not node.verdict):
            return True
        if not self.is_final_state or graph.has_modules:
            return False
        has_numbers = self.created.get("source") in ("grad_fn", "replay_node")
        return (
            has_numbers
            or "origin_node" in self.created
            or bool(self.actual)
            or graph.was_relabelled
        )

    @property
    def is_final_state(self) -> bool:
        """Whether the log shows what the node ended up with, so that there is no need to say what a
        copy would do.
        """
        root = self.node.graph.root_graph
        return self.node.was_relabelled or (
            not self.verdict and root is not None and root.was_reread
        )

    @property
    def ends_up_right(self) -> bool:
        has_right_place = self.owner is not None and not self.is_misattributed
        return self.is_final_state and (has_right_place or self.node.was_relabelled)

    @property
    def is_whole_step(self) -> bool:
        """Whether no copy step ran on it.

        In a joint graph, a missing verdict only means that the log is partial.
        """
        return not self.verdict and self.node.graph.is_whole_step

    @property
    def is_misattributed(self) -> bool:
        return self.labels_are_wrong or self.module_is_wrong

    @property
    def severity_of_a_missed_copy(self) -> Severity:
        """It is only a warning if the node got the right labels in some other way."""
        return "error" if self.is_misattributed or not self.expected else "warning"


Judgement = tuple[Severity, str] | None
NodeRule = Callable[[Subject], Judgement]
NODE_RULES: list[tuple[Rule, NodeRule]] = []


def node_rule(
    id: str, severity: Severity, title: str, why: str, remedy: str
) -> Callable[[NodeRule], NodeRule]:
    """Declares a rule about one node.

    Rules are tried in the order declared, and the first finding is kept.
    """

    def register(judge: NodeRule) -> NodeRule:
        NODE_RULES.append((declare(id, severity, title, why, remedy), judge))
        return judge

    return register
