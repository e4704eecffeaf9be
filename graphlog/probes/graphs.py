"""What we know about each traced graph. It is kept beside the graph, never in it, and dies with it."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from graphlog import hub, spans
from graphlog.encoding import Part, fields_in, part_of, quoted
from graphlog.notices import describe
from graphlog.pens import NO_PEN
from graphlog.probes.patching import catch_up
from graphlog.probes.places import OWN_DIR, TORCH_DIR, source_seen
from graphlog.values import clean_text

if TYPE_CHECKING:
    from graphlog.probes.evidence import Evidence, Owner
    from graphlog.probes.timeline import Tracing

threads: set[int] = set()  # all that have traced or set a label. With only one, nothing can leak between them
_numbers = itertools.count()
_CALLERS = {
    "aot_dispatch_autograd_graph": "joint",
    "aot_dispatch_base_graph": "inference",
    "_export_to_aten_ir_make_fx": "export",
    "trace_subgraph": "subgraph",
    "trace_subgraph_custom_decomp": "subgraph",
}
_PLUMBING = tuple(TORCH_DIR + name for name in ("fx", "_compile.py", "_dynamo/eval_frame.py", "utils"))
# Graphs of PyTorch's own making: only the nodes that it numbers are worth a line.
_QUIET = frozenset({"pattern", "internal", "other"})


class Traced:
    """One graph. It must not refer to the graph or its nodes once the trace has ended."""

    def __init__(self, purpose: str, parent: Traced | None = None) -> None:
        self.id = f"{purpose}-{next(_numbers)}"
        self.purpose = purpose
        self.parent = parent
        self.quiet = purpose in _QUIET
        self.fields = hub.in_compile({"graph": self.id, "purpose": purpose})
        self.thread = threading.get_ident()
        threads.add(self.thread)
        self.span = spans.Span(spans.current.span)
        if parent and parent.thread != self.thread:  # on the engine's thread, which knows no compile and no span
            self.fields = parent.fields | self.fields
            self.span.parent = parent.span
        self.part = part_of(self.fields)
        self.refs: list[weakref.ref[Any]] = []  # they take it out of `known`
        self.node_count = 0
        self.open = False
        self.pen = NO_PEN
        self.head = ""  # with that pen, a line's text from its time to its node's name
        self.lines: set[Part] = parent.lines if parent else {""}  # those quoted so far
        self.tracing: Tracing | None = None  # while Tracer.trace runs
        self.waiting: list[tuple[Any, ...]] | None = None  # new nodes, while Dynamo is still filling them in
        self.evidence: dict[str, Evidence] = {}  # by node name, for nodes made during a backward
        self.inside: dict[str, Owner] = {}  # the first node of each autograd.Function's forward()

    def start(self) -> None:
        self.open = True
        event = self.fields | {"event": "graph.started"}
        if self.parent:
            event["parent_graph"] = self.parent.id
        hub.start(event, self.span)

    def finish(self, error: BaseException | None = None, root: Any = None) -> None:
        if self.open:
            self.open = False
            event = self.fields | {"event": "graph.finished", "node_count": self.node_count}
            if error:
                event["error"] = clean_text(describe(error))
            elif root is not None and (held := {path: of_graph(g).id for path, g in with_subgraphs(root) if path}):
                event["subgraphs"] = held
            hub.finish(event, self.span)

    def quote(self, line: Part) -> None:
        """The text of a source line the first time it is named, so that the log reads well on another machine."""
        self.lines.add(line)
        where = fields_in(line)
        if hub.recordings and (seen := source_seen(where["file"], where["line"])):
            hub.emit_node("source.seen", None, f'{self.part}{line},"text":{quoted(seen["text"])}', self.span)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.traces: list[Traced] = []  # the Tracer.trace calls under way, outermost first
        self.dynamo_graphs: list[list[Traced]] = []  # per compile under way


thread = _Thread()
known: dict[int, Traced] = {}  # by the graph's id, which is much quicker than a WeakKeyDictionary


def register(graph: Any, traced: Traced) -> Traced:
    traced.refs.append(weakref.ref(graph, functools.partial(known.pop, id(graph))))
    known[id(graph)] = traced
    return traced


def of_graph(graph: Any) -> Traced:
    """A graph that no tracer made, such as a copy, gets an id here."""
    return known.get(id(graph)) or register(graph, Traced("untraced"))


def of_tracer(tracer: Any) -> Traced:
    """The graph that `tracer` builds, at its first node."""
    traces = thread.traces
    if traces and (tracing := traces[-1].tracing) and tracing.tracer is tracer:
        traced = traces[-1]
    elif type(tracer).__name__ == "SubgraphTracer":
        catch_up()
        parent = known.get(id(tracer.parent.graph)) if tracer.parent else None
        traced = Traced("dynamo_subgraph" if tracer.parent else "dynamo", parent)
        traced.start()
        if thread.dynamo_graphs:
            thread.dynamo_graphs[-1].append(traced)
    elif any(frame.f_code.co_name == "begin_capture" for frame in _callers(8)):
        traced = Traced("compiled_autograd")
        traced.start()
    else:
        is_pattern = torch.fx.traceback.has_preserved_node_meta() and purpose_of(tracer, None) == "pattern"
        traced = Traced("pattern" if is_pattern else "other")
    return register(tracer.graph, traced)


def purpose_of(tracer: Any, parent: Traced | None) -> str:
    """What the trace that is starting is for, from who asked for it."""
    purpose = caller = None
    for frame in _callers(80):
        code = frame.f_code
        if code.co_filename.startswith(TORCH_DIR):
            if code.co_filename.endswith("pattern_matcher.py"):
                return "pattern"
            purpose = purpose or _CALLERS.get(code.co_name)
            if code.co_name == "trace" and code.co_filename.endswith("_symbolic_trace.py") and caller:
                break  # the rest of the stack is the parent's
        if caller is None and not code.co_filename.startswith((*_PLUMBING, OWN_DIR)):
            caller = code.co_filename
    if parent and parent.purpose == "pattern":
        return "pattern"
    if purpose:
        return purpose
    if caller is None or caller.startswith(TORCH_DIR):
        return "subgraph" if parent else "internal"
    return "make_fx" if isinstance(tracer, torch.fx.experimental.proxy_tensor.PythonKeyTracer) else "symbolic_trace"


def _callers(limit: int) -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame and limit:
        yield frame
        frame, limit = frame.f_back, limit - 1


def with_subgraphs(graph_module: Any) -> Iterator[tuple[str, Any]]:
    """Each graph in a module, once, with its path."""
    for path, module in graph_module.named_modules():
        if isinstance(module, torch.fx.GraphModule):
            yield path, module.graph
