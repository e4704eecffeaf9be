"""Notices when a trace sees tracing state that it did not set.

PyTorch keeps that state in globals.
"""

from __future__ import annotations

import threading
from typing import Any

from torch.fx import traceback as fx_traceback

from graphlog.format.events import Event
from graphlog.format.graph_purposes import TORCH_INTERNAL
from graphlog.format.sanitize import sanitize_labels, sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.tracing.state import GraphState, TraceState, state
from graphlog.recording import dispatcher


def outermost_trace_starts(trace: TraceState) -> None:
    """Reports the state that an earlier backward left set."""
    state.outermost_traces.append(trace)
    if len(state.outermost_traces) > 1 or torch_api.current_autograd_node() is not None:
        return
    graph = trace.graph
    state.leaked_by = {
        what: state.leaked_by.get(what) for what in torch_api.backward_state_that_is_set()
    }
    for what, left_by in () if graph.purpose in TORCH_INTERNAL else state.leaked_by.items():
        event = graph.fields | {"event": "state.leaked", "what": what}
        dispatcher.emit([event | {"left_by": left_by} if left_by else event], graph.span)


def outermost_trace_ends(trace: TraceState) -> None:
    state.outermost_traces.remove(trace)
    if not state.outermost_traces:
        left_set = torch_api.backward_state_that_is_set()
        state.leaked_by = {what: state.leaked_by.get(what, trace.graph.id) for what in left_set}


def from_other_threads(graph: GraphState, meta: dict[str, Any]) -> list[Event]:
    """A `state.leaked` event for each thing that a new node has from a thread which is not tracing
    it.
    """
    ours = (graph.thread, threading.get_ident())
    found = _leaked_labels(ours, meta["custom"]) if meta.get("custom") is not None else []
    if "seq_nr" in meta and (thread := _thread_that_replaced_the_context(ours)):
        found.append(
            {"event": "state.leaked", "what": "current_meta", "thread": _thread_name(thread)}
        )
    return found


def _leaked_labels(ours: tuple[int, int], custom: object) -> list[Event]:
    blocks = state.annotate_blocks[:]
    if all(block.thread in ours for block in blocks):
        return []
    last_set = {
        key: (block.thread, value)
        for block in blocks
        for key, value in sanitize_labels(block.labels).items()
    }
    by_thread: dict[int, dict[str, Any]] = {}
    for key, value in sanitize_labels(custom).items():
        if key in last_set and last_set[key][0] not in ours and last_set[key][1] == value:
            by_thread.setdefault(last_set[key][0], {})[key] = value
    return [
        {
            "event": "state.leaked",
            "what": "custom",
            "thread": _thread_name(thread),
            "leaked": labels,
        }
        for thread, labels in by_thread.items()
    ]


def _thread_that_replaced_the_context(ours: tuple[int, int]) -> int | None:
    """An Interpreter on another thread replaces the one global `current_meta` for each node that it
    runs.
    """
    origin = fx_traceback.current_meta.get("from_node")
    for other in state.outermost_traces if origin else ():
        interpreted = other.interpreted
        if (
            other.graph.thread not in ours
            and interpreted
            and origin[0].graph_id == id(interpreted.node.graph)
        ):
            return other.graph.thread
    return None


def _thread_name(ident: int) -> str:
    return sanitize_text(
        next((t.name for t in threading.enumerate() if t.ident == ident), f"thread {ident}")
    )
