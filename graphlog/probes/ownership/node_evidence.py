"""Gathers the evidence for each FX node that is traced during a backward: its role and its true
owner.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.format.labels import is_users, same, users_labels
from graphlog.probes import torch_api
from graphlog.probes.ownership import forward, owners
from graphlog.probes.ownership.backward import running_grad_fn
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.evidence import Evidence, Owner
from graphlog.probes.tracing.frames import callers, running_code
from graphlog.probes.tracing.state import RunningGradFn, TraceState, state


def observe(trace: TraceState, node: Any) -> Evidence | None:
    """Takes note of a new node. Returns its evidence, or None if it is a forward node."""
    interpreted, replayed = trace.interpreted, fx_traceback.current_replay_node
    is_plain_op = (
        interpreted and interpreted.is_one_op and not interpreted.evidence and replayed is None
    )
    if is_plain_op and not state.grad_fns and not trace.applying:
        # Most forward nodes: no backward is under way, and the owner is assigned when the op ends.
        return None
    owners.assign_pending_owners(trace)
    grad_fn = running_grad_fn(trace)
    code = _note_forward_code(trace, node, grad_fn)
    if trace.applying:
        (forward_code, owner), trace.applying = trace.applying, None
        if any(frame.f_code is forward_code for frame in callers()):
            trace.graph.first_in_function[node.name] = owner

    evidence = None
    if replayed is not None:
        evidence = _from_replay_node(replayed, grad_fn)
    elif code:
        evidence = interpreted.evidence if interpreted else owners.evidence_of_retraced(trace, code)
    if evidence is None and grad_fn:
        evidence = _from_engine(grad_fn, node)
    elif evidence is None and trace.graph.parent:
        evidence = _from_outer_backward(trace, node, code)
    if evidence:
        trace.graph.evidence[node.name] = evidence
    elif replayed is not None or (interpreted and interpreted.leaked):
        _note_foreign_labels(trace, node, replayed)
    return evidence


def _note_foreign_labels(trace: TraceState, node: Any, replayed: Any) -> None:
    """A view that is made again takes its original's labels or, if that has none, those of the code
    that needs it.
    """
    if replayed is not None and replayed.op != "placeholder":
        owner = forward.owner_of_view(replayed)
    else:
        owner = owners.forward_owner(trace, trace.interpreted and trace.interpreted.node)
    if (
        node.op not in ("placeholder", "output")
        and "seq_nr" in node.meta
        and forward.has_other_labels(node, owner)
    ):
        trace.graph.forward_owners[node.name] = owner


def _note_forward_code(trace: TraceState, node: Any, grad_fn: RunningGradFn | None) -> Any:
    """Returns the FX node or the line that is making `node`, and remembers its owner as that of the
    previous op.
    """
    interpreted = trace.interpreted
    if interpreted is None and (grad_fn or node.op == "placeholder"):
        trace.previous_op = trace.generated_node = None
    elif interpreted is None:
        code = running_code(torch_api.TRACE_FRAME)
        trace.previous_op = owners.forward_owner(trace, code)
        trace.generated_node = code if isinstance(code, torch.fx.Node) else None
        return code
    elif interpreted.grad_fn is grad_fn:
        interpreted.previous_op = None if interpreted.is_one_op else owners.owner_now(trace)
        return interpreted.node
    return None


def _from_replay_node(replayed: Any, grad_fn: RunningGradFn | None) -> Evidence | None:
    """Functionalization makes a view again when it is next read.

    That is still the work of the code that made it.
    """
    evidence = graphs.of_graph(replayed.graph).evidence.get(replayed.name)
    if evidence is None and grad_fn:
        return Evidence(grad_fn.role, forward.owner_of_view(replayed), grad_fn.fields)
    return evidence


def _from_outer_backward(trace: TraceState, node: Any, code: Any) -> Evidence | None:
    """The backward of cond, scan and similar ops traces the forward of their subgraph once more."""
    outer = running_grad_fn()
    if (
        outer
        and outer.role == "backward"
        and isinstance(code, torch.fx.Node)
        and node.op == "call_function"
    ):
        owner = owners.forward_owner(trace, code)
        return Evidence("recompute", owner, outer.fields, kept=_keys_set_around(node, owner, {}))
    return None


def _from_engine(grad_fn: RunningGradFn, node: Any) -> Evidence:
    is_accumulate_grad = grad_fn.is_leaf and not owners.interpreted_by(grad_fn)
    if grad_fn.is_done or (is_accumulate_grad and not running_code(torch_api.ENGINE_FRAME)):
        return _accumulation(grad_fn, node)
    trace, labels = grad_fn.trace, node.meta.get("custom")
    is_recomputed = trace.checkpoints or grad_fn.reruns_forward
    if not labels and not is_recomputed:
        grad_fn.evidence = grad_fn.evidence or Evidence(grad_fn.role, grad_fn.owner, grad_fn.fields)
        return grad_fn.evidence

    interpreted = owners.interpreted_by(grad_fn)
    role, owner, written = grad_fn.role, grad_fn.owner, owners.labels_written_by(grad_fn)
    if is_recomputed:
        call = trace.checkpoints[-1] if trace.checkpoints else grad_fn.owner
        role, owner, written = (
            "recompute",
            owners.owner_of_recomputation(trace, interpreted, call, written),
            {},
        )
    # Dynamo traced this backward() or hook at its call, so the call's labels are mixed with its
    # own.
    elif interpreted:
        of_owner = owner.labels if owner else {}
        written = {
            k: v
            for k, v in users_labels(labels).items()
            if k not in of_owner or not same(v, of_owner[k])
        }
    if labels and same(labels.get("phase"), "backward"):
        # Set around a backward call, where PyTorch's remat pass looks for it.
        written = written | {"phase": "backward"}
    kept = _keys_set_around(node, owner, written)
    foreign = (
        [key for key in kept if key in _labels_around_compile(trace)] if kept and owner else ()
    )
    return Evidence(role, owner, grad_fn.fields, written, kept, foreign)


def _labels_around_compile(trace: TraceState) -> dict[Any, Any]:
    """No code of the user's is around the backward that AOTAutograd calls, except the call of the
    compiled code.
    """
    around = trace.labels_around_backward
    return (
        around[0] if around and trace.graph.purpose == "joint" and trace.is_in_own_backward else {}
    )


def _accumulation(grad_fn: RunningGradFn, node: Any) -> Evidence:
    trace, related = grad_fn.trace, grad_fn.shared
    if grad_fn.is_leaf:
        addends = filter(None, (trace.graph.evidence.get(each.name) for each in node._input_nodes))
        related = ([evidence.owner for evidence in addends],)
    around, foreign = users_labels(node.meta.get("custom")), []
    if around and not same(around.get("phase"), "backward"):
        # An owner without a line is AOTAutograd's own view of an input, which is made under the
        # labels around the call.
        known = [owner for group in related for owner in group if owner and "line" in owner.place]
        in_forward = {key for owner in known for key in owner.labels}
        foreign = [
            key
            for key in around
            if known and key in _labels_around_compile(trace) and key not in in_forward
        ]
    return Evidence(
        "accumulation", None, grad_fn.fields, foreign=foreign, around=around, related=related
    )


def _keys_set_around(node: Any, owner: Owner | None, written: dict[Any, Any]) -> list[Any]:
    """The keys of the node's labels that were set around the backward as a whole."""
    explained = written.keys() | (owner.labels.keys() if owner else set())
    return [key for key in node.meta.get("custom") or () if is_users(key) and key not in explained]
