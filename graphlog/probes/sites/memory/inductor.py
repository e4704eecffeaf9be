"""The buffers in which Inductor returns the outputs of a forward graph.

They can differ from the traced tensors: Inductor pads strides, copies a weight into another layout,
makes a view or a copy where the graph has the other, and writes a result over a larger buffer that
it is done with.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

from graphlog.format.events import Event, Storage
from graphlog.probes.patching.patch import Patch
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
