"""Shows each op of a trace to `Views`, with the tensors that autograd sees."""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

import torch

from graphlog.probes.ownership import owners
from graphlog.probes.ownership.backward import current_trace
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing.state import state


@cache
def _kind_of(
    op: Any,
) -> Literal["view", "mutates_first_argument", "mutates_another", "no_gradient", "other"]:
    if not (schema := getattr(op, "_schema", None)):
        return "other"
    if schema.is_mutable:
        first = schema.arguments[0].alias_info
        return "mutates_first_argument" if first and first.is_write else "mutates_another"
    if schema.name == "aten::detach" or not any(
        "Tensor" in str(result.type) for result in schema.returns
    ):
        return "no_gradient"
    return "view" if op.is_view and "Tensor" in str(schema.arguments[0].type) else "other"


def _dispatched(call: tuple[Any, ...], result: Any, is_functional: bool = True) -> None:
    """`call` holds the mode, the op, the tensor types and the op's arguments."""
    if state.grad_fns and not torch.is_grad_enabled():
        return  # an ordinary backward makes no autograd nodes
    if result is NotImplemented or len(call) < 4 or not (trace := current_trace()):
        return
    if is_functional:
        trace.is_functional = True
    elif trace.is_functional:
        return  # autograd works on the tensors of the outermost mode
    op, arguments = call[1], call[3]
    if (kind := _kind_of(op)) == "no_gradient":
        return
    views = trace.timelines.of_this_thread().views
    if kind == "view":
        views.saw_view(op, arguments, result, owners.owner_now(trace))
    elif views.mutated or kind != "other":
        views.saw_op(arguments, mutates=kind == "mutates_first_argument")


def _dispatched_by_proxy_mode(call: tuple[Any, ...], result: Any) -> None:
    if call[0].pre_dispatch and (trace := current_trace()):
        # This mode is above autograd, so an op gets its FX node first and its autograd node after
        # that.
        owners.assign_pending_owners(trace)
        trace.timelines.of_this_thread().views.watch_from_above_autograd()
    _dispatched(call, result, is_functional=False)


def functionalization_is_on() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


FUNCTIONAL_MODE = Patch(
    "torch._subclasses.functional_tensor",
    "FunctionalTensorMode.__torch_dispatch__",
    after=_dispatched,
)
PROXY_MODE = Patch(
    "torch.fx.experimental.proxy_tensor",
    "ProxyTorchDispatchMode.__torch_dispatch__",
    after=_dispatched_by_proxy_mode,
)
