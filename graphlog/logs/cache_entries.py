"""Cuts out the events of each compile that missed a cache, and so made the entry that later runs
are served.
"""

from __future__ import annotations

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import cast

import msgspec

from graphlog.format.events import Event
from graphlog.logs.line_counts import LineCounts
from graphlog.logs.model import Process
from graphlog.logs.read_event import ReadEvent

# A purpose, and how many later graphs of the compile have that purpose.
GraphPlace = tuple[str, int]


def records_passes(started: Event) -> bool:
    return (
        isinstance(artifacts := started["settings"].get("artifacts"), list)
        and "passes" in artifacts
    )


class CompileSoFar:
    """The phases that are open in a compile, and the graphs that it has named."""

    def __init__(self) -> None:
        self.phases: list[str] = []
        self._graphs: dict[str, None] = {}

    def add(self, event: Event) -> None:
        if event["event"] == "phase.started":
            self.phases.append(event["phase"])
        elif event["event"] == "phase.finished":
            del self.phases[-1:]
        elif "graph" in event:
            self._graphs[event["graph"]] = None

    def graph_places(self) -> dict[str, GraphPlace]:
        """Ids differ from process to process, but the same graph has the same place, counted back
        from a lookup.
        """
        later: Counter[str] = Counter()
        places = {}
        for graph in reversed(self._graphs):
            purpose = graph.partition("-")[0]
            places[graph] = purpose, later[purpose]
            later[purpose] += 1
        return places


@dataclass(eq=False)
class Entry:
    """What happened between a miss and the end of the work that the cache then stores."""

    miss: Event
    earlier_graphs: dict[str, GraphPlace]  # those that its compile already had at the miss
    has_passes: bool
    graphs: set[str] = field(default_factory=set)  # every graph that its events are about
    phases: Counter[str] = field(default_factory=Counter)
    has_failed: bool = False
    _pending: list[Event] = field(default_factory=list)
    # compressed, since a run's entries are most of its log.
    _packed: list[bytes] = field(default_factory=list)

    def add(self, event: Event) -> None:
        self._pending.append(event)
        if "graph" in event:
            self.graphs.add(event["graph"])
        elif event["event"] == "phase.finished":
            self.phases[event["phase"]] += 1
            self.has_failed |= "error" in event
        if len(self._pending) > 2000:
            self.pack()

    def pack(self) -> None:
        self._packed.append(zlib.compress(msgspec.json.encode(self._pending), 1))
        self._pending = []

    def events(self) -> Iterable[Event]:
        for packed in self._packed:
            yield from msgspec.json.decode(zlib.decompress(packed))
        yield from (event.copy() for event in self._pending)

    @property
    def awaits_backward(self) -> bool:
        """AOTAutograd stores a training graph only once Inductor has compiled its backward too.

        With dynamic sizes, that happens straight after the forward, and there is no `backward`
        phase.
        """
        return (
            "partition" in self.phases
            and self.phases["inductor"] == 1
            and "backward" not in self.phases
        )


def entries_in(events: Iterable[Event]) -> list[Entry]:
    """The entries that were traced whole, by processes whose logs were neither filtered nor
    damaged.
    """
    processes: dict[Process, _Cutter] = {}
    cutters: list[_Cutter] = []  # a process id can be used again
    counts = LineCounts()
    for event in events:
        counts.add([event])
        process = Process.of(event)
        if event["event"] == "run.started":
            processes[process] = _Cutter(event)
            cutters.append(processes[process])
        elif cutter := processes.get(process):
            cutter.add(event)
    return [entry for cutter in cutters for entry in cutter.whole_entries()]


class _Cutter:
    """Follows one process."""

    def __init__(self, started: Event) -> None:
        settings = started["settings"]
        self._is_reliable = not settings.get("events") and not settings.get("modules")
        self._has_passes = records_passes(started)
        self._compiles: dict[str | None, CompileSoFar] = defaultdict(CompileSoFar)
        # Each with its depth in phases.
        self._open: dict[str | None, list[tuple[Entry, int]]] = defaultdict(list)
        self._backwards: dict[str | None, list[Event]] = {}  # the lazy ones that are being compiled
        self._closed: list[Entry] = []
        self._by_graph: dict[str, Entry] = {}  # the closed AOTAutograd entry that made each graph

    def whole_entries(self) -> list[Entry]:
        return [
            e
            for e in self._closed
            if self._is_reliable and not e.has_failed and not e.awaits_backward
        ]

    def add(self, event: Event) -> None:
        name, compile_id = event["event"], event.get("compile_id")
        if event["artifact"] == "run":
            self._is_reliable &= (
                name == "run.finished" and not cast(ReadEvent, event)["missing_lines"]
            )
            return
        if name == "compile.started":
            self._compiles.pop(compile_id, None)
        compile = self._compiles[compile_id]
        compile.add(event)
        is_in_an_entry = bool(self._open[compile_id])
        self._add_to_open_entries(event, len(compile.phases))
        starts_backward = name == "phase.started" and event["phase"] == "backward"
        if compile_id in self._backwards or (starts_backward and not is_in_an_entry):
            self._add_to_backward(event)
        elif not is_in_an_entry and (maker := self._by_graph.get(event.get("graph", ""))):
            maker.add(event)  # the graph was read again later
        # A bypassed compile stores nothing.
        is_miss = name == "cache.missed" and event["reason"] == "miss"
        if is_miss and (event["cache"] == "aot_autograd" or compile.phases[-1:] == ["inductor"]):
            entry = Entry(event, compile.graph_places(), self._has_passes)
            self._open[compile_id].append((entry, len(compile.phases)))

    def _add_to_open_entries(self, event: Event, depth: int) -> None:
        """An entry ends with the phase around its miss, or with the AOTAutograd phase that follows
        the miss.
        """
        open_entries = self._open[event.get("compile_id")]
        for entry, own_depth in list(open_entries):
            if depth >= own_depth:
                entry.add(event)
            if event["event"] != "phase.finished":
                continue
            if depth < own_depth or (depth == own_depth and event["phase"] == entry.miss["cache"]):
                entry.has_failed |= "error" in event
                entry.pack()
                open_entries.remove((entry, own_depth))
                self._closed.append(entry)
                if entry.miss["cache"] == "aot_autograd":
                    self._by_graph |= dict.fromkeys(
                        entry.graphs - entry.earlier_graphs.keys(), entry
                    )

    def _add_to_backward(self, event: Event) -> None:
        compile_id = event.get("compile_id")
        events = self._backwards.setdefault(compile_id, [])
        events.append(event)
        if event["event"] != "phase.finished" or event["phase"] != "backward":
            return
        del self._backwards[compile_id]
        # One compile can have several entries, as under DDP. Their backwards run in the reverse
        # order.
        named = (self._by_graph.get(each.get("graph", "")) for each in events)
        waiting = (
            e
            for e in reversed(self._closed)
            if e.miss.get("compile_id") == compile_id and e.awaits_backward
        )
        if entry := next(filter(None, named), None) or next(waiting, None):
            for each in events:
                entry.add(each)
            entry.pack()
