"""Follows what decides an owner during a trace: the interpreted node, labels, modules, checkpoints
and backwards.
"""

from __future__ import annotations

import threading
from types import FunctionType
from typing import Any

import torch

from graphlog.format.events import Event
from graphlog.format.labels import users_labels
from graphlog.probes import torch_api
from graphlog.probes.ownership import forward
from graphlog.probes.ownership.backward import Backward, current_trace, roots_of, running_grad_fn
from graphlog.probes.ownership.owners import assign_pending_owners, evidence_of_retraced, owner_now
from graphlog.probes.patching.guard import call_guarded, hide_from_dynamo
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.evidence import Owner
from graphlog.probes.tracing.places import OWN_DIR
from graphlog.probes.tracing.state import (
    AnnotateBlock,
    InterpretedNode,
    RunningGradFn,
    TraceState,
    state,
)


def _enter_node(node: Any, *args: object, **kwargs: object) -> TraceState | None:
    if not (trace := current_trace()):
        return None
    assign_pending_owners(trace)
    origin = graphs.of_graph(node.graph)
    fields: Event = {"origin_graph": origin.id, "origin_node": node.name}
    evidence = evidence_of_retraced(trace, node) if origin.evidence else None
    is_one_op, grad_fn = torch_api.is_builtin_op(node), running_grad_fn(trace)
    trace.generated_node = None
    trace.interpreted = InterpretedNode(
        node, fields, trace.interpreted, is_one_op, evidence, grad_fn
    )
    if origin.annotated:
        trace.interpreted.leaked = forward.leaked_labels(origin, node)
    return trace


def _leave_node(trace: TraceState, error: None) -> None:
    try:
        assign_pending_owners(trace)
    finally:
        trace.interpreted = trace.interpreted and trace.interpreted.outer


def _before_labels_change(trace: TraceState | None) -> None:
    if trace:
        assign_pending_owners(trace)
        if trace.interpreted:
            trace.interpreted.owner = None


def _enter_annotate(annotation_dict: Any) -> AnnotateBlock:
    _before_labels_change(trace := current_trace())
    labels = users_labels(annotation_dict) if isinstance(annotation_dict, dict) else {}
    forward.note_annotate(labels)
    grad_fn, within = (running_grad_fn(trace), trace.interpreted) if trace else (None, None)
    block = AnnotateBlock(labels, grad_fn, threading.get_ident(), within)
    state.threads.add(block.thread)
    state.annotate_blocks.append(block)
    return block


def _leave_annotate(block: AnnotateBlock, error: None) -> None:
    try:
        _before_labels_change(current_trace())
    finally:
        state.annotate_blocks.remove(block)


def _enter_module(
    tracer: Any, module: Any, *args: object, **kwargs: object
) -> tuple[TraceState, str] | None:
    """Keeps a module stack for plain make_fx.

    Paths start at the outermost module that is called.
    """
    if isinstance(module, torch.fx.GraphModule) or not (trace := current_trace()):
        return None
    if id(module) not in trace.module_paths:
        if trace.module_stack:
            return None  # it is no submodule of its caller, so its work counts as the caller's
        _add_module_paths(module, trace.module_paths)
    path = key = trace.module_paths[id(module)]
    while key in trace.module_stack:  # a module may call itself
        key += "@"
    trace.module_stack[key] = (path, type(module))
    return trace, key


def _add_module_paths(root: Any, known: dict[int, str]) -> None:
    """A second, unrelated outermost module gets a name such as `Linear#2`, so that paths do not
    collide.
    """
    paths = {id(child): path for path, child in root.named_modules()}
    if known and paths.keys().isdisjoint(known):
        roots = {path.partition(".")[0] for path in known.values() if "#" in path}
        prefix = f"{type(root).__name__}#{len(roots) + 2}"
        paths = {key: f"{prefix}.{path}".rstrip(".") for key, path in paths.items()}
    known.update(paths)


def _leave_module(token: tuple[TraceState, str], error: BaseException | None) -> None:
    trace, key = token
    del trace.module_stack[key]


