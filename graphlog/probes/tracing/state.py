"""What the probes remember between two calls.

It is kept beside PyTorch's objects, and never stored in them.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from graphlog.format.events import Event, Place
from graphlog.probes.tracing.evidence import Evidence, Owner
from graphlog.probes.tracing.timeline import Timeline, Timelines
from graphlog.recording.spans import Span


@dataclass(eq=False, slots=True)
class GraphState:
    """One FX graph.

    It is dropped with the graph, so it must not refer to the graph once the trace has ended.
    """

    id: str
    purpose: str
    parent: GraphState | None  # the graph that was being traced when this one began
    fields: Event  # those that every event about this graph has
    span: Span
    thread: int
    quoted_lines: set[tuple[str, int]]  # the source lines whose text is in the log
    node_count: int = 0
    is_open: bool = False  # between `graph.started` and `graph.finished`
    trace: TraceState | None = None  # while Tracer.trace runs
    # While Dynamo is still adding their metadata.
    unfinished_nodes: list[tuple[Any, list[str]]] | None = None
    # By name, for the nodes made during a backward.
    evidence: dict[str, Evidence] = field(default_factory=dict)
    # By name, the first node in the forward() of each autograd.Function, with that Function's
    # owner.
    first_in_function: dict[str, Owner] = field(default_factory=dict)
    # By name, where the labels are not the owner's.
    seen_in: dict[str, Place] = field(default_factory=dict)  # of nodes that are not yet logged
    forward_owners: dict[str, Owner] = field(default_factory=dict)
    # By name, the nodes within which annotate() ran: the labels that each had before, and the keys
    # that were written.
    annotated: dict[str, tuple[dict[Any, Any], set[Any]]] = field(default_factory=dict)
    # Each node's event, until Dynamo hands its graph over.
    logged: dict[weakref.ref[Any], Event] | None = None
    # The code that asked for the trace copies labels to the backward itself.
    has_own_copy_step: bool = False
    repairs: list[Event] = field(default_factory=list)  # those that `repair()` has yet to return
    # Their callbacks drop this state.
    references: list[weakref.ref[Any]] = field(default_factory=list)


class TraceState:
    """One call of Tracer.trace. It is dropped when that call returns."""

    def __init__(self, graph: GraphState, tracer: Any, outer: TraceState | None) -> None:
        self.graph = graph
        self.tracer = tracer
        self.timelines: Timelines = outer.timelines if outer else Timelines()
        self.timeline = self.timelines.of_this_thread()  # that of the thread which began the trace
        self.first_numbers: dict[Timeline, int] = {
            timeline: timeline.end for timeline in self.timelines.all()
        }
        # Plain make_fx keeps no module stack, so we keep one, in the form of `nn_module_stack`.
        self.module_stack: dict[str, tuple[str, type]] = dict(outer.module_stack) if outer else {}
        # By the id of the module.
        self.module_paths: dict[int, str] = outer.module_paths if outer else {}
        self.interpreted: InterpretedNode | None = None
        # In plain Python code, where no Interpreter marks the end of an op.
        self.previous_op: Owner | None = None
        # The node of another graph whose generated code made the latest node.
        self.generated_node: Any = None
        # The code of a Function.forward that has traced nothing yet.
        self.applying: tuple[object, Owner] | None = None
        # The calls of checkpoint() that are being run again.
        self.checkpoints: list[Owner | None] = []
        self.labels_around_backward: list[dict[Any, Any]] = []  # for each backward under way
        self.is_in_own_backward = False  # AOTAutograd has begun the joint graph's backward
        self.is_functional = False


@dataclass(eq=False, slots=True)
class InterpretedNode:
    """The FX node that an Interpreter is running."""

    node: Any
    fields: Event  # `origin_graph` and `origin_node`
    outer: InterpretedNode | None
    # Otherwise it may run the user's code, where a decorator can change the labels unnoticed.
    is_one_op: bool
    evidence: Evidence | None  # if it is itself a backward node
    grad_fn: RunningGradFn | None  # the autograd node that was running when it began
    owner: Owner | None = None  # remembered while it is one op and the labels stay the same
    # The labels that an earlier run left in it; see ownership/forward.py.
    leaked: dict[Any, Any] | None = None
    previous_op: Owner | None = None  # as in TraceState, if it is more than one op


@dataclass(eq=False, slots=True)
class RunningGradFn:
    """An autograd node of a backward that is being traced."""

    trace: TraceState
    role: str
    fields: Event  # `grad_fn` and `grad_fn_seq_nr`
    owner: Owner | None
    is_leaf: bool
    reruns_forward: bool
    evidence: Evidence | None = None  # shared by its FX nodes that have no labels of their own
    # For each tensor that it adds a gradient to, the owners of the code that made and that used
    # that tensor.
    shared: tuple[list[Owner | None], ...] = ()
    # From then until the next autograd node starts, the engine is adding up gradients.
    is_done: bool = False

    def finish(self, grad_inputs: object, grad_outputs: object) -> None:
        """The autograd node's last post-hook."""
        self.is_done = True


@dataclass(eq=False, slots=True)
class AnnotateBlock:
    """An open `with annotate(...)`."""

    labels: dict[Any, Any]
    grad_fn: RunningGradFn | None  # the autograd node that was running when it was opened
    thread: int
    within: InterpretedNode | None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.traces: list[TraceState] = []  # the outermost comes first
        self.dynamo_graphs: list[list[GraphState]] = []  # for each compile under way
        # The timers of PyTorch that are running, each with its open span.
        self.phases: list[tuple[str, Any]] = []
        self.donors: dict[int, Any] | None = None  # by seq_nr: the table of the copy step under way


class ProbeState:
    def __init__(self) -> None:
        self.thread = _ThreadState()
        self.graph_numbers = itertools.count()
        self.graphs: dict[int, GraphState] = {}  # by the id of the graph
        self.outermost_traces: list[TraceState] = []  # on all threads
        # By autograd node, for the backwards under way.
        self.grad_fns: dict[Any, RunningGradFn] = {}
        self.annotate_blocks: list[AnnotateBlock] = []  # on all threads
        self.threads: set[int] = set()  # those that have traced or set a label
        # Tracing state that was left set, with the graph that left it.
        self.leaked_by: dict[str, str | None] = {}
        # By compile id, since a backward is compiled after its compile ends.
        self.compile_spans: dict[str, Span] = {}
        self.torch_artifacts: set[str] = set()  # the NAME of each `torch:NAME` that is on
        self.is_repairing = False
        self.repaired_compiles: weakref.WeakSet[Any] = weakref.WeakSet()  # their TracingContexts


state = ProbeState()
