"""Finds the true owner of each node made during a backward. docs/ownership.md explains the method."""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.labels import is_users, same, users_labels
from graphlog.probes import graphs, state
from graphlog.probes.backward import Running, running
from graphlog.probes.engine import counter, current_autograd_node
from graphlog.probes.evidence import NOTHING, Evidence, Owner
from graphlog.probes.graphs import Traced
from graphlog.probes.places import caller
from graphlog.probes.timeline import Source, Tracing

_thread = graphs.thread


def current_graph() -> Traced | None:
    """The graph being traced. A CUDA backward runs on autograd's own threads, which began no trace."""
    if traces := _thread.traces:
        return traces[-1]
    entry = running.get(current_autograd_node()) if running else None
    return entry.graph if entry else None


def running_in(graph: Traced) -> Running | None:
    """A subgraph traced within a backward does not belong, as a whole, to the autograd node that traces it."""
    entry = running.get(current_autograd_node()) if running else None
    return entry if entry and entry.graph is graph else None


def inherited(graph: Traced, node: Any) -> Evidence | None:
    """A retrace of a backward is still that backward, unless AOTAutograd takes it for a new forward."""
    origin = graphs.known.get(id(node.graph)) if isinstance(node, torch.fx.Node) else None
    if origin is None or not origin.evidence or graph.purpose in ("joint", "inference"):
        return None
    return origin.evidence.get(node.name)


def _forward_place(tracing: Tracing, runs: Any) -> Owner:
    context = meta = fx_traceback.current_meta
    custom = context.get("custom")
    if isinstance(runs, torch.fx.Node):
        meta = runs.meta
        if not tracing.source and type(meta.get("custom")) is dict:
            custom = (custom or {}) | meta["custom"]  # generated code, which PyTorch runs without its labels
    stack = meta.get("nn_module_stack") or dict(tracing.tracer.module_stack)
    owner = Owner(custom, stack or dict(tracing.modules), meta.get("source_fn_stack"), meta.get("stack_trace"))
    if not meta.get("nn_module_stack"):
        owner.modules_from = "tracer" if stack else "us"
    return owner.at(runs)


def owner_now(graph: Traced, tracing: Tracing) -> Owner | None:
    """The owner of an autograd node made at this moment, which may be in the middle of a backward."""
    entry, source = running_in(graph) if running else None, tracing.source
    if entry and entry.role == "backward" and not (source and source.under is entry):
        written = state.labels_written_under(entry)
        if entry.reruns:
            return _recomputed(tracing, None, entry.owner, written)
        return entry.owner and entry.owner.with_labels(written)
    if source and source.owner:
        return source.owner
    if source and source.is_plain:
        meta, custom = source.node.meta, fx_traceback.current_meta.get("custom")
        source.owner = Owner(custom, meta["nn_module_stack"], meta.get("source_fn_stack"), meta.get("stack_trace"))
        return source.owner
    runs = source.node if source else caller("trace")
    if evidence := source.evidence if source else inherited(graph, runs):
        return evidence.owner and evidence.owner.with_labels(evidence.written)
    owner = _forward_place(tracing, runs)
    if runs is None and not owner.place:
        return None  # AOTAutograd's own work, such as taking aliased inputs out of their common base
    if source and source.is_one_op and not tracing.tracer.module_stack and not tracing.modules:
        source.owner = owner  # until the labels change
    return owner


def settle(graph: Traced, tracing: Tracing) -> None:
    """Gives the autograd nodes made since the last call to the context that is about to end."""
    timeline = tracing.home if get_ident() == graph.thread else tracing.timelines.here()
    if (now := counter()) != timeline.upto:
        timeline.close_stretch(now, owner_now(graph, tracing), (tracing.source or tracing).previous_op)


