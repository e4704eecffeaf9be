"""Decides which of a process's graphs make up one step, so that their saved tensors can be added
up.

The log shows compiles and not calls. A step is taken to call each compiled function once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphlog.analysis.memory.listings import Listing
from graphlog.analysis.memory.tensors import Tensor
from graphlog.format.events import Event


@dataclass(eq=False)
class GraphMemory:
    listing: Listing
    tensors: list[Tensor]

    @cached_property
    def saved(self) -> int:
        return sum(
            tensor.bytes or 0
            for tensor in self.tensors
            if not tensor.is_recomputed and not tensor.is_free
        )


def total_saved(graphs: Iterable[GraphMemory]) -> int:
    return sum(graph.saved for graph in graphs)


def largest_step(graphs: Sequence[GraphMemory], compiles: Sequence[Event]) -> list[GraphMemory]:
    """The graphs to add up. `compiles` are the `compile.started` events of the process.

    Graphs that cannot run in one step are alternatives, and the one that saves most is taken. Such
    are the compiles of one function, the graphs before and after torch.compiler.reset(), and graphs
    that each hold a whole step.
    """
    resets = _times_of_resets(compiles)

    def program(listing: Listing) -> Hashable:
        return (
            listing.graph
            if listing.is_whole_step
            else sum(ts <= listing.started.get("ts", 0) for ts in resets)
        )

    def largest_of_each_function(graphs: list[GraphMemory]) -> list[GraphMemory]:
        functions = _grouped(graphs, _function)
        return [
            graph
            for each in functions
            for graph in _largest(_grouped(each, lambda listing: listing.compile_id))
        ]

    return _largest([largest_of_each_function(each) for each in _grouped(graphs, program)])


def _function(listing: Listing) -> Hashable:
    """A compile id such as `3/1` is the second compile of frame 3. One frame can be the forward of
    several modules.
    """
    if not listing.compile_id:
        return listing.graph
    frame = listing.compile_id.rpartition("/")[0]
    return frame, listing.started.get("function"), listing.started.get("compiled_module")


def _times_of_resets(compiles: Sequence[Event]) -> list[int]:
    """Compile ids start again after a reset."""
    times = []
    seen: set[str | None] = set()
    for event in sorted(compiles, key=lambda event: event["ts"]):
        if event.get("compile_id") in seen:
            times.append(event["ts"])
            seen.clear()
        seen.add(event.get("compile_id"))
    return times


def _grouped(
    graphs: Iterable[GraphMemory], key: Callable[[Listing], Hashable]
) -> list[list[GraphMemory]]:
    groups: dict[Hashable, list[GraphMemory]] = {}
    for graph in graphs:
        groups.setdefault(key(graph.listing), []).append(graph)
    return list(groups.values())


def _largest(alternatives: list[list[GraphMemory]]) -> list[GraphMemory]:
    """Of equal ones, the last."""
    return max(reversed(alternatives), key=total_saved, default=[])
