"""Follows the autograd engine during a trace: which autograd node is running, and whether its own
work is done.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog.format.events import Event
from graphlog.probes import torch_api
from graphlog.probes.ownership import threads
from graphlog.probes.patching.guard import call_guarded
from graphlog.probes.torch_api import NO_NUMBER, current_autograd_node
from graphlog.probes.tracing.state import RunningGradFn, TraceState, state
from graphlog.probes.tracing.timeline import Timeline


def running_grad_fn(trace: TraceState | None = None) -> RunningGradFn | None:
    """The autograd node that is running on this thread.

    With `trace`, it must be in a backward of that very trace. A subgraph that is traced within a
    backward does not belong, as a whole, to the autograd node that traces it.
    """
    grad_fn = state.grad_fns.get(current_autograd_node()) if state.grad_fns else None
    return grad_fn if grad_fn and (trace is None or grad_fn.trace is trace) else None


def current_trace() -> TraceState | None:
    """A CUDA backward runs on the engine's own threads, which began no trace.

    There the autograd node tells.
    """
    if traces := state.thread.traces:
        return traces[-1]
    grad_fn = running_grad_fn()
    return grad_fn.trace if grad_fn else None


def grad_fn_fields() -> Event:
    """The name and the number of the autograd node that is running, if there is one."""
    if (node := current_autograd_node()) is None:
        return {}
    grad_fn = state.grad_fns.get(node)
    return grad_fn.fields if grad_fn else _fields(node.name(), node._sequence_nr())


def _fields(name: str, number: int) -> Event:
    return {"grad_fn": name, "grad_fn_seq_nr": number} if number < NO_NUMBER else {"grad_fn": name}


def roots_of(outputs: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        return [
            output.grad_fn if isinstance(output, torch.Tensor) else output.node
            for output in outputs
        ]


class Backward:
    """One call of the engine.

    With `create_graph=True`, `around_each_node` runs before and after each autograd node.
    """

    def __init__(
        self, trace: TraceState, roots: list[Any], around_each_node: Callable[..., None] | None
    ) -> None:
        self._trace, self._role, self._around_each_node = trace, _role(trace), around_each_node
        trace.is_in_own_backward |= self._role == "backward" and not trace.labels_around_backward
        self._nodes: list[Any] = []
        self._of_outer_backward: dict[Any, RunningGradFn] = {}
        self._hooks: list[Any] = []
        # It would trace our hooks into the user's graph.
        self._can_hook = not torch_api.compiled_autograd_is_on()
        self._roots_to_walk: list[Any] = []
        timelines = trace.timelines
        timelines.backwards += 1
        if timelines.backwards > 1 and self._can_hook and not threads.are_several(timelines):
            # To walk the whole autograd graph for each of many gradients would take quadratic time.
            # Only the engine knows which nodes it needs, and it tells only once it runs.
            self._roots_to_walk = [root for root in dict.fromkeys(roots) if root is not None]
            self._follow(self._roots_to_walk, {})
            inner = [root for root in self._roots_to_walk if root.next_functions]
            self._hooks += [
                root.register_prehook(self.follow_nodes_that_will_run) for root in inner
            ]
        else:
            self._follow(*_walk(roots))
        trace.labels_around_backward.append(dict(fx_traceback.current_meta.get("custom") or ()))

    def follow_nodes_that_will_run(self, grad_outputs: object) -> None:
        """The pre-hook of each root."""
        call_guarded("the autograd engine", self._walk_from_roots)

    def _walk_from_roots(self) -> None:
        roots, self._roots_to_walk = self._roots_to_walk, []
        nodes, shared = _walk(roots, torch._C._will_engine_execute_node)
        self._follow(nodes[len(roots) :], shared)

    def _follow(self, nodes: list[Any], shared: dict[Any, list[Any]]) -> None:
        trace, role, around = self._trace, self._role, self._around_each_node
        self._of_outer_backward |= {
            node: state.grad_fns[node] for node in nodes if node in state.grad_fns
        }
        for node, timeline in zip(nodes, self._timelines(nodes), strict=True):
            name, number = node.name(), node._sequence_nr()
            owner = timeline.owner_of(node, name, number) if timeline else None
            is_leaf, reruns_forward = number >= NO_NUMBER, torch_api.is_reentrant_checkpoint(name)
            state.grad_fns[node] = RunningGradFn(
                trace, role, _fields(name, number), owner, is_leaf, reruns_forward
            )
        for successor, predecessors in shared.items():
            owners = [state.grad_fns[node].owner for node in (successor, *predecessors)]
            for node in predecessors:
                state.grad_fns[node].shared += (owners,)
        if self._can_hook:
            may_accumulate = {node for predecessors in shared.values() for node in predecessors}
            self._hooks += [
                node.register_hook(state.grad_fns[node].finish) for node in may_accumulate
            ]
            for node in nodes if around else ():
                # A later compiled autograd would notice that it has had a hook.
                if not state.grad_fns[node].is_leaf:
                    self._hooks += node.register_prehook(around), node.register_hook(around)

    def _timelines(self, nodes: list[Any]) -> list[Timeline | None]:
        timelines = self._trace.timelines
        is_first_call = not self._nodes
        self._nodes += nodes
        if is_first_call and threads.are_several(timelines):
            # This thread may have made a node before its timeline began, under a number that is on
            # another timeline.
            return threads.timelines_of(self._trace, nodes, least=timelines.of_this_thread().start)
        if is_first_call:
            timelines.unclaimed.append(self._nodes)
        return [timelines.all()[0]] * len(nodes)

    def end(self, gradients: Any) -> None:
        self._trace.labels_around_backward.pop()
        for hook in self._hooks:
            hook.remove()
        for node in self._nodes:
            state.grad_fns.pop(node, None)
        state.grad_fns.update(self._of_outer_backward)
        timelines = self._trace.timelines
        # Claim the new nodes now, before the calling thread reaches their numbers.
        if threads.are_several(timelines):
            threads.timelines_of(
                self._trace,
                _walk(self._grad_fns_of(gradients))[0] if self._around_each_node else [],
            )
        timelines.unclaimed = [nodes for nodes in timelines.unclaimed if nodes is not self._nodes]

    def _grad_fns_of(self, gradients: Any) -> list[Any]:
        """The autograd nodes of the gradients that were returned, or else of those that were left
        on the leaves.
        """
        with torch._C.DisableTorchFunction():
            leaves = [
                node.variable for node in self._nodes if torch_api.is_accumulate_grad(node.name())
            ]
            tensors = [
                each for each in gradients or [leaf.grad for leaf in leaves] if each is not None
            ]
            # Asking a stale view for its grad_fn would make autograd rebuild it.
            return [
                (each._base if each._is_view() and each._version else each).grad_fn
                for each in tensors
            ]


def _role(trace: TraceState) -> str:
    """To AOTAutograd, a gradient that the program itself asks for is a part of the forward."""
    is_aot = trace.graph.purpose in ("joint", "inference", "export")
    is_the_joints_own = torch_api.is_backward_tag(fx_traceback.current_meta)
    return (
        "inner_backward"
        if is_aot and not is_the_joints_own and not running_grad_fn(trace)
        else "backward"
    )


def _walk(
    roots: list[Any], will_run: Callable[[Any], bool] | None = None
) -> tuple[list[Any], dict[Any, list[Any]]]:
    """The autograd nodes below `roots`, and the predecessors of each one whose gradients the engine
    has to add up.

    With `will_run`, the walk ends at the nodes that will not. It includes them, because their
    tensors' hooks may run.
    """
    first_predecessor = dict.fromkeys(root for root in roots if root is not None)
    nodes = list(first_predecessor)
    shared: dict[Any, list[Any]] = {}
    for node in nodes:
        edges = node.next_functions
        if will_run and edges and first_predecessor[node] is not None and not will_run(node):
            continue
        for successor, _ in edges:
            if successor in first_predecessor:
                first = first_predecessor[successor]
                shared.setdefault(successor, [] if first is None else [first]).append(node)
            elif successor is not None:
                first_predecessor[successor] = node
                nodes.append(successor)
    return nodes, shared
