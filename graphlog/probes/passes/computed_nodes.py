"""Which FX nodes a kernel of Inductor's really computes.

Its `origins` also hold nodes whose results it only reads.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphlog.probes.patching.patch import Patch

_ALSO_VIEWS = (operator.getitem, torch.ops.aten._unsafe_view.default)
# For each GraphLowering, by buffer name: the node whose value was first computed for an external
# kernel to read.
_computed_inputs: WeakKeyDictionary[Any, dict[str, Any]] = WeakKeyDictionary()


def lowered_from(buffer: Any, graph: Any) -> Any:
    """The node that was being lowered when `buffer` was made, or None.

    Its other origins come before that node.
    """
    return max((node for node in buffer.origins if node.graph is graph), default=None)


def computed_by(steps: Iterable[Any], lowering: Any, external: set[Any]) -> list[Any]:
    """The nodes of one kernel, in the graph's order.

    Views are left out, unless it does nothing but copy them.

    `steps` are the kernel's scheduler nodes, and `external` are the nodes that have a call or a
    template of their own.
    """
    nodes = sorted({node for step in steps for node in _of_step(step, lowering, external)})
    return [node for node in nodes if not _is_view(node)] or nodes


def _of_step(step: Any, lowering: Any, external: set[Any]) -> list[Any]:
    """Walks back from the node that the step stores, as far as the buffers that it reads."""
    origins, stored = step.node.origins, step.node.get_origin_node()
    if step.node.get_name() in _computed_inputs.get(lowering, ()):
        stored = _computed_inputs[lowering][step.node.get_name()]
    elif step.is_template() or stored not in origins or stored in external:
        stored = lowered_from(step.node, lowering.module.graph)
    if stored is None:
        return []
    # The template itself, or a copy into the layout that an external kernel needs.
    if stored in external:
        return [stored]
    buffers = (lowering.name_to_buffer.get(read.name) for read in step.read_writes.reads)
    seen = {stored, *(buffer.get_origin_node() for buffer in buffers if buffer is not None)}
    found = [stored]
    for node in found:
        inputs = [
            each
            for each in node._input_nodes
            if each in origins and each not in seen and each not in external
        ]
        seen.update(inputs)
        found += inputs
    computed = [node for node in found if node.op == "call_function"]
    return computed or _external_readers(step, lowering, external)


def _external_readers(step: Any, lowering: Any, external: set[Any]) -> list[Any]:
    """A step that computes no node copies an input of the graph into the layout that these nodes
    need.
    """
    readers = (user.node for output in step.get_outputs() for user in output.users)
    buffers = (
        buffer for reader in readers if (buffer := getattr(reader, "node", None)) is not None
    )
    return [
        node
        for buffer in buffers
        if (node := lowered_from(buffer, lowering.module.graph)) in external - {None}
    ]


def _is_view(node: Any) -> bool:
    return node.target in _ALSO_VIEWS or getattr(node.target, "is_view", False)


def _input_is_copied(args: tuple[Any, ...], copy: Any) -> None:
    """The copy's origins name the external kernel, even if the input was never stored and the copy
    computes it.
    """
    ir, lowering, value = torch._inductor.ir, torch._inductor.virtualized.V.graph, args[0]
    while isinstance(value, (ir.MutableBox, ir.BaseView)):
        value = value.data
    if isinstance(value, ir.Loops):
        _computed_inputs.setdefault(lowering, {})[copy.get_name()] = lowered_from(
            value, lowering.module.graph
        )


PATCHES = (Patch("torch._inductor.ir", "ExternKernel.copy_input", after=_input_is_copied),)
