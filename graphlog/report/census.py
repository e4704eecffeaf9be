"""Puts each compile together with what came much later, which a node's story may need.

That is a lazily compiled backward, or the repair of a make_fx graph. A first pass counts the events, so that the
second can let go of each compile as soon as it is whole.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

from graphlog.analysis.model import Process, Unit, units
from graphlog.events import Event

_Compile = tuple[str, int, int, str]  # a process's fields, and the compile id


class Census:
    def __init__(self) -> None:
        self._sizes: Counter[_Compile] = Counter()
        self._repairs: dict[tuple[Process, str], list[Event]] = defaultdict(list)

    def count(self, events: Iterable[Event]) -> Iterator[Event]:
        """The first pass. It hands the events on, so it can share its pass with another reader."""
        for event in events:
            if "compile_id" in event:
                self._sizes[event["run"], event["rank"], event["pid"], event["compile_id"]] += 1
            elif event["event"] == "meta.repaired":
                self._repairs[Process.of(event), event["graph"]].append(event)
            yield event

    def visit(self, events: Iterable[Event], visitor: Callable[[Unit], None]) -> None:
        """The second pass."""
        for unit in units(self._outside_compiles(events, visitor)):
            for graph in list(unit.graphs):
                for repair in self._repairs.pop((unit.process, graph), ()):
                    unit.add(repair)
            visitor(unit)

    def _outside_compiles(self, events: Iterable[Event], visitor: Callable[[Unit], None]) -> Iterator[Event]:
        compiles: dict[_Compile, Unit] = {}
        for event in events:
            if "compile_id" in event:
                key = (event["run"], event["rank"], event["pid"], event["compile_id"])
                (compiles.get(key) or compiles.setdefault(key, Unit(Process.of(event), key[3]))).add(event)
                self._sizes[key] -= 1
                if not self._sizes[key]:
                    visitor(compiles.pop(key))
            elif event["event"] != "meta.repaired":
                yield event
        for unit in compiles.values():  # of a log that grew between the passes
            visitor(unit)