def observe(graph: Traced, tracing: Tracing, node: Any, entry: Running | None) -> Evidence | None:
    """Takes note of a new node. Returns its evidence, or None for a forward node."""
    source, replayed = tracing.source, fx_traceback.current_replay_node
    settle(graph, tracing)
    runs = None
    if source is None and (entry or node.op == "placeholder"):
        tracing.previous_op = None
    elif source is None:
        runs = caller("trace")
        tracing.previous_op = _forward_place(tracing, runs)
    elif source.under is entry:
        runs = source.node
        source.previous_op = None if source.is_one_op else owner_now(graph, tracing)
    if tracing.applying:
        (frame_id, function), tracing.applying = tracing.applying, None
        if _is_on_stack(frame_id):
            graph.inside[node.name] = function

    evidence = None
    if replayed is not None:
        # Functionalization rebuilds a tensor when it is next read. The work is still that of its maker.
        evidence = graphs.of_graph(replayed.graph).evidence.get(replayed.name)
        if evidence is None and entry:
            evidence = Evidence(entry.role, Owner.of_meta(replayed.meta), NOTHING, [], entry.grad_fn)
    elif runs:
        evidence = source.evidence if source else inherited(graph, runs)
    if evidence is None and entry:
        evidence = _from_engine(tracing, node, entry)
    elif evidence is None and graph.parent and isinstance(runs, torch.fx.Node) and node.op == "call_function":
        # The backward of cond and its kin traces the branch's forward once more.
        outer = running.get(current_autograd_node())
        if outer and outer.role == "backward":
            owner = _forward_place(tracing, runs)
            evidence = Evidence("recompute", owner, NOTHING, _others(node, owner, NOTHING), outer.grad_fn)
    if evidence:
        graph.evidence[node.name] = evidence
    return evidence


def _from_engine(tracing: Tracing, node: Any, entry: Running) -> Evidence:
    source = tracing.source if tracing.source and tracing.source.under is entry else None
    if entry.done or (entry.is_leaf and not source and not caller("_engine_run_backward")):
        return entry.accumulation()
    has = node.meta.get("custom")
    recomputes = tracing.recomputing or entry.reruns
    if not has and not recomputes:
        return entry.plain or Evidence(entry.role, entry.owner, NOTHING, [], entry.grad_fn)

    role, owner, written = entry.role, entry.owner, state.labels_written_under(entry)
    if recomputes:
        call = tracing.recomputing[-1] if tracing.recomputing else entry.owner
        role, owner, written = "recompute", _recomputed(tracing, source, call, written), NOTHING
    elif source:  # Dynamo traced this backward() or hook at its call, so the call's labels are mixed with its own
        owners = owner.custom if owner else NOTHING
        written = {k: v for k, v in users_labels(has).items() if k not in owners or not same(v, owners[k])}
    if has and same(has.get("phase"), "backward"):
        written = written | {"phase": "backward"}  # set around a backward call; PyTorch's remat pass looks for it
    return Evidence(role, owner, written, _others(node, owner, written), entry.grad_fn)


def _others(node: Any, owner: Owner | None, written: dict[Any, Any]) -> list[Any]:
    """The keys of labels that were around the backward as a whole."""
    owners = owner.custom if owner else NOTHING
    return [key for key in node.meta.get("custom") or () if is_users(key) and key not in written and key not in owners]


def _recomputed(tracing: Tracing, source: Source | None, call: Owner | None, written: dict[Any, Any]) -> Owner | None:
    """checkpoint() runs forward code again, but without the labels and modules that were around its call."""
    here = _forward_place(tracing, source and source.node)
    if source or call is None:
        return here if source else None
    owner = Owner(call.custom | written, here.module_stack or call.module_stack, call.source_fn_stack, None)
    owner.modules_from = here.modules_from
    owner.line = "" if here.module_stack else call.line
    return owner.at(caller("_engine_run_backward"))


def _is_on_stack(frame_id: int) -> bool:
    frame: FrameType | None = sys._getframe(2)
    while frame and not (id(frame) == frame_id and frame.f_code.co_name == "apply"):
        frame = frame.f_back
    return frame is not None
