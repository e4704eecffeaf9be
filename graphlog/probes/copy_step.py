"""The forward-to-backward copy: one verdict for every node, read from what PyTorch did to it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.notices import describe
from graphlog.probes import graphs
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch
from graphlog.probes.places import about, place_of
from graphlog.values import clean_labels, clean_text

_UTILS = "torch._functorch._aot_autograd.utils"
_ABSENT = object()
_STACKS = ("fwd_nn_module_stack", "fwd_source_fn_stack")
_BATCH = 256
_BARE = (_ABSENT, _ABSENT, None, None)

# Repair's way in: called with the joint module and the donors by number once the verdicts are out.
afterwards: Callable[[Any, dict[int, Any]], None] | None = None


class _Step:
    def __init__(self, joint: Any) -> None:
        self.joint = joint
        self.root = graphs.of_graph(joint.graph)
        self.span = spans.Span(spans.current.span)
        self.fields = hub.in_compile({"event": "", "joint": self.root.id, "purpose": self.root.purpose})
        self.donors: dict[int, Any] | None = None  # PyTorch's own table, once it has filled it
        self.before: dict[Any, tuple[Any, ...]] = {}


class _Thread(threading.local):
    step: _Step | None = None


_thread = _Thread()


def _start(fx_g: Any) -> _Step:
    step = _Step(fx_g)
    count = 0
    for _, graph in graphs.with_subgraphs(fx_g) if hub.recordings else ():
        count += len(graph.nodes)
        for node in graph.nodes:
            meta = node.meta
            custom = meta.get("custom")
            if custom is not None or "fwd_nn_module_stack" in meta or "fwd_source_fn_stack" in meta:
                stacks = meta.get("fwd_nn_module_stack", _ABSENT), meta.get("fwd_source_fn_stack", _ABSENT)
                step.before[node] = (*stacks, custom, custom.copy() if type(custom) is dict else custom)
    hub.start(step.fields | {"event": "copy.started", "node_count": count}, step.span)
    _thread.step = step
    return step


def _saw_donors(fx_g: Any, fwd_seq_nr_to_node: dict[int, Any]) -> None:
    if _thread.step:
        _thread.step.donors = fwd_seq_nr_to_node


def _finish(step: _Step, error: BaseException | None) -> None:
    _thread.step = None
    counts: dict[str, int] = {}
    try:
        for path, graph in graphs.with_subgraphs(step.joint) if hub.recordings else ():
            traced = graphs.of_graph(graph)
            fields = traced.blank | step.fields | {"subgraph": clean_text(path)}
            live = _live_nodes(graph)
            events = []
            for node in graph.nodes:
                event, verdict = _verdict(step, traced, node, fields)
                if node not in live:
                    event["dead"] = True
                counts[verdict] = counts.get(verdict, 0) + 1
                events.append(event)
                if len(events) == _BATCH:
                    hub.emit_nodes(events, step.span)
                    events = []
            if events:
                hub.emit_nodes(events, step.span)
    finally:
        last = step.fields | {"event": "copy.finished", "counts": counts}
        hub.finish(last | {"error": clean_text(describe(error))} if error else last, step.span)
    if afterwards and not error:
        afterwards(step.joint, step.donors or {})


def _live_nodes(graph: Any) -> set[Any]:
    live: set[Any] = set()
    for node in reversed(graph.nodes):
        if node in live or node.is_impure():
            live.add(node)
            live.update(node._input_nodes)
    return live


def _verdict(step: _Step, graph: Traced, node: Any, fields: Event) -> tuple[Event, str]:
    meta = node.meta
    event = about(node, "meta.skipped", fields)
    tag = meta.get("partitioner_tag")
    if type(tag) is str:
        event["tag"] = tag
    if evidence := graph.evidence.get(node.name):
        event.update(evidence.fields)

    donor = step.donors.get(meta.get("seq_nr")) if step.donors else None
    old_modules, old_functions, old_custom, old_labels = before = step.before.get(node, _BARE)
    modules, functions = meta.get("fwd_nn_module_stack", _ABSENT), meta.get("fwd_source_fn_stack", _ABSENT)
    custom = meta.get("custom")
    from_donor = (
        donor is not None
        and modules is donor.meta.get("nn_module_stack")
        and functions is donor.meta.get("source_fn_stack")
    )
    changed = modules is not old_modules or functions is not old_functions or custom is not old_custom

    # A second copy step writes the same objects again, which no comparison can see.
    if changed or (from_donor and tag == "is_backward" and not meta.get("is_gradient_acc")):
        event["event"], event["source"] = "meta.copied", "forward_node"
        written = [*filter(meta.__contains__, _STACKS)]
        event["fields"] = [*written, "custom"] if custom is not old_custom else written
        event["overwritten"] = {} if before is _BARE else _overwritten(event, old_labels, old_modules)
        if donor is not None and from_donor:
            inside = _name_donor(event, donor, node, graph).inside
            if evidence and evidence.owner and event.get("custom") != evidence.owner.place.get("custom"):
                event["owner"] = evidence.owner.as_of_now(donor.meta.get("custom"), event.get("custom"))
            if inside and evidence and evidence.owner and inside.get(donor.name) is evidence.owner:
                event["in_function"] = True
        return event, "copied"
    if donor is node:
        event["event"] = "meta.indexed"
        return event, "indexed"

    if "seq_nr" not in meta:
        reason = "no_seq_nr"
    elif step.donors is None:
        reason = "unknown"
    elif tag != "is_backward":
        reason = "unknown" if donor is None else "duplicate_seq_nr"
        if donor is not None:
            _name_donor(event, donor, node, graph)
    elif meta.get("is_gradient_acc"):
        reason = "gradient_accumulation"
    else:
        reason = "no_forward_match" if donor is None else "unknown"
    event["reason"] = reason
    return event, reason


def _name_donor(event: Event, donor: Any, node: Any, graph: Traced) -> Traced:
    """Returns the donor's graph."""
    event["from_node"] = donor.name
    if donor.graph is not node.graph:
        graph = graphs.of_graph(donor.graph)
        event["from_graph"] = graph.id
    return graph


def _overwritten(now: Event, old_labels: object, old_modules: object) -> dict[str, Any]:
    overwritten: dict[str, Any] = {}
    if old_labels is not None:
        labels = now.get("custom", {}).items()
        if lost := {key: value for key, value in clean_labels(old_labels).items() if (key, value) not in labels}:
            overwritten["custom"] = lost
    if old_modules is not _ABSENT:
        old_module = place_of({"nn_module_stack": old_modules}).get("module")
        if old_module and old_module != now.get("module"):
            overwritten["fwd_nn_module_stack"] = old_module
    return overwritten


PATCHES = (
    Patch(_UTILS, "copy_fwd_metadata_to_bw_nodes", _start, finish=_finish, imported=True),
    Patch(_UTILS, "_collect_fwd_nodes_from_subgraph", _saw_donors),
)