def _note_owner_of(made: object, *args: object, **kwargs: object) -> Owner | None:
    """For the autograd node of an autograd.Function, or for a checkpoint's frame, which is being
    made.
    """
    if not (trace := current_trace()):
        return None
    assign_pending_owners(trace)
    owners = trace.timelines.owners_by_object
    owners.pop(id(made), None)  # an earlier object may have had this id
    if owner := owner_now(trace):
        owners[id(made)] = owner
    return owner


def _function_is_applied(ctx: object) -> None:
    if (owner := _note_owner_of(ctx)) and (trace := current_trace()):
        trace.applying = (torch_api.forward_code_of(ctx), owner)


def _start_recomputation(hook: object, frame_ref: Any, *args: object, **kwargs: object) -> None:
    if trace := current_trace():
        trace.checkpoints.append(trace.timelines.owners_by_object.get(id(frame_ref())))


def _end_recomputation(*args: object) -> None:
    if (trace := current_trace()) and trace.checkpoints:
        trace.checkpoints.pop()


def _start_backward(
    outputs: Any,
    grads: object = None,
    retain: object = None,
    create_graph: bool = False,
    *args: object,
    **more: object,
) -> Backward | None:
    if not (trace := current_trace()):
        return None
    # This may rebuild the grad_fn of a stale view, as the engine is about to do.
    roots = roots_of(outputs)
    assign_pending_owners(trace)
    return Backward(trace, roots, _around_autograd_node if create_graph else None)


def _around_autograd_node(*grads: object) -> None:
    """A backward that makes autograd nodes may trace no op between two of its nodes, so we would
    miss the boundary.
    """
    if trace := current_trace():
        call_guarded("the autograd engine", assign_pending_owners, trace)


def _backward_failed(backward: Backward, error: BaseException) -> None:
    backward.end(None)


def unwrap_engine() -> None:
    """_patch_engine_backward() ends by copying our wrapper from `torch.autograd.graph` to where no
    patch undoes it.
    """
    entry = torch.autograd._engine_run_backward
    if type(entry) is FunctionType and entry.__code__.co_filename.startswith(OWN_DIR):
        torch.autograd._engine_run_backward = vars(entry)["__wrapped__"]


def _node_copied(call: tuple[Any, ...], copy: Any) -> None:
    """scan and while_loop partition and copy their backward graphs in the middle of the trace."""
    node = call[1]
    if (origin := graphs.known(node.graph)) and (evidence := origin.evidence.get(node.name)):
        graphs.of_graph(copy.graph).evidence[copy.name] = evidence


hide_from_dynamo(RunningGradFn.finish)
hide_from_dynamo(Backward.follow_nodes_that_will_run)
hide_from_dynamo(_around_autograd_node)

_TRACEBACK, _CHECKPOINT = "torch.fx.traceback", "torch.utils.checkpoint"
ANNOTATE = Patch(
    _TRACEBACK, "annotate", _enter_annotate, finish=_leave_annotate, context=True, decorator=True
)
# Eager code passes through several of these, so they are in place only while a trace runs.
WHILE_TRACING = (
    Patch(_TRACEBACK, "set_current_meta", _enter_node, finish=_leave_node, context=True),
    Patch(
        "torch.autograd", "_engine_run_backward", _start_backward, Backward.end, _backward_failed
    ),
    # torch.compiler._patch_engine_backward() replaces the one above with a function that calls this
    # one.
    Patch(
        "torch.autograd.graph",
        "_engine_run_backward",
        _start_backward,
        Backward.end,
        _backward_failed,
    ),
    Patch("torch.autograd.function", "BackwardCFunction.__init__", _function_is_applied),
    Patch(_CHECKPOINT, "_CheckpointFrame.__init__", _note_owner_of),
    Patch(_CHECKPOINT, "_recomputation_hook.__init__", _start_recomputation),
    Patch(_CHECKPOINT, "_recomputation_hook.__exit__", _end_recomputation),
    Patch(
        "torch.fx.experimental.proxy_tensor",
        "PythonKeyTracer.call_module",
        _enter_module,
        finish=_leave_module,
    ),
    Patch("torch.fx.graph", "Graph.node_copy", after=_node_copied),
)
