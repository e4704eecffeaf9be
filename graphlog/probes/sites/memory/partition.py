"""The tensors that the partitioner has a forward graph save, and those that it leaves to the
backward to recompute.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from graphlog.format.events import Event
from graphlog.probes import torch_api
from graphlog.probes.patching.patch import Patch
from graphlog.probes.sites.memory import lifetimes
from graphlog.probes.sites.memory.listing import Listing
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.state import GraphState
from graphlog.recording import dispatcher, spans

forward_modules: weakref.WeakSet[Any] = weakref.WeakSet()  # those that have been listed
_Token = tuple[GraphState, Any]  # the joint graph, and what AOTAutograd knows about its inputs


def _starts(
    fx_g: Any, joint_inputs: object, subclasses: Any, metadata: Any, *args: object, **kwargs: object
) -> _Token:
    """The partitioner may swap the joint module's graph for a copy, so the graph is looked up
    first.
    """
    return graphs.of_graph(fx_g.graph), subclasses.fw_metadata if subclasses else metadata


def _ends(token: _Token, result: Any) -> None:
    (joint, metadata), (forward, backward, saved_count, *_) = token, result
    static = set(metadata.static_input_indices)
    weights = {
        node.name
        for at, node in enumerate(forward.graph.find_nodes(op="placeholder"))
        if at in static
    }
    listing = Listing(joint, forward.graph, weights)
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    outputs = forward.graph.output_node().args[0]
    for position in range(len(outputs) - saved_count, len(outputs)):
        if isinstance(node := outputs[position], torch.fx.Node):
            listing.add_saved(
                node, received[node.name].users if node.name in received else (), position
            )
    recomputed = _recomputed(backward.graph, {node.name for node in forward.graph.nodes}, joint)
    for node in recomputed:
        listing.add_recomputed(node, [user for user in node.users if user not in recomputed])
    listing.emit(has_hooks=torch_api.has_saved_tensor_hooks_outside_graph())
    forward_modules.add(forward)
    lifetimes.report_graphs(forward.graph, backward.graph, weights)


def _recomputed(backward: Any, in_forward: set[str], joint: GraphState) -> dict[Any, None]:
    """The nodes of the backward graph that are forward code, in order."""
    found: dict[Any, None] = {}
    for node in backward.nodes:
        if node.op != "call_function":
            continue
        if evidence := joint.evidence.get(node.name):
            is_forward_code = evidence.role in ("recompute", "inner_backward")
        else:  # a pass may have made it for the backward
            is_forward_code = not torch_api.is_backward_tag(node.meta) and all(
                each in found or each.name in in_forward for each in node._input_nodes
            )
        if is_forward_code:
            found[node] = None
    return found


def _cache_is_asked(*args: object, **kwargs: object) -> None:
    """A cache also serves a graph that was traced at other dynamic sizes, and whose listed bytes
    are for those.
    """
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    traced = torch_api.traced_values(shape_env) if shape_env else {}
    if values := {
        symbol.name: int(value)
        for symbol, value in traced.items()
        if getattr(value, "is_Integer", False)
    }:
        event: Event = {"event": "symbols.traced", "symbol_values": values}
        dispatcher.emit([dispatcher.with_compile_id(event)], spans.current.span)


PATCHES = (
    Patch("torch._functorch._aot_autograd.graph_compile", "_aot_stage2a_partition", _starts, _ends),
    Patch(
        "torch._functorch._aot_autograd.autograd_cache",
        "AOTAutogradCache.try_load",
        _cache_is_asked,
    ),
)
