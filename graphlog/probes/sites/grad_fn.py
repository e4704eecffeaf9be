"""The `grad_fn` artifact: PyTorch's tracing state entering and leaving an autograd node."""

from __future__ import annotations

from torch.fx import traceback as fx_traceback

from graphlog.format.events import Event
from graphlog.probes.ownership.backward import current_trace
from graphlog.probes.patching.patch import Patch
from graphlog.probes.torch_api import NO_NUMBER, current_autograd_node
from graphlog.recording import dispatcher, spans


def _report(name: str) -> None:
    numbers = fx_traceback.current_meta.get("grad_fn_seq_nr")
    if not numbers or not fx_traceback.has_preserved_node_meta():
        return  # PyTorch leaves its tracing state alone then
    graph = trace.graph if (trace := current_trace()) else None
    event: Event = (graph.fields if graph else dispatcher.with_compile_id({})) | {"event": name}
    if (node := current_autograd_node()) is not None:
        event["grad_fn"] = node.name()
    if numbers[-1] < NO_NUMBER:
        event["grad_fn_seq_nr"] = numbers[-1]
    dispatcher.emit([event], graph.span if graph else spans.current.span, "grad_fn")


PATCHES = (
    Patch(
        "torch.fx.traceback",
        "set_grad_fn_seq_nr",
        after=lambda call, result: _report("grad_fn.entered"),
    ),
    Patch("torch.fx.traceback", "reset_grad_fn_seq_nr", before=lambda: _report("grad_fn.left")),
)
