"""The life of one label: where it was set, inherited, overwritten and dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.model import COMPUTING, Graph, Node, Unit
from graphlog.analysis.rules.passes import describe_pass
from graphlog.analysis.stages import label_coverage
from graphlog.attributions import Located, sources_of, value_text
from graphlog.events import Event, verdict_of
from graphlog.labels import users_labels

FATES = ("set", "inherited", "overwritten", "dropped")
_SAMPLE = 4
_MAX_KNOWN = 1000


class Step(NamedTuple):
    """One thing that happened to the label. Values are JSON text, and None where the node had none."""

    fate: str
    by: str
    value: str | None
    old_value: str | None
    file: str
    line: int


@dataclass
class Tally:
    count: int = 0
    nodes: list[str] = field(default_factory=list)  # the first few
    text: str = ""


@dataclass
class Row:
    """A stage, summed over the graphs with one compile id."""

    total: int = 0
    values: Counter[str] = field(default_factory=Counter)


class History:
    """`query` is KEY or KEY=VALUE. It keeps counts by stage and by source line, not nodes."""

    def __init__(self, query: str) -> None:
        self.key, equals, value = query.partition("=")
        self.value = value if equals else None
        self.stages: dict[tuple[str, str], Row] = {}  # by compile and stage
        self.steps: dict[Step, Tally] = {}
        self.known: dict[str, dict[str, None]] = {}  # the keys seen, each with some values
        self.coverage = Coverage()
        self.follows_passes = False

    def fits(self, text: str | None) -> bool:
        """`stage=1` finds the number and the string, `stage='"1"'` the string alone."""
        if text is None or self.value is None:
            return text is not None
        python = {"True": "true", "False": "false", "None": "null"}.get(self.value)
        return text in (self.value, value_text(self.value), python) or (
            text[0] in "[{" and text.replace(" ", "") == self.value.replace(" ", "")
        )

    def read(self, units: Iterable[Unit]) -> None:
        for unit in units:
            self.coverage.add(unit)
            self.follows_passes |= unit.follows_passes
            for stage in label_coverage(unit):
                row = self.stages.setdefault((unit.compile_id or stage.graph, stage.name), Row())
                row.total += stage.total
                row.values.update({text: n for text, n in stage.labelled.get(self.key, {}).items() if self.fits(text)})
                for key, values in stage.labelled.items():
                    if len(seen := self.known.setdefault(key, {})) < _MAX_KNOWN:
                        seen.update(dict.fromkeys(values))
            for graph in unit.graphs.values():
                for node in graph.nodes.values():
                    if node.now.get("op") in COMPUTING:
                        self._count(unit, graph, node)

    def _count(self, unit: Unit, graph: Graph, node: Node) -> None:
        traced = graph.root or graph.purpose.startswith("dynamo")
        steps = self._tracing(unit, node) if traced and not (node.verdict or {}).get("dead") else ()
        for step in (*steps, *self._passes(node)):
            if self.fits(step.value) or self.fits(step.old_value):
                tally = self.steps.setdefault(step, Tally())
                tally.count += 1
                tally.text = tally.text or unit.sources.get((step.file, step.line), "")
                if len(tally.nodes) < _SAMPLE:
                    tally.nodes.append(node.name)

    def _of(self, place: Located | None) -> str | None:
        labels = users_labels(place.get("custom")) if place else {}
        return value_text(labels[self.key]) if self.key in labels else None

    def _step(self, fate: str, by: str, value: str | None, old: str | None, *places: Located) -> Step:
        """Inheriting is the rule, so it is counted by cause alone, and the rest by source line too."""
        where: Located = next((p for p in places if "line" in p and not p.get("file", "<").startswith("<")), {})
        where = {} if fate == "inherited" else where
        return Step(fate, by, value, old, where.get("file", ""), where.get("line", 0))

    def _change(self, by: str, old: str | None, new: str | None, *places: Located, gain: str) -> Iterator[Step]:
        if old != new:
            fate = gain if old is None else "dropped" if new is None else "overwritten"
            yield self._step(fate, by, new, old, *places)

    def _tracing(self, unit: Unit, node: Node) -> Iterator[Step]:
        made, copy = node.made or {}, node.verdict
        value = self._of(made)
        origin = unit.node(made.get("origin_graph"), made.get("origin_node"))
        if replay := node.other("meta.copied"):
            old = self._of(replay["overwritten"]) if isinstance(replay["overwritten"].get("custom"), dict) else None
            yield from self._change("a regenerated view", old, value, made, gain="inherited")
        elif value is not None:
            theirs = self._of(origin.last) if origin else None
            if "origin_node" in made and theirs in (None, value) and self.key not in made.get("written", ()):
                yield self._step("inherited", f"tracing the {node.graph.purpose} graph", value, None)
            else:
                yield self._step("set", "backward code" if "role" in made else "annotate", value, None, made)
        elif origin and "role" not in made and not any(event["event"] == "meta.lost" for event in node.changes):
            by = f"tracing the {node.graph.purpose} graph"
            yield from self._change(by, self._of(origin.last), None, origin.last, gain="inherited")
        if copy and verdict_of(copy) == "copied":
            yield from self._change("the copy step", value, self._of(copy), copy, gain="inherited")
        now = node.now
        if now["event"] == "meta.repaired":
            yield from self._change("repair", self._of(now["before"]), self._of(now), now, gain="inherited")
        elif now.get("role") in ("backward", "recompute") and self._of(now) is None and (owner := now.get("owner")):
            verdict = verdict_of(copy) if copy else None
            by = "the lack of a copy step" if not copy else f"the copy step ({verdict})"
            yield from self._change(by.replace("(copied)", "(wrong donor)"), self._of(owner), None, owner, gain="")

    def _passes(self, node: Node) -> Iterator[Step]:
        for event in node.changes:
            name = event["event"]
            if name == "meta.changed":
                gain = "inherited" if self._of(event) == self._of(event.get("owner")) else "set"
                yield from self._change(describe_pass(event), self._of(event["before"]), self._of(event), event,
                                        event["before"], gain=gain)  # fmt: skip
            elif name == "node.merged" or event.get("reason") == "fused":
                if (old := self._of(event)) is not None and "into" in event:
                    by = f"a merge in {describe_pass(event)}"
                    yield from self._change(by, old, self._of(event["into"]), event, gain="")
            elif name in ("node.added", "node.copied", "meta.lost"):
                yield from self._made(event)

    def _made(self, event: Event) -> Iterator[Step]:
        value, by = self._of(event), describe_pass(event)
        had = {text: source for source in sources_of(event) if (text := self._of(source)) is not None}
        if value is not None and (value in had or (event["event"] == "node.copied" and "replaced" not in event)):
            if event["event"] != "meta.lost":
                yield self._step("inherited", by, value, None)
        elif had:
            old = next((text for text in had if self.fits(text)), next(iter(had)))
            yield from self._change(by, old, value, had[old], gain="")
        elif value is not None and event["event"] != "meta.lost":
            yield self._step("set", by, value, None, event)

    def found(self) -> bool:
        return bool(self.steps) or any(row.values for row in self.stages.values())

    def ordered_steps(self, fate: str) -> list[tuple[Step, Tally]]:
        steps = [item for item in self.steps.items() if item[0].fate == fate]
        return sorted(steps, key=lambda item: (item[0].file, item[0].line))

    def data(self) -> Mapping[str, Any]:
        stages = [
            {"compile": where, "stage": name, "nodes": row.total, "labelled": row.values.total(), "values": row.values}
            for (where, name), row in self.stages.items()
        ]
        fates = {
            fate: [
                {"by": s.by, "value": s.value, "old_value": s.old_value, "file": s.file or None, "line": s.line or None}
                | {"count": tally.count, "nodes": tally.nodes}
                for s, tally in self.ordered_steps(fate)
            ]
            for fate in FATES
        }
        return {"key": self.key, "value": self.value, "stages": stages, **fates, "caveats": self.caveats()}

    def caveats(self) -> list[str]:
        hint = "only tracing and the copy step are in the log; GRAPHLOG=passes follows a label further"
        return self.coverage.caveats() + ([] if self.follows_passes else [hint])


def render(history: History, limit: int) -> Iterator[str]:
    asked = history.key if history.value is None else f"{history.key}={history.value}"
    rows = [
        (where, name, f"{row.values.total():,}", f"{row.total:,}", _values(row.values) if history.value is None else "")
        for (where, name), row in history.stages.items()
    ]
    table = [("compile", "after", f"with {asked}", "of", "by value" if history.value is None else ""), *rows]
    widths = [max(len(row[column]) for row in table) for column in range(4)]
    for where, name, labelled, total, values in table:
        counts = f"{labelled:>{widths[2]}}  {total:>{widths[3]}}"
        yield f"{where:{widths[0]}}  {name:{widths[1]}}  {counts}  {values}".rstrip()
    for fate in FATES:
        steps = history.ordered_steps(fate)
        yield ""
        yield f"{fate}: {wording.plural(sum(tally.count for _, tally in steps), 'node') if steps else 'nowhere'}"
        if fate == "inherited":
            causes: Counter[str] = Counter()
            for step, tally in steps:
                causes[step.by] += tally.count
            yield from (f"  {wording.plural(count, 'node')} through {by}" for by, count in causes.items())
            continue
        for step, tally in steps[:limit]:
            yield from _step_lines(history.key, step, tally)
        if steps[limit:]:
            yield f"  and {wording.plural(len(steps) - limit, 'more place')}; --limit shows more"
    if caveats := history.caveats():
        yield from ("", *caveats)


def _short(text: str) -> str:
    return text if len(text) <= 40 else text[:39] + "…"


def _values(values: Counter[str]) -> str:
    return wording.some([f"{_short(text)}: {count:,}" for text, count in values.items()])


def _step_lines(key: str, step: Step, tally: Tally) -> Iterator[str]:
    change = " became ".join(f"{key}={_short(text)}" for text in (step.old_value, step.value) if text is not None)
    nodes = ", ".join(tally.nodes) + (f" ({tally.count:,} in all)" if tally.count > len(tally.nodes) else "")
    yield f"  {change} by {step.by}: {nodes}"
    if step.file:
        yield f"      {wording.line_of(step._asdict())}  {tally.text}".rstrip()
