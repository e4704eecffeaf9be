"""Follows the autograd engine during a trace: which node is running, and whether its own work is done."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.encoding import Part, quoted
from graphlog.probes import makers
from graphlog.probes.engine import NO_NUMBER, current_autograd_node
from graphlog.probes.evidence import NOTHING, Evidence
from graphlog.probes.graphs import Traced
from graphlog.probes.timeline import Timeline


class Running:
    """An autograd node in a backward that is being traced into `graph`."""

    __slots__ = ("done", "grad_fn", "graph", "is_leaf", "owner", "plain", "reruns", "role")

    def __init__(self, graph: Traced, role: str, node: Any, timeline: Timeline | None) -> None:
        name, number = node.name(), node._sequence_nr()
        self.graph = graph
        self.role = role
        self.grad_fn = grad_fn = _grad_fn_part(name, number)
        self.owner = owner = timeline.owner_of(node, name, number) if timeline else None
        self.is_leaf = number >= NO_NUMBER
        # A reentrant checkpoint's node, in PyTorch and in the libraries that have their own, runs the forward again.
        self.reruns = "CheckpointFunction" in name
        self.done = False
        # Shared by its FX nodes that have no labels of their own, until it is done.
        is_plain = not (self.is_leaf or self.reruns) and (owner is None or owner.line in graph.lines)
        self.plain = Evidence(role, owner, NOTHING, (), grad_fn) if is_plain else None

    def finish(self, grad_inputs: object, grad_outputs: object) -> None:
        """The last post-hook. What the engine traces from here to the next node is accumulation."""
        self.done, self.plain = True, None

    def accumulation(self) -> Evidence:
        return Evidence("accumulation", None, NOTHING, (), self.grad_fn)


running: dict[Any, Running] = {}


def grad_fn_of(node: Any) -> Part:
    entry = running.get(node)
    return entry.grad_fn if entry else _grad_fn_part(node.name(), node._sequence_nr())


def _grad_fn_part(name: str, number: int) -> Part:
    if number < NO_NUMBER:
        return f',"grad_fn":{quoted(name)},"grad_fn_seq_nr":{number}'
    return f',"grad_fn":{quoted(name)}'


def roots_of(outputs: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return [output.grad_fn if isinstance(output, torch.Tensor) else output.node for output in outputs]


class Backward:
    """One call of the engine. If it makes a graph of its own, `settle` runs before and after each of its nodes."""

    def __init__(self, graph: Traced, roots: list[Any], settle: Callable[..., None] | None) -> None:
        assert graph.tracing
        self._tracing, timelines = graph.tracing, graph.tracing.timelines
        # A gradient that the program itself asks for is, to AOTAutograd, a part of the forward.
        is_joints = fx_traceback.current_meta.get("partitioner_tag") == "is_backward"
        is_nested = current_autograd_node() in running and running[current_autograd_node()].graph is graph
        inner = graph.purpose in ("joint", "inference", "export") and not is_joints and not is_nested
        # Compiled autograd would trace our hooks into the user's graph.
        may_hook = not getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
        role = "inner_backward" if inner else "backward"
        self._nodes, adders = _walk(roots)
        self._shadowed = {node: running[node] for node in self._nodes if node in running} if running else {}
        if makers.are_several(timelines):
            # This thread may have made a node before its timeline began, under a number that is on another's.
            found = makers.find(graph.tracing, self._nodes, least=timelines.here().first)
        else:
            timelines.undecided.append(self._nodes)
            found = [timelines.all()[0]] * len(self._nodes)
        for node, maker in zip(self._nodes, found, strict=True):
            running[node] = Running(graph, role, node, maker)
        self._hooks = [node.register_hook(running[node].finish) for node in adders] if may_hook else []
        self._makes_graph = settle is not None
        for node in self._nodes if settle and may_hook else ():
            if not running[node].is_leaf:  # compiled autograd would see later that it has had a hook
                self._hooks += node.register_prehook(settle), node.register_hook(settle)
        self._tracing.around.append(dict(fx_traceback.current_meta.get("custom") or ()))

    def end(self, gradients: Any) -> None:
        self._tracing.around.pop()
        for hook in self._hooks:
            hook.remove()
        for node in self._nodes:
            running.pop(node, None)
        running.update(self._shadowed)
        timelines = self._tracing.timelines
        if makers.are_several(timelines):  # now, before the calling thread reaches the same numbers
            makers.find(self._tracing, _walk(self._made(gradients))[0] if self._makes_graph else [])
        timelines.undecided = [nodes for nodes in timelines.undecided if nodes is not self._nodes]

    def _made(self, gradients: Any) -> list[Any]:
        """The autograd nodes of the gradients that were returned, or left on the leaves."""
        with torch._C.DisableTorchFunction():
            leaves = [node.variable for node in self._nodes if node.name().endswith("::AccumulateGrad")]
            tensors = [each for each in gradients or [leaf.grad for leaf in leaves] if each is not None]
            # Asking a stale view would rebuild its node.
            return [(each._base if each._is_view() and each._version else each).grad_fn for each in tensors]


def _walk(roots: list[Any]) -> tuple[list[Any], set[Any]]:
    """The autograd nodes below `roots`, and those after which the engine may add, since they share a successor."""
    first_feeder = dict.fromkeys(root for root in roots if root is not None)
    nodes = list(first_feeder)
    adders: set[Any] = set()
    for node in nodes:
        for fed, _ in node.next_functions:
            if fed in first_feeder:
                adders.update((node, first_feeder[fed]))
            elif fed is not None:
                first_feeder[fed] = node
                nodes.append(fed)
    return nodes, adders - {None}
