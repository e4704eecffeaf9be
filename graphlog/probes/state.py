"""PyTorch's tracing state is global. This notices when a trace sees some that is not its own."""

from __future__ import annotations

import sys
import threading
from typing import Any

from torch.fx import traceback as fx_traceback

from graphlog import hub
from graphlog.events import Event
from graphlog.labels import users_labels
from graphlog.probes.backward import Running
from graphlog.probes.engine import current_autograd_node
from graphlog.probes.graphs import Traced, threads
from graphlog.values import clean_labels, clean_text

root_traces: list[Traced] = []  # the outermost traces under way, on all threads
_left_by: dict[str, str | None] = {}


class Block:
    """An open `with annotate(...)`."""

    __slots__ = ("labels", "thread", "under")

    def __init__(self, labels: dict[Any, Any], under: Running | None) -> None:
        self.labels, self.under, self.thread = labels, under, threading.get_ident()


blocks: list[Block] = []


def open_block(labels: object, under: Running | None) -> Block:
    block = Block(users_labels(labels) if isinstance(labels, dict) else {}, under)
    threads.add(block.thread)
    blocks.append(block)
    return block


def close_block(block: Block) -> None:
    blocks.remove(block)


def labels_written_under(entry: Running) -> dict[Any, Any]:
    written = {key: value for block in blocks if block.under is entry for key, value in block.labels.items()}
    tracing = entry.graph.tracing
    if tracing and tracing.around and not (tracing.source and tracing.source.under is entry):
        # A decorator opens no block. Its labels are those that nothing else accounts for.
        known = [tracing.around[-1], *(block.labels for block in blocks)]
        for key, value in users_labels(fx_traceback.current_meta.get("custom")).items():
            if not any(key in labels and labels[key] is value for labels in known):
                written[key] = value
    return written


def thread_name(ident: int) -> str:
    return clean_text(next((t.name for t in threading.enumerate() if t.ident == ident), f"thread {ident}"))


def foreign_labels(graph: Traced, custom: object) -> list[Event]:
    """The labels on a new node that were last set by a thread which is not tracing it."""
    ours = (graph.thread, threading.get_ident())
    for block in blocks:
        if block.thread not in ours:
            break
    else:
        return []
    setters = {key: (block.thread, value) for block in blocks[:] for key, value in clean_labels(block.labels).items()}
    by_thread: dict[int, dict[str, Any]] = {}
    for key, value in clean_labels(custom).items():
        if key in setters and setters[key][0] not in ours and setters[key][1] == value:
            by_thread.setdefault(setters[key][0], {})[key] = value
    return [{"what": "custom", "thread": thread_name(thread), "leaked": labels} for thread, labels in by_thread.items()]


def foreign_source(graph: Traced) -> str | None:
    """The name of another thread whose Interpreter has replaced the one global `current_meta` under us."""
    for other in root_traces:
        if other.thread not in (graph.thread, threading.get_ident()) and other.tracing and other.tracing.source:
            origin = fx_traceback.current_meta.get("from_node")
            if origin and origin[0].graph_id == id(other.tracing.source.node.graph):
                return thread_name(other.thread)
    return None


def _left_set() -> list[str]:
    """The state that only a backward under way should have set."""
    context = fx_traceback.current_meta
    found = [key for key in ("grad_fn_seq_nr", "partitioner_tag", "autograd_backward") if context.get(key)]
    if fx_traceback.GRADIENT_ACC_SPECIAL_STACK in (context.get("stack_trace") or ""):
        found.append("stack_trace")
    if fx_traceback.current_replay_node is not None:
        found.append("current_replay_node")
    if getattr(sys.modules.get("torch._functorch._aot_autograd.logging_utils"), "callback_set", False):
        found.append("callback_set")
    return found


def root_trace_starts(graph: Traced) -> None:
    global _left_by
    root_traces.append(graph)
    if len(root_traces) > 1 or current_autograd_node() is not None:
        return
    _left_by = {what: _left_by.get(what) for what in _left_set()}
    for what, culprit in () if graph.quiet else _left_by.items():
        event = graph.fields | {"event": "state.leaked", "what": what}
        hub.emit([event | {"left_by": culprit} if culprit else event], graph.span)


def root_trace_ends(graph: Traced) -> None:
    global _left_by
    root_traces.remove(graph)
    if not root_traces:
        _left_by = {what: _left_by.get(what, graph.id) for what in _left_set()}
