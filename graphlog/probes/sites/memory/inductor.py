"""The buffers in which Inductor returns the outputs of a forward graph.

They can differ from the traced tensors: Inductor pads strides, copies a weight into another layout,
makes a view or a copy where the graph has the other, and writes a result over a larger buffer that
it is done with.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from graphlog.format.events import Event, LiveTensor, Storage
from graphlog.probes.patching.patch import Patch
from graphlog.probes.sites.memory.lifetimes import FOREVER, Lifetime, kind_of_input, report, size_of
from graphlog.probes.sites.memory.partition import forward_modules
from graphlog.probes.sites.memory.sizes import Sizes
from graphlog.recording import dispatcher, spans

# For each GraphLowering, the name of the buffer whose memory a buffer has taken over.
_reused: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def _buffer_is_reused(line: Any, *args: object, **kwargs: object) -> None:
    lowering = sys.modules["torch._inductor.virtualized"].V.graph
    _reused.setdefault(lowering, {})[line.reused_as.get_name()] = line.node.get_name()


def _code_is_generated(call: tuple[Any, ...], result: object) -> None:
    lowering = call[0]
    if lowering.module in forward_modules:
        sizes = Sizes()
        event: Event = {"event": "outputs.allocated"}
        event["output_storages"] = [
            _storage_of(output, lowering, sizes) for output in lowering.graph_outputs
        ]
        dispatcher.emit([dispatcher.with_compile_id(event | sizes.fields())], spans.current.span)
    if lowering.module in forward_modules or (
        lowering.is_backward and not hasattr(lowering, "parent")
    ):
        _report_peak(lowering)


def _report_peak(lowering: Any) -> None:
    """Fusion makes most of a graph's tensors unnecessary, so Inductor's buffers count instead."""
    steps, shape_env = lowering.scheduler.nodes, lowering.sizevars.shape_env
    found: dict[str, Lifetime] = {}
    # The graph's own list has the parameters and inputs, which the backward also calls `primals`.
    for node in lowering.module.graph.find_nodes(op="placeholder") if lowering.is_backward else ():
        value = node.meta.get("val")
        if hasattr(value, "untyped_storage") and not node.name.startswith("primals"):
            size = _bytes_of(lowering.graph_inputs_original.get(node.name), lowering, shape_env)
            tensor = LiveTensor(node=node.name, bytes=size, kind=kind_of_input(node.name))
            found[node.name] = Lifetime(
                tensor, 0, FOREVER if tensor["kind"] == "temporaries" else 0
            )
    names = []
    for position, step in enumerate(steps):
        names.append("")
        for output in step.get_outputs():
            origins = (node for node in output.node.origins if node.graph is lowering.module.graph)
            names[-1] = getattr(max(origins, default=None), "name", "")
            if (name := output.get_name()) in lowering.removed_buffers:
                continue
            if _allocation_of(name, lowering) == name:
                size = _bytes_of(output.node, lowering, shape_env)
                tensor = LiveTensor(node=names[-1], bytes=size, kind="temporaries")
                found[name] = Lifetime(tensor, position, position)
        used = [*(read.name for read in step.read_writes.reads), *step.get_buffer_names()]
        for name in used:
            real_name = lowering.scheduler.mutation_real_name.get(name, name)
            if lifetime := found.get(_allocation_of(real_name, lowering)):
                lifetime.last = max(lifetime.last, position)
    for name in lowering.get_output_names():
        if lifetime := found.get(_allocation_of(name, lowering)):
            lifetime.last = FOREVER
            lifetime.tensor["kind"] = "gradients" if lowering.is_backward else "activations"
    report("backward" if lowering.is_backward else "forward", "inductor", names, [*found.values()])


def _bytes_of(buffer: Any, lowering: Any, shape_env: Any) -> int:
    if not isinstance(getattr(buffer, "layout", None), sys.modules["torch._inductor.ir"].Layout):
        return 0
    size = lowering.get_allocation_storage_size(buffer) * buffer.get_dtype().itemsize
    return size_of(size, shape_env)


def _storage_of(value: Any, lowering: Any, sizes: Sizes) -> Storage | None:
    """None for what is no tensor."""
    ir = sys.modules["torch._inductor.ir"]
    if not isinstance(value, ir.IRNode) or not value.has_tensor_output():
        return None
    name = _allocation_of(value.get_name(), lowering)
    if name in lowering.graph_inputs or name in lowering.constants:
        return {"name": name, "kind": "input"}
    buffer = lowering.get_buffer(name)
    if isinstance(buffer, ir.MultiOutput) and isinstance(
        call := buffer.inputs[0], ir.InvokeSubgraph
    ):
        return _storage_from_subgraph(call, buffer.indices[0][1], lowering, sizes)
    size = lowering.get_allocation_storage_size(buffer) * buffer.get_dtype().itemsize
    return sizes.storage(name, "activation", size, lowering.sizevars.shape_env)


def _allocation_of(name: str, lowering: Any) -> str:
    """The name of the input or buffer that owns the memory."""
    reused = _reused.get(lowering, {})
    while buffer := lowering.name_to_buffer.get(name):
        shared = [reused[name]] if name in reused else [*buffer.get_inputs_that_alias_output()]
        if not (shared := shared or buffer.get_mutation_names()):
            break
        name = shared[0]
    return name


def _storage_from_subgraph(call: Any, position: int, lowering: Any, sizes: Sizes) -> Storage | None:
    """Each call of a nested compile region allocates its own buffers, and may return one of its
    inputs.
    """
    inner = call.subgraph.graph
    storage = _storage_of(inner.graph_outputs[position], inner, sizes)
    if storage is None or storage["name"] in inner.constants:
        return storage
    if storage["kind"] == "input":
        return _storage_of(
            call.inputs[list(inner.graph_inputs).index(storage["name"])], lowering, sizes
        )
    storage["name"] = f"{call.get_name()}.{storage['name']}"
    return storage


PATCHES = (
    Patch("torch._inductor.codegen.wrapper", "ReuseLine.codegen", _buffer_is_reused),
    Patch("torch._inductor.graph", "GraphLowering.codegen", after=_code_is_generated),
)
