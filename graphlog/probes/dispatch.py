"""Shows `views` the ops of a trace, with the tensors that autograd sees."""

from __future__ import annotations

from typing import Any

import torch

from graphlog.probes import graphs, owners
from graphlog.probes.backward import running
from graphlog.probes.patching import Patch

_thread = graphs.thread
_is_grad_enabled = torch.is_grad_enabled
_kinds: dict[int, str] = {}
_operators: list[object] = []  # so that their ids stay theirs


def _kind_of(op: Any) -> str:
    """`view`, `mutation` of its first argument, `write` to another, `query` that no gradient can pass, or `other`."""
    schema = getattr(op, "_schema", None)
    kind = "other"
    if schema and schema.is_mutable:
        first = schema.arguments[0].alias_info
        kind = "mutation" if first and first.is_write else "write"
    elif schema and (schema.name == "aten::detach" or not any("Tensor" in str(r.type) for r in schema.returns)):
        kind = "query"
    elif schema and op.is_view and "Tensor" in str(schema.arguments[0].type):
        kind = "view"
    _kinds[id(op)] = kind
    _operators.append(op)
    return kind


def _dispatched(call: tuple[Any, ...], result: Any, functional: bool = True) -> None:
    if running and not _is_grad_enabled():
        return  # an ordinary backward makes no autograd nodes
    graph = traces[-1] if (traces := _thread.traces) else owners.current_graph()
    if graph is None or (tracing := graph.tracing) is None or result is NotImplemented or len(call) < 4:
        return
    if functional:
        tracing.functional = True
    elif tracing.functional:
        return  # autograd works on the tensors of the outermost mode
    op = call[1]
    kind = _kinds.get(id(op)) or _kind_of(op)
    if kind != "query":
        views = (tracing.home if traces else tracing.timelines.here()).views
        if kind == "view":
            views.saw_view(op, call[3], result, owners.owner_now(graph, tracing))
        elif views.mutated or kind != "other":
            views.saw_op(call[3], mutates=kind == "mutation")


def _proxy_dispatched(call: tuple[Any, ...], result: Any) -> None:
    if call[0].pre_dispatch and (graph := owners.current_graph()) and graph.tracing:
        # This mode is above autograd: an op gets its FX node first, and its autograd node after that.
        owners.settle(graph, graph.tracing)
        graph.tracing.timelines.here().views.watch_from_above()
    _dispatched(call, result, False)


def is_functional() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


FUNCTIONAL = Patch("torch._subclasses.functional_tensor", "FunctionalTensorMode.__torch_dispatch__", after=_dispatched)
PLAIN = Patch(
    "torch.fx.experimental.proxy_tensor", "ProxyTorchDispatchMode.__torch_dispatch__", after=_proxy_dispatched
)
