"""Describes the tensors that one graph saves and recomputes, from the fake tensors on its nodes."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Any, cast

import torch
from torch._subclasses.fake_tensor import FakeTensor

from graphlog.format.events import Event, GraphTensor, Storage, TensorList
from graphlog.probes import torch_api
from graphlog.probes.sites.memory.sizes import Sizes, shape_of
from graphlog.probes.tracing.places import place_of, target_name
from graphlog.probes.tracing.state import GraphState
from graphlog.recording import dispatcher, spans

_INPUTS = ("placeholder", "get_attr")
_CASTS = ("aten._to_copy.default", "prims.convert_element_type.default")


class Listing:
    """`fx_graph` is the graph that holds the forward, and `weights` are the names of its parameters
    and buffers.
    """

    def __init__(self, graph: GraphState, fx_graph: Any, weights: Collection[str]) -> None:
        self._graph, self._weights = graph, weights
        self._sizes = Sizes()
        self._events: list[Event] = []
        # By the id of a fake storage, and by the name of its node.
        self._storages: dict[int | str, Storage] = {}
        self._inputs = {
            torch_api.storage_id(node.meta["val"]): node
            for op in _INPUTS
            for node in fx_graph.find_nodes(op=op, sort=False)
            if _has_storage(node.meta.get("val"))
        }

    def add_saved(self, node: Any, readers: Iterable[Any], output: int | None = None) -> None:
        if tensor := self._describe(node, readers):
            if output is not None:
                tensor["output"] = output
            # The backward graph has a placeholder of this name.
            self._storages[node.name] = tensor["storage"]
            self._events.append({"event": "tensor.saved_for_backward", "graph_tensor": tensor})

    def add_recomputed(self, node: Any, readers: Iterable[Any]) -> None:
        if tensor := self._describe(node, readers):
            self._events.append({"event": "tensor.recomputed_in_backward", "graph_tensor": tensor})

    def emit(
        self, users_pass: str | None = None, replaces: Collection[str] = (), has_hooks: bool = False
    ) -> None:
        about: TensorList = {"length": len(self._events)}
        if replaces:
            about["replaces"] = sorted(replaces)
        if has_hooks:
            about["hooks"] = True
        first: Event = {"event": "tensors.listed", "tensor_list": about}
        first.update(self._sizes.fields())
        if users_pass:
            first["pass"] = users_pass
        dispatcher.emit(
            [self._graph.fields | event for event in (first, *self._events)], spans.current.span
        )

    def _describe(self, node: Any, readers: Iterable[Any]) -> GraphTensor | None:
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor):
            return None
        base, inner = _base_of(node), None
        if _is_from_nested_region(base):
            base, inner = _follow_into_region(base)
        tensor = {
            "node": node.name,
            "target": target_name(node.target),
            "made_by": _op_of(inner or base),
            "shape": shape_of(value),
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "storage": self._storage_of(base, inner),
            "readers": [reader.name for reader in readers],
        }
        return cast(GraphTensor, tensor | place_of(node.meta))

    def _storage_of(self, base: Any, inner: Any) -> Storage:
        if base.name in self._storages:
            return self._storages[base.name]
        if inner and _has_storage(value := inner.meta.get("val")):
            return self._sizes.storage_of(f"{base.args[0].name}.{inner.name}", "activation", value)
        value = base.meta.get("val")
        if not _has_storage(value):  # such as a sparse tensor
            return {"name": base.name, "kind": self._kind_of(base)}
        if (key := torch_api.storage_id(value)) not in self._storages:
            base = self._inputs.get(key, base)
            self._storages[key] = self._sizes.storage_of(base.name, self._kind_of(base), value)
        return self._storages[key]

    def _kind_of(self, base: Any) -> str:
        if base.op in _INPUTS:
            return "parameter" if base.name in self._weights else "input"
        is_cast = (
            target_name(base.target) in _CASTS and _base_of(base.args[0]).name in self._weights
        )
        return "weight_cast" if is_cast else "activation"


def _has_storage(value: object) -> bool:
    return isinstance(value, FakeTensor) and value.layout is torch.strided


def _base_of(node: Any) -> Any:
    """The node whose storage this one shares.

    The fake tensors of a trace with real tensors do not show that.
    """
    while (
        node.op == "call_function"
        and node.args
        and isinstance(first := node.args[0], torch.fx.Node)
    ):
        op = first.target if node.target is operator.getitem else node.target
        if not (isinstance(op, torch._ops.OpOverload) and _returns_first_argument(op)):
            break
        node = first
    return node


def _op_of(node: Any) -> str:
    return target_name((node.args[0] if node.target is operator.getitem else node).target)


def _is_from_nested_region(node: Any) -> bool:
    return (
        node.target is operator.getitem
        and getattr(node.args[0].target, "__name__", "") == torch_api.NESTED_REGION
    )


def _follow_into_region(result: Any) -> tuple[Any, Any]:
    """All calls of a nested compile region share its fake tensors, although each call allocates its
    own.

    Returns `result` and the node inside that allocates it or, if the region returns an operand,
    that operand's base.
    """
    call, position = result.args
    region = getattr(call.graph.owning_module, call.args[0].target).graph
    inner = _base_of(region.output_node().args[0][position])
    if inner.op != "placeholder":
        return result, inner
    operand = _base_of(call.args[2 + region.find_nodes(op="placeholder").index(inner)])
    return _follow_into_region(operand) if _is_from_nested_region(operand) else (operand, None)


@lru_cache(maxsize=1024)
def _returns_first_argument(op: Any) -> bool:
    """True for a view, and for an op that works in place."""
    schema = op._schema
    return op is torch_api.UNSAFE_VIEW or bool(
        schema.returns and schema.returns[0].alias_info and schema.arguments[0].alias_info
    )
