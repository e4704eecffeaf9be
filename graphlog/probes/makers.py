"""Which thread made an autograd node.

Each thread numbers its nodes from a counter of its own. A CUDA backward runs on one of the engine's threads, and makes
nodes there for a checkpoint or a second derivative. A number may then be on two timelines, and a node does not say
which is its own. So its maker is noted while only one thread can have made it. A node takes no weak reference and
must not be kept alive, so the note goes by its `metadata`, a dict that it keeps for life.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from graphlog.probes.engine import NO_NUMBER
from graphlog.probes.timeline import Timeline, Timelines, Tracing


def are_several(timelines: Timelines) -> bool:
    """Whether this thread or any that has made nodes is another than the one that began the trace."""
    home, *others = timelines.all()
    return bool(others) and (timelines.here() is not home or any(other.upto > other.first for other in others))


def find(tracing: Tracing, nodes: list[Any], least: int = 0) -> list[Timeline | None]:
    """The timeline of each node, or None if it is older than the trace or two threads could have made it.

    A node whose number is below `least`, and whose maker is not noted yet, counts as one that may be older.
    """
    timelines = tracing.timelines
    while timelines.undecided:
        _note(timelines, timelines.undecided.pop(), timelines.all()[:1], {}, 0)
    _note(timelines, nodes, timelines.all(), tracing.since, least)
    return [timelines.makers[id(node.metadata)][1] if node._sequence_nr() < NO_NUMBER else None for node in nodes]


def _note(
    timelines: Timelines, nodes: Iterable[Any], candidates: list[Timeline], since: dict[Timeline, int], least: int
) -> None:
    noted = timelines.makers
    new = {node: nr for node in nodes if (nr := node._sequence_nr()) < NO_NUMBER and id(node.metadata) not in noted}
    claims = Counter(new.values())
    for node, number in new.items():
        makers = [each for each in candidates if each.first <= number < each.upto and number not in each.taken]
        if len(makers) > 1:  # a subgraph is traced on leaves of its own, so its backward reaches nothing older
            makers = [each for each in makers if number >= since.get(each, 0)]
        maker = makers[0] if len(makers) == claims[number] == 1 and number >= least else None
        noted[id(node.metadata)] = node.metadata, maker
        if maker:
            maker.taken.add(number)
