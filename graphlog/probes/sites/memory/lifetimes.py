"""Predicts the peak of a forward or backward graph from when each tensor is made and last read."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from graphlog.format.events import Event, LiveTensor
from graphlog.probes.sites.memory.sizes import Sizes
from graphlog.recording import dispatcher, spans

FOREVER = 2**62


@dataclass
class Lifetime:
    tensor: LiveTensor
    first: int  # positions among the graph's nodes
    last: int


def size_of(size: Any, shape_env: Any) -> int:
    return size if type(size) is int else Sizes().storage("", "", size, shape_env).get("bytes", 0)


def report(phase: str, generated_by: str, names: list[str], lifetimes: list[Lifetime]) -> None:
    """`names` has the node at each position."""
    changes = [0] * (len(names) + 1)
    for each in lifetimes:
        changes[each.first] += each.tensor["bytes"]
        changes[min(each.last + 1, len(names))] -= each.tensor["bytes"]
    totals = list(accumulate(changes[:-1]))
    if not totals:
        return
    peak = totals.index(max(totals))
    event: Event = {"event": "peak.predicted", "phase": phase, "generated_by": generated_by}
    event["peak_node"] = names[peak]
    event["live_tensors"] = [
        each.tensor
        for each in lifetimes
        if each.first <= peak <= each.last and each.tensor["bytes"]
    ]
    dispatcher.emit([dispatcher.with_compile_id(event)], spans.current.span)


def kind_of_input(name: str) -> str:
    """Of a backward graph."""
    return "temporaries" if name.startswith("tangents") else "activations"


def report_graphs(forward: Any, backward: Any, weights: set[str]) -> None:
    """Parameters and inputs are listed with the forward, and are alive in the backward too."""
    inputs = _lifetimes(forward, "forward", set(), weights)
    _lifetimes(backward, "backward", inputs, weights)


def _lifetimes(graph: Any, phase: str, held: set[int], weights: set[str]) -> set[int]:
    """Returns the storages of a forward's inputs. Those in `held` are left out."""
    found: dict[int, Lifetime] = {}
    by_node: dict[Any, list[Lifetime]] = {}
    inputs, names = set(), []
    for position, node in enumerate(graph.nodes):
        names.append(node.name)
        own = by_node[node] = []
        values = node.meta.get("val")
        for value in values if isinstance(values, tuple | list) else (values,):
            if not isinstance(value, torch.Tensor) or not torch._C._has_storage(value):
                continue
            if (key := torch._C._storage_id(value)) in held:
                continue
            if key not in found:
                found[key] = _new_lifetime(node, value, position, phase, weights)
            if phase == "forward" and node.op == "placeholder":
                inputs.add(key)
            own.append(found[key])
        for read in node._input_nodes:
            for lifetime in by_node[read]:
                if lifetime.last != FOREVER:
                    lifetime.last = position
    for read in graph.output_node()._input_nodes:
        for lifetime in by_node[read]:
            if lifetime.last != FOREVER:
                lifetime.tensor["kind"] = "activations" if phase == "forward" else "gradients"
    report(phase, "fx", names, list(found.values()))
    return inputs


def _new_lifetime(node: Any, value: Any, position: int, phase: str, weights: set[str]) -> Lifetime:
    size = value.untyped_storage().nbytes()
    size = size if type(size) is int else size_of(size.node.expr, size.node.shape_env)
    kind, last = "temporaries", position
    if node.op == "placeholder":
        forward_kind = "parameters" if node.name in weights else "inputs"
        kind = forward_kind if phase == "forward" else kind_of_input(node.name)
        last = position if kind == "activations" else FOREVER  # the caller keeps the others
    return Lifetime({"node": node.name, "bytes": size, "kind": kind}, position, last)
