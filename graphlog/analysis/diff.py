"""What differs between two runs or ranks. Nodes are known by source line, module and op, never by name or number."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.model import COMPUTING, Graph, Node, Unit, units
from graphlog.analysis.reader import Log
from graphlog.analysis.rules.passes import describe_aspects
from graphlog.attributions import Located, sources_of
from graphlog.events import Event, verdict_of

_INDUCTORS = frozenset({"inductor", "post_grad", "user"})  # a watched pass may be one of its custom ones
_GENERATED = ("<eval_with_key>", "fx_generated_")
_MISSED = {"no_forward_match": "no donor", "gradient_accumulation": "taken for accumulation"}


class Spot(NamedTuple):
    file: str
    line: int
    stage: str
    module: str
    op: str


class Scope(NamedTuple):
    """What both sides saw, and so can be compared."""

    hits: frozenset[tuple[str | None, str]]  # compile id and cache, on either side
    passes: bool

    def covers(self, compile_id: str | None, stage: str, in_pass: bool) -> bool:
        if in_pass and not self.passes:
            return False
        if (compile_id, "aot_autograd") in self.hits:
            return stage == "dynamo"
        return stage not in _INDUCTORS or (compile_id, "fx_graph") not in self.hits


@dataclass
class Side:
    """One rank of one run, as counts: its size follows the program's source, not the log."""

    facts: dict[Spot, Counter[str]] = field(default_factory=dict)
    texts: dict[tuple[str, int], str] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)
    torch: str = ""
    seen_whole: bool = False  # some graph of a compile that no cache served

    def add(self, unit: Unit, scope: Scope) -> None:
        self.coverage.add(unit)
        for event in unit.context:
            self.torch = event["versions"].get("torch", "") if event["event"] == "run.started" else self.torch
        self.texts.update({_portable(*where): text for where, text in unit.sources.items()})
        for graph in unit.graphs.values():
            stage = _stage_of(unit, graph)
            for node in graph.nodes.values():
                if stage and scope.covers(graph.compile_id, stage, False) and (fact := _as_traced(node, stage)):
                    self.facts.setdefault(fact[0], Counter())[fact[1]] += 1
                    self.seen_whole |= (graph.compile_id, "aot_autograd") not in scope.hits
                for event in node.changes:
                    if (fact := _in_pass(event)) and scope.covers(graph.compile_id, event["compile_stage"], True):
                        self.facts.setdefault(fact[0], Counter())[fact[1]] += 1
                        self.seen_whole |= event["compile_stage"] != "dynamo"


@lru_cache(maxsize=4096)
def _portable(file: str, line: int) -> tuple[str, int]:
    """The same on another machine and under another torch, whose own lines move."""
    if not file or any(mark in file for mark in _GENERATED):
        return "", 0
    *outside, inside = re.split(r"(?:site|dist)-packages/", file.replace("\\", "/"))
    if not outside:
        return re.sub(r"^(?:<ipython-input-.*>|\d+\.py)$", "<cell>", inside.rpartition("/")[2]), line
    return inside, 0 if inside.startswith("torch/") else line


def _spot(stage: str, target: str, *places: Located) -> Spot:
    lined = next((place for place in places if _portable(place.get("file", ""), 0)[0]), {})
    module = next((place["module"] for place in places if "module" in place), "")
    op = re.sub(r"(?<=subgraph)_\d+|(?<=submod)_\d+|0x[0-9a-f]+", "", target)
    return Spot(*_portable(lined.get("file", ""), lined.get("line", 0)), stage, module, op)


def _stage_of(unit: Unit, graph: Graph) -> str | None:
    """None for a trace that was thrown away or only read from."""
    if graph.purpose.startswith("dynamo"):
        return "dynamo" if graph.finished and "error" not in graph.finished else None
    if graph.purpose == "compiled_autograd":
        return graph.purpose
    root = unit.graphs.get(graph.root or "")
    return root.purpose if root and root.purpose != "pattern" else None


