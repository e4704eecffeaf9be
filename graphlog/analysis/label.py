"""The history of one label: where it was set, inherited, overwritten and dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.check.rules.passes import describe_pass
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.stages import label_coverage
from graphlog.format.attributions import COMPUTING, Located, sources_of, value_text
from graphlog.format.events import Event, verdict_of
from graphlog.format.labels import users_labels
from graphlog.logs.model import Compile, Node
from graphlog.logs.run import Run
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import did_you_mean

OUTCOMES = ("set", "inherited", "overwritten", "dropped")
_MAX_NAMES = 4
_MAX_KNOWN = 1000


class Step(NamedTuple):
    """One thing that happened to the label.

    Values are JSON text, and None where the node had none.
    """

    outcome: str
    by: str
    value: str | None
    old_value: str | None
    file: str
    line: int


@dataclass
class NodeCount:
    count: int = 0
    names: list[str] = field(default_factory=list)  # the first few
    text: str = ""


@dataclass
class StageCount:
    """A stage, summed over the graphs with one compile id."""

    total: int = 0
    values: Counter[str] = field(default_factory=Counter)


class History:
    """Without `value`, of all the values of `key`.

    It keeps counts by stage and by source line, not nodes.
    """

    def __init__(self, key: str, value: str | None, run: Run) -> None:
        self.key, self.value = key, value
        self.stages: dict[tuple[str, str], StageCount] = {}  # by compile and stage
        self.steps: dict[Step, NodeCount] = {}
        self.known: dict[str, dict[str, None]] = {}  # the keys seen, each with some values
        self.coverage = Coverage(run)
        self.has_passes = False

    def matches(self, text: str | None) -> bool:
        """`stage=1` matches both the number and the string, and `stage='"1"'` only the string."""
        if text is None or self.value is None:
            return text is not None
        python = {"True": "true", "False": "false", "None": "null"}.get(self.value)
        return text in (self.value, value_text(self.value), python) or (
            text[0] in "[{" and text.replace(" ", "") == self.value.replace(" ", "")
        )

    def add(self, compile: Compile) -> None:
        self.has_passes |= compile.has_passes
        for stage in label_coverage(compile):
            row = self.stages.setdefault(
                (compile.compile_id or stage.graph, stage.name), StageCount()
            )
            row.total += stage.total
            row.values.update(
                {
                    text: n
                    for text, n in stage.labelled.get(self.key, {}).items()
                    if self.matches(text)
                }
            )
            for key, values in stage.labelled.items():
                if len(seen := self.known.setdefault(key, {})) < _MAX_KNOWN:
                    seen.update(dict.fromkeys(values))
        for node in compile.nodes():
            if node.traced.get("op") in COMPUTING:
                self._count(node)

    def _count(self, node: Node) -> None:
        is_kept = node.graph.root or node.graph.purpose.startswith("dynamo")
        steps = self._tracing(node) if is_kept and not node.is_dead else ()
        for step in (*steps, *self._passes(node)):
            if self.matches(step.value) or self.matches(step.old_value):
                nodes = self.steps.setdefault(step, NodeCount())
                nodes.count += 1
                nodes.text = nodes.text or node.graph.compile.sources.get(
                    (step.file, step.line), ""
                )
                if len(nodes.names) < _MAX_NAMES:
                    nodes.names.append(node.name)

    def _value(self, place: Located | None) -> str | None:
        labels = users_labels(place.get("custom")) if place else {}
        return value_text(labels[self.key]) if self.key in labels else None

    def _step(
        self, outcome: str, by: str, value: str | None, old: str | None, *places: Located
    ) -> Step:
        """Most nodes inherit, so those are counted only by cause.

        The rest are counted by source line too.
        """
        where: Located = next(
            (p for p in places if "line" in p and not p.get("file", "<").startswith("<")), {}
        )
        where = {} if outcome == "inherited" else where
        return Step(outcome, by, value, old, where.get("file", ""), where.get("line", 0))

    def _change(
        self, by: str, old: str | None, new: str | None, *places: Located, gain: str = ""
    ) -> Iterator[Step]:
        """`gain` is the outcome if the node had no value before."""
        if old != new:
            outcome = gain if old is None else "dropped" if new is None else "overwritten"
            yield self._step(outcome, by, new, old, *places)

    def _tracing(self, node: Node) -> Iterator[Step]:
        created, copy = node.created or {}, node.verdict
        value = self._value(created)
        origin = node.graph.compile.node(created.get("origin_graph"), created.get("origin_node"))
        if replay := node.other("meta.copied"):
            old = (
                self._value(replay["overwritten"])
                if isinstance(replay["overwritten"].get("custom"), dict)
                else None
            )
            yield from self._change("a regenerated view", old, value, created, gain="inherited")
        elif value is not None:
            theirs = self._value(origin.final) if origin else None
            if (
                "origin_node" in created
                and theirs in (None, value)
                and self.key not in created.get("written", ())
            ):
                yield self._step(
                    "inherited", f"tracing the {node.graph.purpose} graph", value, None
                )
            else:
                yield self._step(
                    "set",
                    "backward code" if "role" in created else "annotate",
                    value,
                    None,
                    created,
                )
        elif (
            (before := origin.final if origin else created.get("before"))
            and "role" not in created
            and not any(event["event"] == "meta.lost" for event in node.changes)
        ):
            by = f"tracing the {node.graph.purpose} graph"
            yield from self._change(by, self._value(before), None, before, gain="inherited")
        if copy and verdict_of(copy) == "copied":
            yield from self._change(
                "the copy step", value, self._value(copy), copy, gain="inherited"
            )
        traced = node.traced
        yield from self._afterwards(node)
        is_as_traced = not node.was_relabelled and not node.other("meta.repaired")
        if (
            traced.get("role") in ("backward", "recompute", "inner_backward")
            and not self._value(traced)
            and is_as_traced
        ):
            owner = traced.get("owner", {})
            verdict = verdict_of(copy) if copy else None
            by = "the lack of a copy step" if not copy else f"the copy step ({verdict})"
            yield from self._change(
                by.replace("(copied)", "(wrong donor)"), self._value(owner), None, owner
            )

    def _afterwards(self, node: Node) -> Iterator[Step]:
        """Repair, and the changes that no watched pass accounts for."""
        is_watched = any(event["event"] in ("meta.changed", "node.added") for event in node.changes)
        for event in node.others:
            earlier = next(iter(sources_of(event)), None)
            old, new = self._value(earlier), self._value(event)
            if event["event"] == "meta.repaired":
                yield from self._change("repair", old, new, event, gain="inherited")
            elif (
                event["event"] in ("node.updated", "node.inserted")
                and earlier is not None
                and not is_watched
            ):
                gain = "inherited" if new == self._value(event.get("owner")) else "set"
                yield from self._change(
                    "code that ran after the trace", old, new, event, earlier, gain=gain
                )

    def _passes(self, node: Node) -> Iterator[Step]:
        for event in node.changes:
            name = event["event"]
            if name == "meta.changed":
                gain = (
                    "inherited" if self._value(event) == self._value(event.get("owner")) else "set"
                )
                yield from self._change(
                    describe_pass(event),
                    self._value(event["before"]),
                    self._value(event),
                    event,
                    event["before"],
                    gain=gain,
                )
            elif name == "node.merged" or event.get("reason") == "fused":
                if (old := self._value(event)) is not None and "into" in event:
                    by = f"a merge in {describe_pass(event)}"
                    yield from self._change(by, old, self._value(event["into"]), event)
            elif name in ("node.added", "node.copied", "meta.lost"):
                yield from self._new_node(event)

    def _new_node(self, event: Event) -> Iterator[Step]:
        value, by = self._value(event), describe_pass(event)
        had = {
            text: source
            for source in sources_of(event)
            if (text := self._value(source)) is not None
        }
        if value is not None and (
            value in had or (event["event"] == "node.copied" and "replaced" not in event)
        ):
            if event["event"] != "meta.lost":
                yield self._step("inherited", by, value, None)
        elif had:
            old = next((text for text in had if self.matches(text)), next(iter(had)))
            yield from self._change(by, old, value, had[old])
        elif value is not None and event["event"] != "meta.lost":
            yield self._step("set", by, value, None, event)

    def ordered_steps(self, outcome: str) -> list[tuple[Step, NodeCount]]:
        steps = [item for item in self.steps.items() if item[0].outcome == outcome]
        return sorted(steps, key=lambda item: (item[0].file, item[0].line))

    def data(self) -> Mapping[str, Any]:
        stages = [
            {
                "compile": where,
                "stage": name,
                "nodes": row.total,
                "labelled": row.values.total(),
                "values": row.values,
            }
            for (where, name), row in self.stages.items()
        ]
        outcomes = {
            outcome: [
                {
                    "by": s.by,
                    "value": s.value,
                    "old_value": s.old_value,
                    "file": s.file or None,
                    "line": s.line or None,
                }
                | {"count": nodes.count, "nodes": nodes.names}
                for s, nodes in self.ordered_steps(outcome)
            ]
            for outcome in OUTCOMES
        }
        return {
            "key": self.key,
            "value": self.value,
            "stages": stages,
            **outcomes,
            "caveats": self.caveats(),
        }

    def caveats(self) -> list[str]:
        hint = (
            "only tracing and the copy step are in the log; GRAPHLOG=passes follows a label further"
        )
        return self.coverage.caveats() + ([] if self.has_passes else [hint])


def _history(key: str, value: str | None, run: Run) -> History:
    history = History(key, value, run)
    for compile in run.compiles():
        history.add(compile)
    return history


def history_of(query: str, run: Run) -> History:
    """`query` is KEY or KEY=VALUE. It adds up all ranks.

    It raises if no node has the label.
    """
    key, equals, value = query.partition("=")
    history = _history(key, value if equals else None, run)
    holding_equals = [
        known for known in history.known if "=" in known and f"{query}=".startswith(f"{known}=")
    ]
    if holding_equals and not history.steps:
        key = max(holding_equals, key=len)
        history = _history(key, query[len(key) + 1 :] if query != key else None, run)
    if history.steps or any(stage.values for stage in history.stages.values()):
        return history
    if not history.stages:
        reason = history.coverage.why_no_graph() or "no graph is complete in the log"
        raise GraphlogError(f"nothing to show: {reason}", ExitStatus.NO_ANSWER)
    if values := history.known.get(history.key):
        raise GraphlogError(
            f"no node has {history.key}={history.value}. Its values: "
            f"{wording.some(list(values), 10)}"
        )
    if not history.known:
        raise GraphlogError("no node in the log has a label; torch.fx.traceback.annotate sets them")
    hint = (
        did_you_mean(history.key, history.known)
        or f" The keys: {wording.some(list(history.known), 10)}"
    )
    raise GraphlogError(f"no node has the label {history.key!r}.{hint}")
