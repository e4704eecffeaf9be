"""Finds out which thread made an autograd node.

Each thread numbers its nodes from a counter of its own. A CUDA backward runs on one of the engine's
threads, and makes nodes there for a checkpoint or a second derivative. The same number can then be
on two timelines, and a node does not say which is its own. So we note a node's timeline while only
one thread can have made it. A node cannot be referred to weakly and must not be kept alive, so the
note is kept under its `metadata`, a dict that the node has for life.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from graphlog.probes.torch_api import NO_NUMBER
from graphlog.probes.tracing.state import TraceState
from graphlog.probes.tracing.timeline import Timeline, Timelines


def are_several(timelines: Timelines) -> bool:
    """Whether a thread other than the one that began the trace is running now, or has made autograd
    nodes.
    """
    first, *others = timelines.all()
    return bool(others) and (
        timelines.of_this_thread() is not first or any(t.end > t.start for t in others)
    )


def timelines_of(trace: TraceState, nodes: list[Any], least: int = 0) -> list[Timeline | None]:
    """The timeline of each node, or None if the node is older than the trace or two threads could
    have made it.

    A node that has no note yet, and whose number is below `least`, counts as one that may be older.
    """
    timelines = trace.timelines
    while timelines.unclaimed:
        _claim(timelines, timelines.unclaimed.pop(), timelines.all()[:1], {}, 0)
    _claim(timelines, nodes, timelines.all(), trace.first_numbers, least)
    return [
        timelines.by_metadata[id(node.metadata)][1] if node._sequence_nr() < NO_NUMBER else None
        for node in nodes
    ]


def _claim(
    timelines: Timelines,
    nodes: Iterable[Any],
    candidates: list[Timeline],
    since: dict[Timeline, int],
    least: int,
) -> None:
    noted = timelines.by_metadata
    new = {
        node: nr
        for node in nodes
        if (nr := node._sequence_nr()) < NO_NUMBER and id(node.metadata) not in noted
    }
    nodes_with = Counter(new.values())
    for node, number in new.items():
        possible = [
            each
            for each in candidates
            if each.start <= number < each.end and number not in each.claimed
        ]
        # A subgraph is traced on leaves of its own, so its backward reaches nothing older.
        if len(possible) > 1:
            possible = [each for each in possible if number >= since.get(each, 0)]
        timeline = (
            possible[0] if len(possible) == nodes_with[number] == 1 and number >= least else None
        )
        noted[id(node.metadata)] = node.metadata, timeline
        if timeline:
            timeline.claimed.add(number)
