"""The forward-to-backward copy: one verdict for every node, read from what PyTorch did to it."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import compress, islice, product
from typing import Any

from graphlog import hub, spans
from graphlog.encoding import Draft, Part, part_of, quoted
from graphlog.notices import describe
from graphlog.probes import graphs, parts
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch
from graphlog.probes.places import labels_lost, place_of
from graphlog.values import clean_text

_UTILS = "torch._functorch._aot_autograd.utils"
_ABSENT = object()
_FIELDS = ("fwd_nn_module_stack", "fwd_source_fn_stack", "custom")
_COPIED = {
    written: part_of({"source": "forward_node", "fields": [*compress(_FIELDS, written)]})
    for written in product((False, True), repeat=len(_FIELDS))
}
_ONTO_NOTHING = [f'{_COPIED[True, True, labelled]},"overwritten":{{}},"from_node":' for labelled in (False, True)]
_BATCH = 256
_BARE = (_ABSENT, _ABSENT, None, None)

# Repair's way in: called with the joint module and the donors by number once the verdicts are out.
afterwards: Callable[[Any, dict[int, Any]], None] | None = None


class _Step:
    def __init__(self, joint: Any) -> None:
        self.joint = joint
        self.root = graphs.of_graph(joint.graph)
        self.span = spans.Span(spans.current.span)
        self.fields = hub.in_compile({"joint": self.root.id, "purpose": self.root.purpose})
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
            if "custom" in meta or "fwd_nn_module_stack" in meta or "fwd_source_fn_stack" in meta:
                step.before[node] = (
                    meta.get("fwd_nn_module_stack", _ABSENT),
                    meta.get("fwd_source_fn_stack", _ABSENT),
                    custom := meta.get("custom"),
                    custom.copy() if type(custom) is dict else custom,
                )
    hub.start(step.fields | {"event": "copy.started", "node_count": count}, step.span)
    _thread.step = step
    return step


def _saw_donors(fx_g: Any, fwd_seq_nr_to_node: dict[int, Any]) -> None:
    if _thread.step:
        _thread.step.donors = fwd_seq_nr_to_node


def _finish(step: _Step, error: BaseException | None) -> None:
    _thread.step = None
    counts: dict[str, int] = defaultdict(int)
    try:
        for path, graph in graphs.with_subgraphs(step.joint) if hub.recordings else ():
            verdicts = _verdicts(step, graph, path, counts)
            while drafts := [*islice(verdicts, _BATCH)]:
                hub.emit_drafts(drafts, step.span)
    finally:
        last = step.fields | {"event": "copy.finished", "counts": dict(counts)}
        hub.finish(last | {"error": clean_text(describe(error))} if error else last, step.span)
    if afterwards and not error:
        afterwards(step.joint, step.donors or {})


def _dead_nodes(graph: Any) -> set[Any]:
    dead: set[Any] = set()
    for node in reversed(graph.nodes):
        if dead.issuperset(node.users) and not node.is_impure():
            dead.add(node)
    return dead


def _verdicts(step: _Step, graph: Any, path: str, counts: dict[str, int]) -> Iterator[Draft]:
    traced = graphs.of_graph(graph)
    shared = part_of(traced.fields | step.fields | {"subgraph": clean_text(path)}) + ',"node":'
    donors: Any = step.donors or {}
    before, dead = step.before, _dead_nodes(graph)
    evidence_of, calls = traced.evidence, parts.calls
    # Nothing changes while this runs, so nodes that hold the same object share its text.
    by_stack: dict[int, tuple[str, Part]] = {}
    last_stack = last_trace = last_tag = None
    module = module_part = line = tagged = ""
    for node in graph.nodes:
        meta = node.meta
        modules = meta.get("fwd_nn_module_stack", _ABSENT)
        functions = meta.get("fwd_source_fn_stack", _ABSENT)
        custom = meta.get("custom")
        stack = modules if modules is not _ABSENT and modules else meta.get("nn_module_stack")
        if stack is not last_stack:
            last_stack = stack
            module, module_part = by_stack.get(id(stack)) or by_stack.setdefault(id(stack), parts.module_in(stack))
        if (trace := meta.get("stack_trace")) is not last_trace:
            last_trace, line = trace, (parts.lines.get(trace) or parts.line_of(trace)) if trace else ""
        if (tag := meta.get("partitioner_tag")) is not last_tag:
            last_tag, tagged = tag, f',"tag":{quoted(tag)}' if type(tag) is str else ""
        labels = "" if custom is None else parts.labels_of(custom).part

        evidence = evidence_of.get(node.name)
        donor = donors.get(number := meta.get("seq_nr"))
        old = before.get(node, _BARE)
        from_donor = (
            modules is not _ABSENT
            and donor is not None
            and modules is donor.meta.get("nn_module_stack")
            and functions is donor.meta.get("source_fn_stack")
        )
        # A second copy step writes the same objects again, which no comparison can see.
        if (
            modules is not old[0] or functions is not old[1] or custom is not old[2]
            or (from_donor and tag == "is_backward" and not meta.get("is_gradient_acc"))
        ):  # fmt: skip
            name, verdict = "meta.copied", "copied"
            if from_donor and old is _BARE and donor.graph is graph:  # the usual case
                home, own = traced, f"{_ONTO_NOTHING[custom is not None]}{quoted(donor.name)}"
            else:
                own = _COPIED[modules is not _ABSENT, functions is not _ABSENT, custom is not old[2]]
                own += _overwritten(meta, module, old[3], old[0])
                if from_donor:
                    own += _donor(donor, home := graphs.of_graph(donor.graph), traced)
            if from_donor and evidence and (owner := evidence.owner):
                if labels != owner.labels:
                    evidence = evidence.with_owner(owner.as_of_now(donor.meta.get("custom"), labels))
                if home.inside and home.inside.get(donor.name) is owner:
                    own += ',"in_function":true'
        elif donor is node:
            name, verdict, own = "meta.indexed", "indexed", ""
        else:
            name, verdict = "meta.skipped", _reason(meta, step.donors, donor)
            own = f',"reason":"{verdict}"'
            if verdict == "duplicate_seq_nr":
                own = _donor(donor, graphs.of_graph(donor.graph), traced) + own

        counts[verdict] += 1
        if node in dead:
            own += ',"dead":true'
        why = evidence.part if evidence else ""
        call = calls.get(id(node.target)) or parts.call_of(node)  # `name_part`, without the call
        numbered = f',"seq_nr":{number}' if type(number) is int else ""
        yield name, module, f"{shared}{quoted(node.name)}{call}{numbered}{module_part}{line}{labels}{tagged}{why}{own}"


def _reason(meta: dict[str, Any], donors: object, donor: Any) -> str:
    if "seq_nr" not in meta:
        return "no_seq_nr"
    if donors is None:
        return "unknown"
    if meta.get("partitioner_tag") != "is_backward":
        return "unknown" if donor is None else "duplicate_seq_nr"
    if meta.get("is_gradient_acc"):
        return "gradient_accumulation"
    return "no_forward_match" if donor is None else "unknown"


def _donor(donor: Any, home: Traced, here: Traced) -> Part:
    named = f',"from_node":{quoted(donor.name)}'
    return named if home is here else f'{named},"from_graph":"{home.id}"'


def _overwritten(meta: dict[str, Any], module: str, old_labels: object, old_modules: object) -> Part:
    overwritten: dict[str, Any] = {}
    if old_labels is not None and (lost := labels_lost(old_labels, meta)):
        overwritten["custom"] = lost
    if old_modules is not _ABSENT:
        old_module = place_of({"nn_module_stack": old_modules}).get("module")
        if old_module and old_module != module:
            overwritten["fwd_nn_module_stack"] = old_module
    return part_of({"overwritten": overwritten})


PATCHES = (
    Patch(_UTILS, "copy_fwd_metadata_to_bw_nodes", _start, finish=_finish, imported=True),
    Patch(_UTILS, "_collect_fwd_nodes_from_subgraph", _saw_donors),
)
