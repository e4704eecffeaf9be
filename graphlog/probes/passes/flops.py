"""The FLOPs of a graph's nodes, for traces without shapes and for replayed CUDA graphs."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphlog.format.events import Call


def flops_of(nodes: Iterable[Any]) -> Call:
    total = sum(map(_of_node, nodes))
    return {"flops": total} if total else {}


def _of_node(node: Any) -> int:
    formulas = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    if not isinstance(node.target, torch._ops.OpOverload) or "val" not in node.meta:
        return 0
    if (formula := formulas.get(node.target.overloadpacket)) is None:
        return 0
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    # A formula compares sizes, which would add a guard on a dynamic one.
    for value in tree_leaves([args, kwargs, node.meta["val"]]):
        sizes = value.shape if isinstance(value, torch.Tensor) else [value]
        if any(isinstance(size, torch.SymInt) for size in sizes):
            return 0
    try:
        return int(formula(*args, **kwargs, out_val=node.meta["val"]))
    except Exception:  # such as attention over nested tensors, whose formula reads their data
        return 0
