"""Which forward code was running when each autograd node was made.

Autograd numbers its nodes from a per-thread counter. Reading that counter whenever the tracing context is about
to change cuts the numbers into stretches, each with one owner.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from graphlog.encoding import Part
from graphlog.probes.engine import counter
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.views import Views

if TYPE_CHECKING:
    from graphlog.probes.backward import Running

_FunctionNode = torch.autograd.function.BackwardCFunction


class Timeline:
    """The autograd nodes made on one thread during one outermost trace."""

    def __init__(self, by_object: dict[int, Owner]) -> None:
        self.first = self.upto = counter()
        self.views = Views()
        self.taken: set[int] = set()  # the numbers of the nodes that `makers` has given to this one
        self._by_object = by_object
        self._owners: list[Owner | None] = []  # one for each number
        self._previous_ops: dict[int, Owner] = {}

    def close_stretch(self, upto: int, owner: Owner | None, previous_op: Owner | None) -> None:
        if previous_op:
            self._previous_ops |= dict.fromkeys(range(self.upto, upto), previous_op)
        while self.upto < upto:
            self._owners.append(owner)
            self.upto += 1

    def owner_of(self, node: Any, name: str, number: int) -> Owner | None:
        if not self.first <= number < self.upto:
            return None
        if self._by_object and isinstance(node, _FunctionNode) and id(node) in self._by_object:
            return self._by_object[id(node)]
        owner = self._owners[number - self.first]
        if "CopySlices" in name:  # the one kind that autograd makes after its op has been traced
            return self._previous_ops.get(number, owner)
        return self.views.owner_of(name, number, owner) if self.views.mutated else owner


class Timelines:
    """Those of all threads during one outermost trace."""

    def __init__(self) -> None:
        self.by_object: dict[int, Owner] = {}  # autograd.Function nodes and checkpoint frames, by id
        self.makers: dict[int, tuple[object, Timeline | None]] = {}  # by the id of a node's `metadata`, which it holds
        # The nodes of each backward under way that needed no `makers` at its start.
        self.undecided: list[list[Any]] = []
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


class Source(msgspec.Struct, eq=False):
    """The FX node that an Interpreter is running."""

    node: Any
    part: Part
    outer: Source | None
    is_plain: bool  # the usual case: one op of forward code, whose own metadata says all about it
    is_one_op: bool  # else it may run the user's code, and decorators there change the labels unseen
    evidence: Evidence | None = None  # if it is itself a backward node
    under: Running | None = None  # the autograd node that was running when it began
    owner: Owner | None = None  # a cache, for one op
    previous_op: Owner | None = None  # as in `Tracing`, for more than one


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
        self.around: list[dict[Any, Any]] = []  # the labels at the start of each backward under way
        self.functional = False
        self.home = self.timelines.here()  # that of the thread which began the trace
        self.since = {timeline: timeline.upto for timeline in self.timelines.all()}
