"""The step that copies metadata from forward to backward nodes. Each node gets one verdict.

A verdict is read from the node's metadata before and after the step, and is never predicted.
"""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import Any, NamedTuple

from graphlog.format.attributions import wrong_in_copy
from graphlog.format.events import Event, verdict_of
from graphlog.format.sanitize import sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.ownership.rewrites import with_foreign_labels
from graphlog.probes.patching.guard import error_fields
from graphlog.probes.patching.patch import Patch
from graphlog.probes.repair import followed_graphs
from graphlog.probes.repair.corrections import repair_joint
from graphlog.probes.sites import rereads
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.places import labels_lost, module_in, node_fields
from graphlog.probes.tracing.state import GraphState, state
from graphlog.recording import dispatcher, spans

_ABSENT = object()
_EVENTS_PER_WRITE = 32


class _Copyable(NamedTuple):
    """The objects in the three fields of `meta` that the copy step writes."""

    fwd_nn_module_stack: Any = _ABSENT
    fwd_source_fn_stack: Any = _ABSENT
    custom: Any = None


def _copyable(meta: dict[str, Any]) -> _Copyable:
    stacks = meta.get("fwd_nn_module_stack", _ABSENT), meta.get("fwd_source_fn_stack", _ABSENT)
    return _Copyable(*stacks, meta.get("custom"))


_NOTHING = _Copyable()


class _CopyStep:
    def __init__(self, fx_g: Any) -> None:
        self.joint = fx_g
        followed_graphs.read([fx_g], "copied")
        self.graphs = list(graphs.with_subgraphs(fx_g)) if dispatcher.recordings else []
        self.donors: dict[int, Any] | None = None
        self.span = spans.Span(spans.current.span)
        root = graphs.of_graph(fx_g.graph)
        self.fields = dispatcher.with_compile_id({"joint": root.id, "purpose": root.purpose})
        # With a copy of the labels, which may be changed in place.
        self.before: dict[Any, tuple[_Copyable, Any]] = {}
        nodes = [node for _, graph in self.graphs for node in graph.nodes]
        for node in nodes:
            if not node.meta.keys().isdisjoint(_Copyable._fields):
                had = _copyable(node.meta)
                self.before[node] = (
                    had,
                    had.custom.copy() if type(had.custom) is dict else had.custom,
                )
        state.thread.donors = None
        dispatcher.start(
            self.fields | {"event": "copy.started", "node_count": len(nodes)}, self.span
        )

    def finish(self, error: BaseException | None) -> None:
        self.donors, state.thread.donors = state.thread.donors, None
        counts: Counter[Any] = Counter()
        try:
            for path, fx_graph in self.graphs:
                graph, dead = graphs.of_graph(fx_graph), _dead_nodes(fx_graph)
                shared = graph.fields | self.fields | {"subgraph": sanitize_text(path)}
                verdicts = (
                    self._verdict(graph, node, shared, node in dead) for node in fx_graph.nodes
                )
                while events := list(islice(verdicts, _EVENTS_PER_WRITE)):
                    counts.update(map(verdict_of, events))
                    dispatcher.emit(events, self.span)
        finally:
            last = (
                self.fields
                | {"event": "copy.finished", "counts": dict(counts)}
                | error_fields(error)
            )
            dispatcher.finish(last, self.span)
        if state.is_repairing and not error:
            repair_joint(self.joint, self.donors or {})
        if self.graphs and not error and self.fields["purpose"] in ("joint", "make_fx"):
            rereads.follow(self.graphs)

    def _verdict(self, graph: GraphState, node: Any, shared: Event, is_dead: bool) -> Event:
        meta = node.meta
        event = node_fields(node, shared)
        if type(tag := meta.get("partitioner_tag")) is str:
            event["tag"] = tag
        if evidence := graph.evidence.get(node.name):
            if evidence.role == "accumulation" and meta.get("custom"):
                evidence = with_foreign_labels(evidence, meta["custom"])
            event.update(evidence.grad_fn)
            event.update(evidence.ownership)
        elif graph.forward_owners and (owner := graph.forward_owners.get(node.name)):
            event["owner"] = owner.place
        donor = self.donors.get(meta["seq_nr"]) if self.donors and "seq_nr" in meta else None
        if self._was_copied_to(node, donor):
            event.update(self._copied(node, event))
            if _has_stacks_of(donor, meta):
                _add_donor(event, graph, node, donor)
        elif donor is node:
            event["event"] = "meta.indexed"
        else:
            event.update(
                {"event": "meta.skipped", "reason": self._reason_for_skipping(meta, donor)}
            )
            if event["reason"] == "duplicate_seq_nr":
                event.update(_from_node(donor, graph))
        if is_dead:
            event["dead"] = True
        if event["event"] == "meta.copied" and (wrong := wrong_in_copy(event)):
            event["wrong"] = wrong
        return event

    def _was_copied_to(self, node: Any, donor: Any) -> bool:
        meta, had = node.meta, self.before.get(node, (_NOTHING,))[0]
        if (
            meta.get("fwd_nn_module_stack", _ABSENT) is not had.fwd_nn_module_stack
            or meta.get("fwd_source_fn_stack", _ABSENT) is not had.fwd_source_fn_stack
            or meta.get("custom") is not had.custom
        ):
            return True
        # A second copy step writes the same objects again, which no comparison can notice.
        return (
            _has_stacks_of(donor, meta)
            and torch_api.is_backward_tag(meta)
            and not meta.get("is_gradient_acc")
        )

    def _copied(self, node: Any, now: Event) -> Event:
        meta = node.meta
        had, old_labels = self.before.get(node, (_NOTHING, None))
        fields = [name for name in ("fwd_nn_module_stack", "fwd_source_fn_stack") if name in meta]
        if meta.get("custom") is not had.custom:
            fields.append("custom")
        overwritten: dict[str, Any] = {}
        if old_labels is not None and (lost := labels_lost(old_labels, meta)):
            overwritten["custom"] = lost
        if had.fwd_nn_module_stack is not _ABSENT:
            old_module = module_in(had.fwd_nn_module_stack).get("module")
            if old_module and old_module != now.get("module"):
                overwritten["fwd_nn_module_stack"] = old_module
        return {
            "event": "meta.copied",
            "source": "forward_node",
            "fields": fields,
            "overwritten": overwritten,
        }

    def _reason_for_skipping(self, meta: dict[str, Any], donor: Any) -> str:
        if "seq_nr" not in meta:
            return "no_seq_nr"
        if self.donors is None:
            return "unknown"
        if not torch_api.is_backward_tag(meta):
            return "unknown" if donor is None else "duplicate_seq_nr"
        if meta.get("is_gradient_acc"):
            return "gradient_accumulation"
        return "no_forward_match" if donor is None else "unknown"


