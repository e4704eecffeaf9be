"""Finds the owner of each autograd node when it is made. docs/concepts.md explains the method."""

from __future__ import annotations

from threading import get_ident
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.format.events import Place
from graphlog.format.labels import same, users_labels
from graphlog.probes.ownership.backward import running_grad_fn
from graphlog.probes.ownership.forward import without_leaks
from graphlog.probes.torch_api import ENGINE_FRAME, TRACE_FRAME, next_sequence_nr
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.evidence import Evidence, Owner
from graphlog.probes.tracing.frames import running_code
from graphlog.probes.tracing.places import line_in
from graphlog.probes.tracing.state import InterpretedNode, RunningGradFn, TraceState, state


def assign_pending_owners(trace: TraceState) -> None:
    """Gives the autograd nodes that were made since the last call to the context that is about to
    end.
    """
    timeline = (
        trace.timeline if get_ident() == trace.graph.thread else trace.timelines.of_this_thread()
    )
    if (end := next_sequence_nr()) != timeline.end:
        timeline.extend(end, owner_now(trace), (trace.interpreted or trace).previous_op)


def owner_now(trace: TraceState) -> Owner | None:
    """The owner of an autograd node that is made at this moment, which may be in the middle of a
    backward.
    """
    grad_fn, interpreted = running_grad_fn(trace), trace.interpreted
    if grad_fn and grad_fn.role == "backward" and not interpreted_by(grad_fn):
        written = labels_written_by(grad_fn)
        if grad_fn.reruns_forward:
            return owner_of_recomputation(trace, None, grad_fn.owner, written)
        return grad_fn.owner and grad_fn.owner.with_labels(written)
    if (
        grad_fn
        and grad_fn.role == "inner_backward"
        and grad_fn.owner
        and not interpreted_by(grad_fn)
    ):
        # The gradient of this gradient. PyTorch takes it for the code that asked, which is wrong if
        # the labels differ.
        inner, asking = (
            grad_fn.owner,
            forward_owner(trace, interpreted.node if interpreted else None),
        )
        if not same(asking.labels | inner.labels, asking.labels):
            return inner.relabelled(asking.labels | inner.labels | labels_written_by(grad_fn))
    if interpreted and interpreted.owner:
        return interpreted.owner
    code = interpreted.node if interpreted else running_code(TRACE_FRAME)
    if evidence := interpreted.evidence if interpreted else evidence_of_retraced(trace, code):
        return evidence.owner and evidence.owner.with_labels(evidence.written)
    owner = forward_owner(trace, code)
    if code is None and not owner.place:
        # AOTAutograd's own work, such as taking aliased inputs out of their common base.
        return None
    if interpreted and interpreted.is_one_op:
        has_stack_of_its_own = owner.module_stack_from == "node"
        interpreted.owner = owner if has_stack_of_its_own or not owner.module_stack else None
    return owner


def forward_owner(trace: TraceState, code: Any) -> Owner:
    """The place of the forward code that is running.

    `code` is an FX node, a line of the user's, or None.
    """
    context = meta = fx_traceback.current_meta
    custom = context.get("custom")
    if trace.interpreted and trace.interpreted.leaked:
        custom = without_leaks(custom, trace.interpreted)
    if isinstance(code, torch.fx.Node):
        meta = code.meta
        if not trace.interpreted and type(meta.get("custom")) is dict:
            # PyTorch runs generated code without its nodes' labels.
            custom = (custom or {}) | meta["custom"]
    line: Any = code if type(code) is dict else line_in(meta.get("stack_trace"))
    if stack := meta.get("nn_module_stack"):
        return Owner.of(custom, stack, meta.get("source_fn_stack"), line)
    tracers = dict(trace.tracer.module_stack)
    owner = Owner.of(custom, tracers or dict(trace.module_stack), meta.get("source_fn_stack"), line)
    owner.module_stack_from = "tracer" if tracers else "graphlog"
    return owner


def owner_of_recomputation(
    trace: TraceState,
    interpreted: InterpretedNode | None,
    call: Owner | None,
    written: dict[Any, Any],
) -> Owner | None:
    """checkpoint() runs forward code again, but without the labels and the modules that were around
    its `call`.
    """
    here = forward_owner(trace, interpreted and interpreted.node)
    if interpreted or call is None:
        return here if interpreted else None
    line: Any = running_code(ENGINE_FRAME)
    if type(line) is not dict:
        line = {} if here.module_stack else line_of(call.place)
    owner = Owner.of(
        call.labels | written, here.module_stack or call.module_stack, call.source_fn_stack, line
    )
    owner.module_stack_from = here.module_stack_from
    return owner


def line_of(place: Place) -> Place:
    return {"file": place["file"], "line": place["line"]} if "line" in place else {}


def evidence_of_retraced(trace: TraceState, code: Any) -> Evidence | None:
    """A backward node that is traced again keeps its evidence, unless AOTAutograd takes it for a
    new forward.
    """
    origin = graphs.known(code.graph) if isinstance(code, torch.fx.Node) else None
    if origin is None or trace.graph.purpose in ("joint", "inference"):
        return None
    return origin.evidence.get(code.name)


def interpreted_by(grad_fn: RunningGradFn) -> InterpretedNode | None:
    """The node that an Interpreter is running, if the backward code of `grad_fn` started that
    Interpreter.
    """
    interpreted = grad_fn.trace.interpreted
    return interpreted if interpreted and interpreted.grad_fn is grad_fn else None


def labels_written_by(grad_fn: RunningGradFn) -> dict[Any, Any]:
    """The labels in force that the backward code of `grad_fn` has set itself."""
    blocks, around = state.annotate_blocks, grad_fn.trace.labels_around_backward
    written = {
        key: value
        for block in blocks
        if block.grad_fn is grad_fn
        for key, value in block.labels.items()
    }
    if around and not interpreted_by(grad_fn):
        # `@annotate` as a decorator opens no block that we see. Its labels are those that nothing
        # else accounts for.
        accounted_for = [around[-1], *(block.labels for block in blocks)]
        for key, value in users_labels(fx_traceback.current_meta.get("custom")).items():
            if not any(key in labels and labels[key] is value for labels in accounted_for):
                written[key] = value
    return written
