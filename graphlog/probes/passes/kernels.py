"""The kernel that each node ends up in, as Inductor's code generators name it."""

from __future__ import annotations

from typing import Any

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.probes.passes import shadows
from graphlog.probes.patching import Patch
from graphlog.values import clean_text


def _origins(schedule: Any, is_extern: bool) -> list[Any]:
    if is_extern:
        return [schedule.origin_node] if schedule.origin_node is not None else list(schedule.origins)
    steps = (step for item in schedule for step in (item.get_nodes() if hasattr(item, "get_nodes") else ()))
    return [origin for step in steps if step.node is not None for origin in step.node.origins]


def _named(node_schedule: Any, kernel_name: str | None, is_extern: bool = False) -> None:
    """Every backend reports here, also while PyTorch's own provenance tracking is off."""
    if not kernel_name:
        return
    context: Event = hub.in_compile({"kernel": clean_text(kernel_name)})
    events = []
    for node in sorted(set(_origins(node_schedule, is_extern))):
        if (shadow := shadows.known.get(node.graph)) and (record := shadow.record(node)):
            events.append(shadow.event("node.lowered", record, context))
    hub.emit(events, spans.current.span, "passes")


PATCHES = (Patch("torch._inductor.debug", "set_kernel_post_grad_provenance_tracing", _named, imported=True),)