def _has_stacks_of(donor: Any, meta: dict[str, Any]) -> bool:
    return (
        donor is not None
        and meta.get("fwd_nn_module_stack", _ABSENT) is donor.meta.get("nn_module_stack")
        and meta.get("fwd_source_fn_stack", _ABSENT) is donor.meta.get("source_fn_stack")
    )


def _from_node(other: Any, graph: GraphState) -> Event:
    its_graph = graphs.of_graph(other.graph)
    return (
        {"from_node": other.name}
        if its_graph is graph
        else {"from_node": other.name, "from_graph": its_graph.id}
    )


def _add_donor(event: Event, graph: GraphState, node: Any, donor: Any) -> None:
    event.update(_from_node(donor, graph))
    evidence = graph.evidence.get(node.name)
    if evidence and (owner := evidence.owner):
        labels, donated = event.get("custom"), donor.meta.get("custom")
        if labels and donated and labels != owner.place.get("custom"):
            event["owner"] = owner.with_current_values(donated, labels).place
        if graphs.of_graph(donor.graph).first_in_function.get(donor.name) is owner:
            event["in_function"] = True


def _dead_nodes(fx_graph: Any) -> set[Any]:
    dead: set[Any] = set()
    for node in reversed(fx_graph.nodes):
        if dead.issuperset(node.users) and not node.is_impure():
            dead.add(node)
    return dead


def _start(fx_g: Any) -> _CopyStep:
    return _CopyStep(fx_g)


def _collecting_donors(fx_g: Any, fwd_seq_nr_to_node: dict[int, Any]) -> None:
    """PyTorch is about to fill this table."""
    state.thread.donors = fwd_seq_nr_to_node


_UTILS = "torch._functorch._aot_autograd.utils"
PATCHES = (
    Patch(_UTILS, "copy_fwd_metadata_to_bw_nodes", _start, finish=_CopyStep.finish, imported=True),
    Patch(_UTILS, "_collect_fwd_nodes_from_subgraph", _collecting_donors),
)
