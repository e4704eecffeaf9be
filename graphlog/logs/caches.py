"""Builds a compile, and fills in what a cache hit hides from the compile that filled the cache.

That is the code which really ran. PyTorch's cache keys ignore labels, modules and source lines, so
those are compared with what was traced today.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

from graphlog.format.attributions import COMPUTING
from graphlog.format.events import Event, Place
from graphlog.format.labels import users_labels
from graphlog.logs.files import runs_beside
from graphlog.logs.index import CompileLog, Index
from graphlog.logs.model import Compile, Graph, Hit, Node, OtherLabels
from graphlog.logs.opener import Unreadable, blocks_of_lines
from graphlog.runtime.errors import GraphlogError

_USERS_TEXT = {"custom", "written", "leaked", "labelled", "overwritten", "text", "message"}
_LINE, _MODULE = ("file", "line"), ("module", "module_class")


@dataclass(eq=False)
class _Entry:
    """What happened between a miss and the end of the work that the cache then stores."""

    miss: Event
    before: list[Event]  # the earlier events of its compile
    depth: int  # how many phases were open at the miss
    events: list[Event] = field(default_factory=list)
    has_failed: bool = False

    @property
    def awaits_backward(self) -> bool:
        """AOTAutograd stores a training graph only once Inductor has compiled its backward too.

        With dynamic sizes, that happens straight after the forward, in no `backward` phase.
        """
        phases = Counter(e["phase"] for e in self.events if e["event"] == "phase.finished")
        return "partition" in phases and phases["inductor"] == 1 and "backward" not in phases


class Caches:
    def __init__(self, index: Index, files: Sequence[Path]) -> None:
        self._index, self._files = index, files
        self._index_of = lru_cache(maxsize=4)(_index_of)
        self._entries_of = lru_cache(maxsize=2)(_entries_of)
        self._misses_in = cache(_lines_of_misses)
        self._new_ids: dict[tuple[CompileLog, int, str], str] = {}

    def build(self, log: CompileLog) -> Compile:
        compile = Compile(log.process_log.process, log.compile_id)
        for event in log.events():
            self._add(compile, event, log)
        return compile

    def _add(self, compile: Compile, event: Event, log: CompileLog) -> None:
        compile.add(event)
        if event["event"] not in ("cache.hit", "cache.missed"):
            return
        if event["cache"] == "aot_autograd":
            # AOTAutograd's lookup loads its graphs from the next cache, which is no news.
            while compile.hits and _is_outside_inductor(compile.hits[-1].event, compile):
                compile.hits.pop()
        if event["event"] == "cache.hit":
            compile.hits.append(hit := Hit(event))
            if not _is_outside_inductor(event, compile):
                hit.events = self._borrow(hit, compile, log)
                for borrowed in hit.events:
                    self._add(compile, borrowed, log)

    def _borrow(self, hit: Hit, compile: Compile, log: CompileLog) -> list[Event]:
        """The events of the compile that filled the cache, as this one would have logged them."""
        found = self._find(hit.event)
        if found is None:
            return []
        source, entry = found
        hit.run, hit.has_passes = entry.miss["run"], source.process_log.records_passes
        earlier = Compile(source.process_log.process, source.compile_id)
        for event in entry.before:  # among them may be hits of its own
            self._add(earlier, event, source)
        same_graphs = _same_graphs(earlier, compile)
        same_nodes = list(_same_nodes(same_graphs, hit.event["cache"]))
        hit.other_labels = _other_labels(same_nodes, entry.miss, hit.event, compile)
        moves = {keys: _moves(same_nodes, keys) for keys in (_LINE, _MODULE)}
        hit.was_rearranged = None in moves.values()
        if hit.other_labels or hit.was_rearranged:
            return []
        ids = {then.id: today.id for then, today in same_graphs}
        for graph in dict.fromkeys(event["graph"] for event in entry.events if "graph" in event):
            ids[graph] = ids.get(graph) or self._new_id(log, len(compile.hits), graph)
        names = ("ts", "run", "rank", "pid", "compile_id")
        own = {name: value for name, value in hit.event.items() if name in names}
        events = []
        for event in entry.events:
            if event["artifact"] == "passes" and not log.process_log.records_passes:
                continue
            today = _as_of_today(event, ids, moves)
            today.pop("compile_id", None)
            if today["event"] != "source.seen" or _values(today, _LINE) not in compile.sources:
                events.append(cast(Event, today | own))
        return events

    def _new_id(self, log: CompileLog, hit: int, graph: str) -> str:
        """A borrowed graph keeps its id, unless the process has a graph of that id."""
        if (log, hit, graph) not in self._new_ids:
            taken = log.process_log.graph_ids
            candidates = chain([graph], (f"{graph}-{copy}" for copy in count(2)))
            free = self._new_ids[log, hit, graph] = next(c for c in candidates if c not in taken)
            taken.add(free)
        return self._new_ids[log, hit, graph]

    def _find(self, hit: Event) -> tuple[CompileLog, _Entry] | None:
        """Looks in the same run, and then in the runs before it."""
        if "cache_key" not in hit:
            return None
        key = hit["cache_key"].encode()
        others = (self._index_of(run) for run in self._runs if key in self._misses_in(run))
        for index in chain([self._index], others):
            misses = [
                (miss, log)
                for process in index.processes
                if process.started and not process.is_filtered
                if not process.faults and not process.missing_lines
                for log in process.compiles
                for miss in log.outline.events("cache.missed")
                if _can_have_stored(miss, hit)
            ]
            # Ranks on different hosts have different caches.
            misses.sort(key=lambda each: (each[0]["rank"] == hit["rank"], each[0]["ts"]))
            for miss, log in reversed(misses):
                for entry in self._entries_of(log):
                    if entry.miss == miss and not entry.has_failed and not entry.awaits_backward:
                        return log, entry
        return None

    @cached_property
    def _runs(self) -> list[tuple[Path, ...]]:
        return runs_beside(self._files)


def _index_of(files: tuple[Path, ...]) -> Index:
    try:
        return Index.of(files)
    except GraphlogError:
        return Index()


def _lines_of_misses(files: tuple[Path, ...]) -> bytes:
    """Searching a run for a key is much quicker than reading it."""
    lines = []
    for file in files:
        with suppress(Unreadable):
            for block in blocks_of_lines(file):
                if b"cache.missed" in block:
                    lines += [line for line in block.splitlines() if b"cache.missed" in line]
    return b"".join(lines)


def _can_have_stored(miss: Event, hit: Event) -> bool:
    if (miss["cache"], miss.get("cache_key")) != (hit["cache"], hit["cache_key"]):
        return False
    # The clocks of two ranks need not agree.
    return miss["ts"] <= hit["ts"] or (miss["run"] == hit["run"] and miss["rank"] != hit["rank"])


def _is_outside_inductor(hit: Event, compile: Compile) -> bool:
    """Whether a hit in the FX graph cache came while no `inductor` phase was open."""
    open_phases = 0
    for event in compile.context:
        if event is hit:
            break
        if event.get("phase") == "inductor":
            open_phases += {"phase.started": 1, "phase.finished": -1}.get(event["event"], 0)
    return hit["cache"] == "fx_graph" and not open_phases


def _entries_of(log: CompileLog) -> list[_Entry]:
    events = list(log.events())
    phases: list[str] = []
    unfinished: list[_Entry] = []
    finished: list[_Entry] = []
    makers: dict[str | None, _Entry] = {}  # the finished AOTAutograd entry that made each graph
    backward: list[Event] = []  # a lazy one that is being compiled
    for position, event in enumerate(events):
        name, phase = event["event"], event.get("phase")
        if name == "phase.started":
            phases.append(event["phase"])
        elif name == "phase.finished":
            del phases[-1:]
        if backward or (name == "phase.started" and phase == "backward" and not unfinished):
            backward.append(event)
            if name == "phase.finished" and phase == "backward":
                _add_backward(backward, finished, makers)
                backward = []
        elif not unfinished and "graph" in event and event["graph"] in makers:
            makers[event["graph"]].events.append(event)  # the graph was changed later
        for entry in list(unfinished):
            if len(phases) >= entry.depth and event["artifact"] != "run":
                entry.events.append(event)
            if name != "phase.finished":
                continue
            entry.has_failed |= "error" in event
            # It ends with the phase around its miss, or with the AOTAutograd phase after the miss.
            if len(phases) < entry.depth + (phase == entry.miss["cache"]):
                unfinished.remove(entry)
                finished.append(entry)
                if entry.miss["cache"] == "aot_autograd":
                    makers |= dict.fromkeys(
                        _graph_ids(entry.events) - _graph_ids(entry.before), entry
                    )
        # A compile that bypasses the cache stores nothing.
        is_miss = name == "cache.missed" and event["reason"] == "miss"
        if is_miss and (event["cache"] == "aot_autograd" or phases[-1:] == ["inductor"]):
            unfinished.append(_Entry(event, events[:position], len(phases)))
    return finished


def _graph_ids(events: list[Event]) -> set[str | None]:
    return {event["graph"] for event in events if "graph" in event}


def _add_backward(
    events: list[Event], entries: list[_Entry], makers: dict[str | None, _Entry]
) -> None:
    """One compile can have several entries, as under DDP. Their backwards run in reverse order."""
    named = (makers[event["graph"]] for event in events if event.get("graph") in makers)
    waiting = (entry for entry in reversed(entries) if entry.awaits_backward)
    if entry := next(chain(named, waiting), None):
        entry.events += events
        entry.has_failed |= "error" in events[-1]


def _same_graphs(then: Compile, today: Compile) -> list[tuple[Graph, Graph]]:
    """Ids differ from process to process, but the graphs of one purpose come in the same order,
    counted back from the lookup.
    """

    def of_kind(compile: Compile, kind: str) -> list[Graph]:
        return [g for g in reversed(compile.graphs.values()) if g.id.partition("-")[0] == kind]

    kinds = dict.fromkeys(graph.partition("-")[0] for graph in then.graphs)
    return [
        pair
        for kind in kinds
        for pair in zip(of_kind(then, kind), of_kind(today, kind), strict=False)
    ]


def _same_nodes(graphs: list[tuple[Graph, Graph]], cache: str) -> Iterator[tuple[Node, Node]]:
    """The nodes of the graphs that the key was made from. Their names are no part of the key."""
    for then, today in graphs:
        is_input = then.purpose.startswith("dynamo") if cache == "aot_autograd" else then.root
        if not is_input or then.is_pattern:
            continue
        before, now = (
            [n for n in graph.nodes.values() if n.traced.get("op") in COMPUTING and not n.is_dead]
            for graph in (then, today)
        )
        if len(before) == len(now):
            yield from zip(before, now, strict=True)
        else:
            yield from ((n, today.nodes[n.name]) for n in before if n.name in today.nodes)


def _other_labels(
    nodes: list[tuple[Node, Node]], miss: Event, hit: Event, compile: Compile
) -> OtherLabels | None:
    compared = [(n.graph.id, n.name, before.traced, n.traced) for before, n in nodes]
    compared.append((next(reversed(compile.graphs), ""), "", miss, hit))
    for graph, name, before, now in compared:
        then, today = users_labels(before.get("custom")), users_labels(now.get("custom"))
        if then != today:
            return OtherLabels(graph, name, then, today)
    return None


_Moves = dict[tuple[Any, ...], tuple[Any, ...]]


def _values(place: Place | Event | dict[str, Any], keys: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(place.get(key) for key in keys)


def _moves(nodes: list[tuple[Node, Node]], keys: tuple[str, ...]) -> _Moves | None:
    """Today's lines or modules by the earlier ones. None if that is not one for each."""
    moves: _Moves = {(None, None): (None, None)}
    for then, today in nodes:
        now = _values(today.traced, keys)
        if moves.setdefault(_values(then.traced, keys), now) != now:
            return None
    return {then: now for then, now in moves.items() if then != now}


def _as_of_today(value: Any, ids: dict[str, str], moves: dict[Any, Any]) -> Any:
    """Looks at every field, because owners and other nodes are named in many of them."""
    if isinstance(value, list):
        return [_as_of_today(each, ids, moves) for each in value]
    if not isinstance(value, dict):
        return ids.get(value, value) if isinstance(value, str) else value
    today = {
        name: each if name in _USERS_TEXT else _as_of_today(each, ids, moves)
        for name, each in value.items()
    }
    for keys, moved in moves.items():
        if moved and (now := moved.get(_values(value, keys))):
            today |= zip(keys, now, strict=True)
            today = {name: each for name, each in today.items() if each is not None}
    return today
