"""Which forward code was running when each autograd node was made.

Autograd numbers its nodes from a counter, of which each thread has its own. We read that counter
whenever the tracing context is about to change. The numbers given out since the last reading belong
to the context that is ending.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from graphlog.probes import torch_api
from graphlog.probes.tracing.evidence import Owner
from graphlog.probes.tracing.views import Views

_FunctionNode = torch.autograd.function.BackwardCFunction


class Timeline:
    """The owners of the autograd nodes that one thread made during one outermost trace."""

    def __init__(self, owners_by_object: dict[int, Owner]) -> None:
        # The numbers in this range have been given an owner.
        self.start = self.end = torch_api.next_sequence_nr()
        self.views = Views()
        # The numbers whose autograd node is known to be this thread's.
        self.claimed: set[int] = set()
        self._owners_by_object = owners_by_object
        self._owners: list[Owner | None] = []  # one for each number
        self._previous_ops: dict[int, Owner] = {}

    def extend(self, end: int, owner: Owner | None, previous_op: Owner | None) -> None:
        if previous_op:
            self._previous_ops |= dict.fromkeys(range(self.end, end), previous_op)
        while self.end < end:
            self._owners.append(owner)
            self.end += 1

    def owner_of(self, node: Any, name: str, number: int) -> Owner | None:
        if not self.start <= number < self.end:
            return None
        if (
            self._owners_by_object
            and isinstance(node, _FunctionNode)
            and id(node) in self._owners_by_object
        ):
            return self._owners_by_object[id(node)]
        owner = self._owners[number - self.start]
        # The one kind of node that autograd makes after its op has been traced.
        if torch_api.is_copy_slices(name):
            return self._previous_ops.get(number, owner)
        return self.views.owner_of(name, number, owner) if self.views.mutated else owner


class Timelines:
    """The timelines of all threads during one outermost trace."""

    def __init__(self) -> None:
        # For autograd.Function nodes and checkpoint frames, by their id.
        self.owners_by_object: dict[int, Owner] = {}
        # These two serve ownership/threads.py. The first has, by the id of an autograd node's
        # `metadata`, that dict and the timeline which made the node. The second has the nodes of
        # the backwards that began
        # with one thread.
        self.by_metadata: dict[int, tuple[object, Timeline | None]] = {}
        self.unclaimed: list[list[Any]] = []
        self.backwards = 0  # the calls of the engine so far
        self._by_thread: dict[int, Timeline] = {}

    def of_this_thread(self) -> Timeline:
        thread = threading.get_ident()
        timeline = self._by_thread.get(thread)
        if timeline is None:
            timeline = self._by_thread[thread] = Timeline(self.owners_by_object)
        return timeline

    def all(self) -> list[Timeline]:
        """The first is that of the thread which began the trace."""
        return [*self._by_thread.values()]
