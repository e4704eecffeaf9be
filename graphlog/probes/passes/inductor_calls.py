"""The calls that Inductor writes into a graph's wrapper, in order, so that a profiler trace can be
joined to them.
"""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from graphlog.format.events import CPP_TEMPLATE, Call, Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.passes import snapshots
from graphlog.probes.passes.computed_nodes import computed_by, lowered_from
from graphlog.probes.passes.flops import flops_of
from graphlog.probes.patching.patch import Patch
from graphlog.recording import dispatcher, spans

_OPERATOR = re.compile(r"(?:torch\.ops\.)?(\w+)\.(\w+)(?:\.\w+)?")


@dataclass(eq=False)
class _Wrapper:
    """The code that is being generated for one graph."""

    scheduler: Any
    lowering: Any
    # Each with its scheduler nodes.
    calls: list[tuple[Call, list[Any]]] = field(default_factory=list)
    # The scheduler nodes of a kernel, by its name.
    announced: dict[str, list[Any]] = field(default_factory=dict)
    zeroed_workspaces: int = 0  # for the kernel whose call is written next
    # The calls that only add up a kernel's partial results, by id.
    final_sums: set[int] = field(default_factory=set)
    external: Call | None = None  # the external call that is being written


class _UnderWay(threading.local):
    def __init__(self) -> None:
        # A subgraph's code is generated in the middle of its parent's.
        self.stack: list[_Wrapper] = []


_under_way = _UnderWay()


def announce(kernel: str, steps: list[Any]) -> None:
    """Notes the scheduler nodes of the kernel whose call is written next."""
    if _under_way.stack:
        _under_way.stack[-1].announced[kernel] = steps


def _codegen_starts(scheduler: Any) -> _Wrapper:
    _under_way.stack.append(_Wrapper(scheduler, torch._inductor.virtualized.V.graph))
    return _under_way.stack[-1]


def _kernel_is_called(
    wrapper_code: object, kernel_name: str, *args: object, **kwargs: object
) -> None:
    if not _under_way.stack:
        return
    wrapper = _under_way.stack[-1]
    is_known = not kernel_name.startswith(torch_api.MULTI_KERNEL_PREFIX)
    call: Call = {"kernel": sanitize_text(kernel_name)} if is_known else {}
    if wrapper.external is not None:  # the user's own Triton kernel
        wrapper.external.update(call)
        return
    current = wrapper.scheduler.current_node
    steps = wrapper.announced.pop(kernel_name, None) or [
        step for step in current.get_nodes() if step.node is not None
    ]
    if kernel_name.startswith("cpp_") and any(step.is_template() for step in steps):
        call["kernel"] = kernel_name if wrapper.lowering.cpp_wrapper else CPP_TEMPLATE
    wrapper.calls += [
        ({"operator": "aten::zero_"}, steps) for _ in range(wrapper.zeroed_workspaces)
    ]
    wrapper.zeroed_workspaces = 0
    wrapper.calls.append((call, steps))
    if type(current).__name__ == torch_api.MIX_ORDER_REDUCTION:
        sums: Call = {}
        wrapper.calls.append(
            (sums, [step for step in current.node2.get_nodes() if step.is_reduction()])
        )
        wrapper.final_sums.add(id(sums))


def _workspace_is_zeroed(*args: object) -> None:
    if _under_way.stack:
        _under_way.stack[-1].zeroed_workspaces += 1


def _combo_kernel_is_called(kernel: Any, *args: object, **kwargs: object) -> None:
    """Inductor announces each of a group's kernels with the nodes of the whole group."""
    name = next(each for each in (*args, *kwargs.values()) if isinstance(each, str))
    parts = (part.features.scheduler_nodes() for part in kernel.sub_kernels)
    announce(name, [step for steps in parts for step in steps])


def _external_call_starts(scheduler: object, scheduler_node: Any) -> _Wrapper | None:
    steps = list(scheduler_node.get_nodes())
    kernel = steps[0].node
    if not _under_way.stack or type(kernel).__name__ in torch_api.SILENT_EXTERN_KERNELS:
        return None
    call: Call = {}
    if type(kernel).__name__ == torch_api.INVOKE_SUBGRAPH:
        if (snapshot := snapshots.known.get(kernel.subgraph.graph.module.graph)) and snapshot.state:
            call["subgraph"] = snapshot.state.id
    elif name := _operator_name(kernel.python_kernel_name or ""):
        call["operator"] = sanitize_text(name)
    wrapper = _under_way.stack[-1]
    wrapper.calls.append((call, steps))
    wrapper.external = call
    return wrapper


def _external_call_ends(wrapper: _Wrapper, error: BaseException | None) -> None:
    wrapper.external = None


def _operator_name(called: str) -> str | None:
    """`aten::mm` for `extern_kernels.mm` and `torch.ops.aten.mm.default`.

    None for any other kind of function.
    """
    if not (match := _OPERATOR.fullmatch(called)):
        return None
    library, name = match.groups()
    if library == "extern_kernels":
        library, name = "aten", torch_api.OPERATOR_BY_EXTERN_KERNEL.get(name, name)
    return (
        f"{library}::{name}"
        if torch._C._jit_get_schemas_for_operator(f"{library}::{name}")
        else None
    )


def _codegen_ends(wrapper: _Wrapper, error: BaseException | None) -> None:
    _under_way.stack.remove(wrapper)
    graph = wrapper.lowering.module.graph
    snapshot = snapshots.known.get(graph)
    # Inductor also compiles graphs of its own, in order to time them.
    if error or not snapshot or not snapshot.state:
        return
    every_step = (step for _, steps in wrapper.calls for step in steps)
    external = {
        lowered_from(step.node, graph)
        for step in every_step
        if step.is_extern() or step.is_template()
    }
    for call, steps in wrapper.calls:
        whole = [step for step in steps if step.is_extern() or id(call) in wrapper.final_sums]
        own = {lowered_from(step.node, graph) for step in whole} - {None}
        nodes = sorted(own) or computed_by(steps, wrapper.lowering, external)
        call["nodes"] = [node.name for node in nodes]
        call.update(flops_of(nodes))
    event: Event = {"event": "code.generated", "generated_by": "inductor"}
    event["graph_calls"] = [call for call, _ in wrapper.calls]
    if snapshot.path:
        event["subgraph"] = snapshot.path
    dispatcher.emit(
        [dispatcher.with_compile_id(snapshot.state.fields | event)], spans.current.span, "passes"
    )


PATCHES = (
    Patch(
        "torch._inductor.codegen.triton_combo_kernel",
        "ComboKernel.call_kernel",
        _combo_kernel_is_called,
    ),
    Patch(
        "torch._inductor.codegen.wrapper",
        "PythonWrapperCodegen.make_zero_buffer",
        _workspace_is_zeroed,
    ),
    Patch("torch._inductor.scheduler", "Scheduler.codegen", _codegen_starts, finish=_codegen_ends),
    Patch(
        "torch._inductor.scheduler",
        "Scheduler.codegen_extern_call",
        _external_call_starts,
        finish=_external_call_ends,
    ),
    Patch(
        "torch._inductor.codegen.wrapper",
        "PythonWrapperCodegen.generate_kernel_call",
        _kernel_is_called,
    ),
)
