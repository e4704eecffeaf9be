"""Which thread made an autograd node.

Each thread numbers its nodes from a counter of its own. A CUDA backward runs on one of the engine's threads, and makes
nodes there for a checkpoint or a second derivative. A number may then be on two timelines, and a node does not say
which is its own. So each node is marked, in its `metadata`, while only one thread can have made it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from graphlog.probes.engine import NO_NUMBER
from graphlog.probes.timeline import Timeline, Timelines, Tracing

_KEY = "graphlog"


def are_several(timelines: Timelines) -> bool:
    """Whether any thread has made nodes, other than the one that began the trace."""
    return any(other.upto > other.first for other in timelines.all()[1:])


def find(tracing: Tracing, nodes: list[Any]) -> list[Timeline | None]:
    """The timeline of each node, or None if it is older than the trace or two threads could have made it."""
    timelines = tracing.timelines
    while timelines.unmarked:
        _mark(timelines.unmarked.pop(), timelines.all()[:1], {})
    _mark(nodes, timelines.all(), tracing.since)
    by_mark = {timeline.mark: timeline for timeline in timelines.all()}
    return [by_mark.get(node.metadata.get(_KEY)) if node._sequence_nr() < NO_NUMBER else None for node in nodes]


def _mark(nodes: Iterable[Any], timelines: list[Timeline], since: dict[Timeline, int]) -> None:
    new = {node: number for node in nodes if (number := node._sequence_nr()) < NO_NUMBER and _KEY not in node.metadata}
    claims = Counter(new.values())
    for node, number in new.items():
        makers = [each for each in timelines if each.first <= number < each.upto and number not in each.taken]
        if len(makers) > 1:  # a subgraph is traced on leaves of its own, so its backward reaches nothing older
            makers = [each for each in makers if number >= since.get(each, 0)]
        node.metadata[_KEY] = None
        if len(makers) == claims[number] == 1:
            node.metadata[_KEY] = makers[0].mark
            makers[0].taken.add(number)
