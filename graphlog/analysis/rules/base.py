"""What a rule is, and the facts about a node that the rules share."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from graphlog.analysis.findings import Severity
from graphlog.analysis.model import Node, Unit
from graphlog.events import Event, Place, verdict_of
from graphlog.labels import rightful, users_labels

REPAIR = "Run with GRAPHLOG_REPAIR=1"
_SIZE_ARITHMETIC = re.compile(r"operator\.(?!getitem)|math\.|(?:aten|torch)\.(?:\w+\.)*sym_")


@dataclass(frozen=True)
class Rule:
    id: str
    severity: Severity  # at its worst
    title: str
    why: str
    remedy: str

    def remedy_for(self, graph: str) -> str:
        """The variable repairs joint graphs only."""
        whole_step = graph.startswith("make_fx")
        return self.remedy.replace(REPAIR, "Call graphlog.repair() on the graph") if whole_step else self.remedy

    def page(self) -> str:
        return f"**What happened.** {self.title}.\n\n**Why.** {self.why}\n\n**What you can do.** {self.remedy}"


RULES: dict[str, Rule] = {}


def declare(id: str, severity: Severity, title: str, why: str, remedy: str) -> Rule:
    RULES[id] = Rule(id, severity, title, " ".join(why.split()), " ".join(remedy.split()))
    return RULES[id]


class Subject:
    """A node under judgement: what it has, against what the evidence says that it should have."""

    def __init__(self, unit: Unit, node: Node) -> None:
        self.unit, self.node = unit, node
        self.now = now = node.now
        self.made: Event = node.made or {}
        self.verdict = verdict_of(node.verdict) if node.verdict else None
        self.repaired = now["event"] == "meta.repaired"
        # make_fx traces arithmetic on sizes wherever it is first needed, and silently removes what is not.
        is_size = not node.verdict and not self.repaired and _SIZE_ARITHMETIC.match(now.get("target", ""))
        self.role = None if is_size else now.get("role")
        self.owner: Place | None = now.get("owner")
        self.donor = unit.from_node(node.verdict) if node.verdict and self.verdict == "copied" else None
        self.has = self.wants = users_labels(now.get("custom"))
        self.module_is_wrong = self.line_is_wrong = False
        if self.owner is not None:
            self._compare(self.owner)
        self.labels_are_wrong = self.has != self.wants

    def _compare(self, owner: Place) -> None:
        now, copy = self.now, self.node.verdict or {}
        kept = now.get("kept", [])
        in_function = copy.get("in_function", False)
        if in_function:
            kept = [*kept, *copy.get("custom", ())]
        self.wants = rightful(now.get("custom"), owner.get("custom"), now.get("written"), kept)
        if "written" in now:
            self.owner = owner | {"custom": owner.get("custom", {}) | now["written"]}
        if in_function:
            return
        module = now.get("module")
        if module is None and self.verdict == "copied":
            # PyTorch may know no modules where we do. The donor is then still right if it sits in the owner's.
            module = (self.donor.made or {}).get("module") if self.donor and self.donor.made else owner.get("module")
        elif module is None and self.role == "recompute":
            module = owner.get("module")
        self.module_is_wrong = module != owner.get("module")
        if "line" in owner and "line" in now and not self.repaired:
            self.line_is_wrong = (now["line"], now.get("file")) != (owner["line"], owner.get("file"))

    @property
    def is_whole_step(self) -> bool:
        """No copy step ran on it. In a joint graph, a missing verdict only means that the log is not whole."""
        root = self.unit.graphs.get(self.node.graph.root or "")
        return not self.verdict and root is not None and root.purpose == "make_fx"

    @property
    def is_misattributed(self) -> bool:
        return self.labels_are_wrong or self.module_is_wrong

    @property
    def severity_of_a_missed_copy(self) -> Severity:
        """A node that the copy missed is only doubtful if it has come by its right labels some other way."""
        return "error" if self.is_misattributed or not self.wants else "warning"


Judgement = tuple[Severity, str] | None
NodeRule = Callable[[Subject], Judgement]
NODE_RULES: list[tuple[Rule, NodeRule]] = []


def node_rule(id: str, severity: Severity, title: str, why: str, remedy: str) -> Callable[[NodeRule], NodeRule]:
    """Declares a rule about one node. Rules are tried in the order declared, and the first that speaks wins."""

    def register(judge: NodeRule) -> NodeRule:
        NODE_RULES.append((declare(id, severity, title, why, remedy), judge))
        return judge

    return register
