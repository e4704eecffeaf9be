"""Which forward code was running when each autograd node was made.

Autograd numbers its nodes from a per-thread counter. Reading that counter whenever the tracing context is about
to change cuts the numbers into stretches, each with one owner.
"""

from __future__ import annotations

import itertools
import threading
from bisect import bisect_right
from typing import TYPE_CHECKING, Any

import torch

from graphlog.encoding import quoted
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.views import Views

if TYPE_CHECKING:
    from graphlog.probes.backward import Running
    from graphlog.probes.graphs import Traced

counter = torch._C._autograd._get_sequence_nr
NO_NUMBER = 2**63  # AccumulateGrad's is the largest there is
_marks = itertools.count()


class Timeline:
    """The autograd nodes made on one thread during one outermost trace."""

    def __init__(self, by_object: dict[int, Owner]) -> None:
        self.first = self.upto = counter()
        self.views = Views()
        self.mark = next(_marks)
        self.taken: set[int] = set()  # the numbers of the nodes that `makers` has given that mark
        self._by_object = by_object
        self._ends: list[int] = []
        self._owners: list[tuple[Owner | None, Owner | None]] = []

    def close_stretch(self, upto: int, owner: Owner | None, previous_op: Owner | None) -> None:
        self.upto = upto
        self._ends.append(upto)
        self._owners.append((owner, previous_op or owner))

    def owner_of(self, node: Any, name: str, number: int) -> Owner | None:
        if not self.first <= number < self.upto:
            return None
        if id(node) in self._by_object and isinstance(node, torch.autograd.function.BackwardCFunction):
            return self._by_object[id(node)]
        owner, previous_op = self._owners[bisect_right(self._ends, number)]
        if name.endswith("CopySlices"):  # the one kind that autograd makes after its op has been traced
            return previous_op
        return self.views.owner_of(name, number, owner) if self.views.mutated else owner


class Timelines:
    """Those of all threads during one outermost trace."""

    def __init__(self) -> None:
        self.by_object: dict[int, Owner] = {}  # autograd.Function nodes and checkpoint frames, by id
        self.unmarked: list[list[Any]] = []  # the nodes of each backward under way that needed no `makers` at its start
        self._by_thread: dict[int, Timeline] = {}

    def here(self) -> Timeline:
        thread = threading.get_ident()
        timeline = self._by_thread.get(thread)
        if timeline is None:
            timeline = self._by_thread[thread] = Timeline(self.by_object)
        return timeline

    def all(self) -> list[Timeline]:
        """That of the thread which began the trace comes first."""
        return [*self._by_thread.values()]


class Source:
    """The FX node that an Interpreter is running."""

    __slots__ = ("evidence", "is_plain", "node", "outer", "owner", "part", "under")

    def __init__(
        self, node: Any, graph: Traced, origin: Traced, evidence: Evidence | None, under: Running | None
    ) -> None:
        self.node = node
        self.outer: Source | None = graph.tracing.source if graph.tracing else None
        self.part = f',"origin_graph":"{origin.id}","origin_node":{quoted(node.name)}'
        self.evidence = evidence  # if it is itself a backward node
        self.under = under  # the autograd node that was running when it began
        self.owner: Owner | None = None  # a cache
        # The usual case: forward code whose own metadata says all about it.
        self.is_plain = not (evidence or under or graph.parent) and bool(node.meta.get("nn_module_stack"))


class Tracing:
    """The state of one Tracer.trace call, dropped when it returns."""

    def __init__(self, tracer: Any, outer: Tracing | None) -> None:
        self.tracer = tracer
        self.timelines: Timelines = outer.timelines if outer else Timelines()
        self.module_names: dict[int, str] = outer.module_names if outer else {}
        self.modules: dict[str, tuple[str, type]] = dict(outer.modules) if outer else {}  # as in nn_module_stack
        self.source: Source | None = None
        self.previous_op: Owner | None = None  # in plain Python code, where no Interpreter marks an op's end
        self.applying: tuple[int, Owner] | None = None  # the frame of a Function.apply that has traced nothing yet
        self.recomputing: list[Owner | None] = []  # the calls of checkpoint() that are being run again
        self.functional = False
        self.home = self.timelines.here()  # that of the thread which began the trace
        self.since = {timeline: timeline.upto for timeline in self.timelines.all()}
