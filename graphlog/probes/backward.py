"""Follows the autograd engine during a trace: which node is running, and whether its own work is done."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.events import Event
from graphlog.probes.evidence import Evidence, Owner
from graphlog.probes.graphs import Traced

current_autograd_node = torch._C._current_autograd_node
_NO_NUMBER = 2**63  # AccumulateGrad's is the largest there is


class Running:
    """An autograd node in a backward that is being traced into `graph`."""

    __slots__ = ("done", "fields", "graph", "is_leaf", "owner", "plain", "reruns", "role")

    def __init__(self, graph: Traced, role: str, fields: Event, owner: Owner | None) -> None:
        self.graph, self.role, self.fields, self.owner = graph, role, fields, owner
        self.is_leaf = "grad_fn_seq_nr" not in fields
        # A reentrant checkpoint's node, in PyTorch and in the libraries that have their own, runs the forward again.
        self.reruns = "CheckpointFunction" in fields["grad_fn"]
        self.done = False
        self.plain: Evidence | None = None  # shared by its FX nodes that have no labels of their own

    def finish(self, grad_inputs: object, grad_outputs: object) -> None:
        """The last post-hook. What the engine traces from here to the next node is accumulation."""
        self.done = True


running: dict[Any, Running] = {}


def fields_of(node: Any) -> Event:
    fields: Event = {"grad_fn": node.name()}
    if (number := node._sequence_nr()) < _NO_NUMBER:
        fields["grad_fn_seq_nr"] = number
    return fields


def roots_of(outputs: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]


class Backward:
    """One call of the engine. Owners are looked up here, on the calling thread, whose counter numbered the nodes."""

    def __init__(self, graph: Traced, roots: list[Any]) -> None:
        assert graph.tracing
        self._hooks = []
        self._shadowed: dict[Any, Running | None] = {}
        timeline = graph.tracing.timeline()
        # A gradient that the program itself asks for is, to AOTAutograd, a part of the forward.
        is_joints = fx_traceback.current_meta.get("partitioner_tag") == "is_backward"
        is_nested = current_autograd_node() in running and running[current_autograd_node()].graph is graph
        inner = graph.purpose in ("joint", "inference", "export") and not is_joints and not is_nested
        # Compiled autograd would trace our hooks into the user's graph.
        may_hook = not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
        while roots:
            node = roots.pop()
            if node is None or node in self._shadowed:
                continue
            self._shadowed[node] = running.get(node)
            fields = fields_of(node)
            owner = timeline.owner_of(node, fields["grad_fn"], fields.get("grad_fn_seq_nr", -1))
            entry = running[node] = Running(graph, "inner_backward" if inner else "backward", fields, owner)
            if may_hook and not entry.is_leaf:
                self._hooks.append(node.register_hook(entry.finish))
            roots += [edge[0] for edge in node.next_functions]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for node, shadowed in self._shadowed.items():
            if shadowed:
                running[node] = shadowed
            else:
                running.pop(node, None)
