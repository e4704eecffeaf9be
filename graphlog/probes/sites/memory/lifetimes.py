"""Predicts the peak of a forward or backward graph from when each tensor is made and last read."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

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


def _lifetimes(graph: Any, phase: str, held: set[Hashable], weights: set[str]) -> set[Hashable]:
    """Returns the storages of the graph's inputs. Those in `held` are left out."""
    nodes = list(graph.nodes)
    found: dict[Hashable, Lifetime] = {}
    storages: dict[Any, list[Hashable]] = {}
    inputs: set[Hashable] = set()
    for position, node in enumerate(nodes):
        storages[node] = []
        for value in tree_leaves(node.meta.get("val")):
            if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
                continue
            storage = value.untyped_storage()
            storages[node].append(key := storage._cdata)
            if key in found or key in held:
                continue
            size = storage.nbytes()
            size = size if type(size) is int else size_of(size.node.expr, size.node.shape_env)
            tensor = LiveTensor(node=node.name, bytes=size, kind="temporaries")
            found[key] = lifetime = Lifetime(tensor, position, position)
            if node.op == "placeholder" and phase == "forward":
                tensor["kind"] = "parameters" if node.name in weights else "inputs"
                inputs.add(key)
            elif node.op == "placeholder":
                tensor["kind"] = kind_of_input(node.name)
            if node.op == "placeholder" and tensor["kind"] != "activations":
                lifetime.last = FOREVER  # the caller keeps it
        for key in (key for each in node._input_nodes for key in storages[each] if key in found):
            lifetime = found[key]
            if node.op == "output" and lifetime.last != FOREVER:
                lifetime.tensor["kind"] = "activations" if phase == "forward" else "gradients"
            lifetime.last = max(lifetime.last, position)
    report(phase, "fx", [node.name for node in nodes], list(found.values()))
    return inputs
