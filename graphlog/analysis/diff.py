"""What differs between two runs or ranks.

Nodes are matched by source line, module and op, not by name or number.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.check.rules.passes import describe_aspects
from graphlog.analysis.coverage import Coverage
from graphlog.format.attributions import COMPUTING, Located, is_generated_file, sources_of
from graphlog.format.events import Event, verdict_of
from graphlog.logs.model import Compile, Graph, Node
from graphlog.logs.run import Run
from graphlog.runtime.errors import GraphlogError

# A watched pass may be one of its custom ones.
_INDUCTOR_STAGES = frozenset({"inductor", "post_grad", "user"})
_MISSED = {"no_forward_match": "no donor", "gradient_accumulation": "taken for accumulation"}


class Location(NamedTuple):
    file: str
    line: int
    stage: str
    module: str
    op: str


class Comparable(NamedTuple):
    """What both sides saw, and so can be compared."""

    hits: frozenset[tuple[str | None, str]]  # compile id and cache, on either side
    passes: bool

    def covers(self, compile_id: str | None, stage: str, in_pass: bool) -> bool:
        if in_pass and not self.passes:
            return False
        if (compile_id, "dynamo") in self.hits:
            return False
        if (compile_id, "aot_autograd") in self.hits:
            return stage == "dynamo"
        return stage not in _INDUCTOR_STAGES or (compile_id, "fx_graph") not in self.hits


@dataclass
class Side:
    """One rank of one run, as counts, so that its size depends on the program's source and not on
    the log.
    """

    name: str
    rank: int
    states: dict[Location, Counter[str]] = field(default_factory=dict)  # nodes by their description
    texts: dict[tuple[str, int], str] = field(default_factory=dict)
    torch: str = ""
    has_uncached_graph: bool = False

    def add(self, compile: Compile, comparable: Comparable) -> None:
        for event in compile.events("run.started"):
            self.torch = event["versions"].get("torch", "")
        self.texts.update({_portable(*where): text for where, text in compile.sources.items()})
        for graph in compile.graphs.values():
            stage = _stage_of(graph)
            for node in graph.nodes.values():
                if (
                    stage
                    and comparable.covers(graph.compile_id, stage, False)
                    and (fact := _as_traced(node, stage))
                ):
                    self.states.setdefault(fact[0], Counter())[fact[1]] += 1
                    self.has_uncached_graph |= (
                        graph.compile_id,
                        "aot_autograd",
                    ) not in comparable.hits
                for event in node.changes:
                    if (fact := _in_pass(event)) and comparable.covers(
                        graph.compile_id, event["compile_stage"], True
                    ):
                        self.states.setdefault(fact[0], Counter())[fact[1]] += 1
                        self.has_uncached_graph |= event["compile_stage"] != "dynamo"


@lru_cache(maxsize=4096)
def _portable(file: str, line: int) -> tuple[str, int]:
    """A file and line that stay the same on another machine.

    Lines in torch change with its version, so become 0.
    """
    if not file or is_generated_file(file):
        return "", 0
    *outside, inside = re.split(r"(?:site|dist)-packages/", file.replace("\\", "/"))
    if not outside:
        return re.sub(
            r"^(?:<ipython-input-.*>|\d+\.py)$", "<cell>", inside.rpartition("/")[2]
        ), line
    return inside, 0 if inside.startswith("torch/") else line


def _location(stage: str, target: str, *places: Located) -> Location:
    with_line = next((place for place in places if _portable(place.get("file", ""), 0)[0]), {})
    module = next((place["module"] for place in places if "module" in place), "")
    op = re.sub(r"(?<=subgraph)_\d+|(?<=submod)_\d+|0x[0-9a-f]+", "", target)
    return Location(
        *_portable(with_line.get("file", ""), with_line.get("line", 0)), stage, module, op
    )


def _stage_of(graph: Graph) -> str | None:
    """None for a trace that PyTorch discarded or only inspected."""
    if graph.purpose.startswith("dynamo"):
        return "dynamo" if graph.finished and "error" not in graph.finished else None
    if graph.purpose == "compiled_autograd":
        return graph.purpose
    root = graph.root_graph
    return root.purpose if root and not root.is_pattern else None


def _labels(place: Located) -> str:
    return wording.labels(dict(sorted(place.get("custom", {}).items()))) or "no label"


def _as_traced(node: Node, stage: str) -> tuple[Location, str] | None:
    traced, copy = node.traced, node.verdict
    if traced["artifact"] == "passes" or traced.get("op") not in COMPUTING or node.is_dead:
        return None
    backward = node.is_backward or traced.get("role") == "inner_backward"
    state = _labels(traced)
    if traced.get("role") == "accumulation":  # it has the line of whatever was traced last
        return _location(f"{stage} backward", traced["target"]), "gradient accumulation"
    if copy and (missed := _MISSED.get(verdict_of(copy) or "")):
        state += f", {missed}"
    owner = traced.get("owner") or traced
    if owner.get("module") != traced.get("module"):
        state += f", in {traced.get('module') or 'no module'}"
    return _location(
        f"{stage} backward" if backward else stage, traced["target"], owner, traced
    ), state


def _in_pass(event: Event) -> tuple[Location, str] | None:
    """Describes what a pass did to attribution or to the set of ops.

    The order of passes is not compared.
    """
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
    return _location(event["compile_stage"], event["target"], event, *sources_of(event)), state


class Difference(NamedTuple):
    location: Location
    left: tuple[tuple[str, int], ...]  # the nodes that only this side has, by their description
    right: tuple[tuple[str, int], ...]

    def data(self) -> dict[str, Any]:
        location = self.location._asdict() | {
            "file": self.location.file or None,
            "line": self.location.line or None,
        }
        return location | {"left": dict(self.left), "right": dict(self.right)}


def _differences(left: Side, right: Side) -> Iterator[Difference]:
    nothing: Counter[str] = Counter()
    order = {
        stage: place
        for place, stage in enumerate(dict.fromkeys(s.stage for s in (*left.states, *right.states)))
    }
    for location in sorted(
        {*left.states, *right.states}, key=lambda s: (not s.file, s.file, s.line, order[s.stage], s)
    ):
        ours, theirs = left.states.get(location, nothing), right.states.get(location, nothing)
        if ours != theirs:
            yield Difference(
                location,
                tuple(sorted((ours - theirs).items())),
                tuple(sorted((theirs - ours).items())),
            )


RankPairs = list[tuple[Side, Side]]


@dataclass
class Comparison:
    pairs: dict[tuple[Difference, ...], RankPairs]  # grouped by how they differ
    unmatched_ranks: list[int]
    caveats: list[str]
    has_cache_hits: bool
    gaps: list[str]  # the parts of either side that were not seen, each with its remedy

    def compared(self) -> RankPairs:
        return [pair for pairs in self.pairs.values() for pair in pairs]

    def differs(self) -> bool:
        return any(self.pairs) or bool(self.unmatched_ranks)

    def why_nothing(self) -> str | None:
        """Why there was nothing to compare; None if there was something."""
        if self.differs() or any(
            a.has_uncached_graph and b.has_uncached_graph for a, b in self.compared()
        ):
            return None
        return "a cache hit hid every compile" if self.has_cache_hits else "nothing was traced"

    def data(self) -> dict[str, Any]:
        found = []
        for differences, pairs in self.pairs.items():
            ranks = {
                "left_ranks": sorted({a.rank for a, _ in pairs}),
                "right_ranks": [b.rank for _, b in pairs],
            }
            found += [difference.data() | ranks for difference in differences]
        unseen = {"caveats": self.caveats, "gaps": self.gaps}
        return {"differences": found, "unmatched_ranks": self.unmatched_ranks, **unseen}


def compare(runs: Sequence[tuple[str, Run]], ranks: tuple[int, int] | None = None) -> Comparison:
    """`runs` has two named logs, or one whose ranks are compared with its lowest.

    `ranks` picks one for each side.
    """
    (left_name, left_run), (right_name, right_run) = runs[0], runs[-1]
    left_rank, right_rank = ranks or (None, None)
    left, right = (
        _of_rank(left_name, left_run, left_rank),
        _of_rank(right_name, right_run, right_rank),
    )
    comparable, caveats = _find_comparable(left, right)
    lefts = rights = _read(left_name, left.run, comparable)
    coverages = [(left_name, left)]
    if ranks or len(runs) > 1:
        rights = _read(right_name, right.run, comparable)
        coverages.append((right_name, right))
    # Two files of one run are a choice of ranks too.
    chose_ranks = bool(ranks) or (
        left.runs().keys() == right.runs().keys() and left.ranks != right.ranks
    )
    left.expects_all_ranks = right.expects_all_ranks = not chose_ranks
    pairs, unmatched = _pair_ranks(lefts, rights, one_run=len(runs) == 1)
    grouped: dict[tuple[Difference, ...], RankPairs] = {}
    for pair in pairs:
        grouped.setdefault(tuple(_differences(*pair)), []).append(pair)
    caveats += dict.fromkeys(
        f"{name}: {text}" for name, coverage in coverages for text in coverage.caveats()
    )
    gaps = dict.fromkeys(
        f"{name}: {gap}" for name, coverage in coverages for gap in coverage.gaps()
    )
    return Comparison(grouped, unmatched, caveats, bool(comparable.hits), list(gaps))


def _of_rank(name: str, run: Run, rank: int | None) -> Coverage:
    if rank not in (None, *run.ranks):
        raise GraphlogError(f"rank {rank} is not in {name}")
    return Coverage(run.only(rank))


def _find_comparable(*sides: Coverage) -> tuple[Comparable, list[str]]:
    """Also returns a sentence for each thing that cannot be compared."""
    hits = {(compile_id, cache) for side in sides for compile_id, cache, _ in side.unseen_hits}
    has_passes = {any(each.events("pass.ran") for each in side.run.outlines()) for side in sides}
    caveats = ["not compared: passes, which only one side recorded"] if len(has_passes) > 1 else []
    return Comparable(frozenset(hits), has_passes == {True}), caveats


def _read(name: str, run: Run, comparable: Comparable) -> dict[int, Side]:
    sides = {rank: Side(name, rank) for rank in run.ranks}
    for compile in run.compiles():
        sides[compile.process.rank].add(compile, comparable)
    return sides


def _pair_ranks(
    lefts: dict[int, Side], rights: dict[int, Side], one_run: bool
) -> tuple[RankPairs, list[int]]:
    """The pairs to compare, and the ranks that only one side has."""
    if one_run and lefts.keys() == rights.keys():
        if len(lefts) < 2:
            raise GraphlogError(
                "there is only one rank to compare; name a second run, or two ranks "
                "with --ranks A,B"
            )
        lowest, *rest = lefts.values()
        return [(lowest, side) for side in rest], []
    if len(lefts) == len(rights) == 1:
        return [(lefts[min(lefts)], rights[min(rights)])], []
    return [(lefts[rank], rights[rank]) for rank in lefts if rank in rights], sorted(
        lefts.keys() ^ rights.keys()
    )
