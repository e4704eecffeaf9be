"""The kernel that each node ends up in, as Inductor's code generators name it."""

from __future__ import annotations

from typing import Any

from graphlog.format.events import Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.passes import computed_nodes, fx_calls, inductor_calls, snapshots
from graphlog.probes.patching.patch import Patch
from graphlog.recording import dispatcher, spans


def _steps(schedule: Any) -> list[Any]:
    """The scheduler nodes of a generated kernel. Its schedule also holds markers."""
    steps = (
        step
        for item in schedule
        for step in (item.get_nodes() if hasattr(item, "get_nodes") else ())
    )
    return [step for step in steps if step.node is not None]


def _origins(schedule: Any, is_extern: bool) -> list[Any]:
    if is_extern:
        return (
            [schedule.origin_node] if schedule.origin_node is not None else list(schedule.origins)
        )
    return [origin for step in _steps(schedule) for origin in step.node.origins]


def _named(node_schedule: Any, kernel_name: str | None, is_extern: bool = False) -> None:
    """Every backend reports here, also while PyTorch's own provenance tracking is off."""
    if not kernel_name:
        return
    if not is_extern:
        inductor_calls.announce(kernel_name, _steps(node_schedule))
    context: Event = dispatcher.with_compile_id({"kernel": sanitize_text(kernel_name)})
    events = []
    for node in sorted(set(_origins(node_schedule, is_extern))):
        if (snapshot := snapshots.known.get(node.graph)) and (lowered := snapshot.of(node)):
            events.append(snapshot.event("node.lowered", lowered, context))
    dispatcher.emit(events, spans.current.span, "passes")


PATCHES = (
    Patch(
        "torch._inductor.debug", "set_kernel_post_grad_provenance_tracing", _named, imported=True
    ),
    *inductor_calls.PATCHES,
    *computed_nodes.PATCHES,
    *fx_calls.PATCHES,
)
