"""What `graphlog memory` answers, for the page."""

from __future__ import annotations

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.memory.peak import Allocation
from graphlog.analysis.memory.saved import BYTES, Saved
from graphlog.analysis.memory.sizes import COPIES, exact_size, tensor_type
from graphlog.analysis.memory.tensors import Tensor
from graphlog.reporters.html.costs import Costs, Leaf
from graphlog.runtime.sizes import size


def memory_costs(memory: Saved) -> Costs:
    tensors = [tensor for graph in memory.counted for tensor in graph.tensors]
    leaves = [_leaf(tensor) for tensor in tensors if not tensor.is_free]
    if memory.measured is not None:
        known = {(tensor.graph, tensor.node): tensor for tensor in tensors}
        leaves = [leaf for leaf in leaves if leaf.column == "recomputed"]
        leaves += [
            _measured_leaf(each, known.get((each.graph or "", each.node or "")))
            for each in memory.measured
        ]
    notes = memory.notes()
    if free := sum(tensor.bytes or 0 for tensor in tensors if tensor.is_free):
        notes.append(
            f"parameters, buffers and inputs of {size(free)} are left out, since saving them "
            "costs nothing"
        )
    if others := [graph.listing.name for graph in memory.alternatives]:
        notes.append(
            "of graphs that replace each other the largest counts, so "
            f"{wording.some(others)} is left out"
        )
    if len(memory.by_rank) > 1:
        notes.append(
            f"this is the rank that needs most, of {wording.ranks(memory.by_rank)}; `--rank` "
            "picks another"
        )
    headline = f"{exact_size(memory.total)} is saved for the backward"
    caption = f"on rank {memory.rank}" if set(memory.by_rank) != {0} else ""
    headline = f"{headline} {caption}".strip()
    return Costs(
        "memory", headline, memory.rank, BYTES.columns, leaves, {}, memory.gaps, notes, caption
    )


def _measured_leaf(saved: Allocation, tensor: Tensor | None) -> Leaf:
    if tensor:
        return _leaf(tensor)._replace(module=saved.module, value=saved.bytes)
    return Leaf(saved.module, saved.owner or {}, "saved", saved.bytes, saved.op, "", "", [], [])


def _leaf(tensor: Tensor) -> Leaf:
    details = [f"{tensor_type(tensor.dtype, tensor.shape)} on {tensor.device}", f"from {tensor.op}"]
    details += filter(
        None, [COPIES.get(tensor.kind), tensor.expression and f"{tensor.expression} bytes"]
    )
    return Leaf(
        module=Grouping().name_of(tensor.item()),
        owner=tensor.owner or {},
        column="recomputed" if tensor.is_recomputed else "saved",
        value=tensor.bytes or 0,
        name=tensor.node,
        detail=", ".join(details),
        code=tensor.code,
        nodes=[(tensor.graph, tensor.node)],
        shares=[(tensor.graph, tensor.node, 0 if tensor.is_recomputed else tensor.bytes or 0)],
        readers=[(tensor.graph, name) for name in tensor.readers],
    )