def _labels(place: Located) -> str:
    return wording.labels(dict(sorted(place.get("custom", {}).items()))) or "no label"


def _as_traced(node: Node, stage: str) -> tuple[Spot, str] | None:
    now, copy = node.now, node.verdict or {}
    if now["artifact"] == "passes" or now.get("op") not in COMPUTING or copy.get("dead"):
        return None
    backward = "role" in now or copy.get("tag") == "is_backward"
    state = _labels(now)
    if now.get("role") == "accumulation":  # it has the line of whatever was traced last
        return _spot(f"{stage} backward", now["target"]), "gradient accumulation"
    if copy and (missed := _MISSED.get(verdict_of(copy) or "")):
        state += f", {missed}"
    owner = now.get("owner") or now
    if owner.get("module") != now.get("module"):
        state += f", in {now.get('module') or 'no module'}"
    return _spot(f"{stage} backward" if backward else stage, now["target"], owner, now), state


def _in_pass(event: Event) -> tuple[Spot, str] | None:
    """Only what a pass did to attribution or to the set of ops. Passes are named, their order is not."""
    name = event["event"]
    if name == "node.lowered" or (name == "meta.changed" and event["fields"] == ["name"]):
        return None
    verb = {"meta.changed": "changed", "meta.lost": "traced"}.get(name) or name.partition(".")[2]
    if name == "node.copied" and event.get("purpose") in ("forward", "backward"):
        verb = f"put in the {event['purpose']}"
    state = f"{verb} by {event['pass']}"
    if name == "node.merged":
        state += f" into {_labels(event['into'])}"
    elif "lost" in event:
        state += f" with no {describe_aspects(event['lost'])}"
    elif name != "node.erased" and not verb.startswith("put"):
        state += f" with {_labels(event)}"
    return _spot(event["compile_stage"], event["target"], event, *sources_of(event)), state


def survey(*logs: tuple[Log, Collection[int] | None]) -> tuple[Scope, list[str]]:
    """A first, quick pass over each log and its chosen ranks, and a sentence for each thing that cannot be compared."""
    hits, followed = set(), set()
    for log, ranks in logs:
        events = log.events(containing='"cache.hit"')
        hits |= {
            (e.get("compile_id"), e["cache"]) for e in events if "cache" in e and (not ranks or e["rank"] in ranks)
        }
        followed.add(any(e["artifact"] == "passes" for e in log.events(containing='"pass.ran"')))
    remarks = ["not compared: passes, which only one side recorded"] if len(followed) > 1 else []
    return Scope(frozenset(hits), followed == {True}), remarks


def read(log: Log, scope: Scope, ranks: Collection[int] | None) -> dict[int, Side]:
    sides: dict[int, Side] = {}
    for unit in units(event for event in log.events() if not ranks or event["rank"] in ranks):
        (sides.get(unit.process.rank) or sides.setdefault(unit.process.rank, Side())).add(unit, scope)
    return dict(sorted(sides.items()))


class Difference(NamedTuple):
    spot: Spot
    left: tuple[tuple[str, int], ...]  # the nodes that only this side has, by what is said of them
    right: tuple[tuple[str, int], ...]

    def data(self) -> dict[str, Any]:
        spot = self.spot._asdict() | {"file": self.spot.file or None, "line": self.spot.line or None}
        return spot | {"left": dict(self.left), "right": dict(self.right)}


def differences(left: Side, right: Side) -> Iterator[Difference]:
    nothing: Counter[str] = Counter()
    order = {stage: place for place, stage in enumerate(dict.fromkeys(s.stage for s in (*left.facts, *right.facts)))}
    for spot in sorted({*left.facts, *right.facts}, key=lambda s: (not s.file, s.file, s.line, order[s.stage], s)):
        ours, theirs = left.facts.get(spot, nothing), right.facts.get(spot, nothing)
        if ours != theirs:
            yield Difference(spot, tuple(sorted((ours - theirs).items())), tuple(sorted((theirs - ours).items())))
