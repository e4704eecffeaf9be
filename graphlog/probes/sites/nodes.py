"""Each node that a tracer makes: its `seq_nr`, where that number came from, and who owns
the node.
"""

from __future__ import annotations

import operator
import weakref
from typing import Any, cast

from torch.fx import traceback as fx_traceback

from graphlog.format.attributions import COMPUTING
from graphlog.format.events import Event, Place
from graphlog.format.graph_purposes import TORCH_INTERNAL
from graphlog.format.labels import users_labels
from graphlog.format.sanitize import sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.ownership import backward, forward, node_evidence, owners
from graphlog.probes.patching.patch import Patch
from graphlog.probes.sites import compiles
from graphlog.probes.tracing import graphs, leaks
from graphlog.probes.tracing.evidence import Evidence
from graphlog.probes.tracing.frames import callers
from graphlog.probes.tracing.places import (
    NOT_USERS_FILES,
    input_names,
    labels_lost,
    line_in,
    module_in,
    node_fields,
    place_of,
)
from graphlog.probes.tracing.state import GraphState, TraceState, state
from graphlog.recording import dispatcher


def _created(call: tuple[Any, ...], node: Any) -> None:
    graph = graphs.of_tracer(call[0])
    graph.node_count += 1
    if graph.purpose in TORCH_INTERNAL:
        if "seq_nr" not in node.meta:
            return  # in PyTorch's own graphs, only the nodes that get a number are worth an event
        if not graph.is_open:
            graphs.start(graph)
    context = fx_traceback.current_meta
    inherited = [
        field for field in node.meta if field in torch_api.INHERITED_FIELDS and field in context
    ]
    may_omit = graph.purpose.startswith(("dynamo", "export")) and node.op in COMPUTING
    if may_omit and (place := _seen_in(graph, call[0])):
        graph.seen_in[node.name] = place
    if graph.unfinished_nodes is None:
        _report(graph, node, inherited)
    else:
        graph.unfinished_nodes.append((node, inherited))


def _seen_in(graph: GraphState, tracer: Any) -> Place:
    """What the tracer is about to leave out: Dynamo, a module whose `forward` is called by name,
    and export, any frame that is not called `forward`.
    """
    if graph.purpose.startswith("dynamo"):
        return compiles.module_called_by_name(tracer)
    if not graph.trace or graph.trace.interpreted:
        return {}
    frames = [each for each in callers() if not each.f_code.co_filename.startswith(NOT_USERS_FILES)]
    if "forward" not in [each.f_code.co_name for each in frames[1:]]:
        return {}
    code, line = frames[0].f_code, frames[0].f_lineno
    return (
        {} if code.co_name == "forward" else {"file": sanitize_text(code.co_filename), "line": line}
    )


def _report(graph: GraphState, node: Any, inherited: list[str]) -> None:
    """A node got this number from this source, and this is its owner."""
    trace = graph.trace
    evidence = node_evidence.observe(trace, node) if trace else None
    if not dispatcher.recordings:
        return  # only repair is on, and it needs only the evidence
    event = _describe(graph, node, evidence)
    others = _other_events(graph, node, event)
    event["event"], event["inputs"] = "node.created", input_names(node)
    if trace and trace.interpreted:
        event.update(trace.interpreted.fields)
    may_lose_labels = graph.purpose == "make_fx" or node.target is operator.getitem
    if trace and (trace.generated_node or may_lose_labels) and not graph.parent:
        event.update(_retraced(trace, node, event))
    if "seq_nr" in node.meta:
        event["event"], event["seq_nr"] = "seq_nr.assigned", int(node.meta["seq_nr"])
        event["source"], event["inherited"] = _source_of_seq_nr(node), inherited
    dispatcher.emit([event, *others], graph.span)
    if trace is None:
        if graph.logged is not None:
            graph.logged[weakref.ref(node)] = event
        if node.op == "output":  # a graph that is built outside Tracer.trace has no other end
            graphs.finish(graph)


def _retraced(trace: TraceState, node: Any, event: Event) -> Event:
    """Says so if the node was traced from a node of another graph, and lacks one of that node's
    labels.
    """
    original = trace.interpreted.node if trace.interpreted else trace.generated_node
    if original and node.target is operator.getitem:
        # It is traced with the op that it unpacks, and so gets that op's labels and not its own.
        unpacking = (user for user in original.users if user.target is operator.getitem)
        original = next((user for user in unpacking if user.args[1] == node.args[1]), original)
    if not original or node.op not in COMPUTING or not forward.lost_in_retrace(node, original):
        return {}
    if "role" in event and not owners.evidence_of_retraced(trace, original):
        return {}  # it is the gradient of that node, or of another
    fields: Event = {
        "origin_graph": graphs.of_graph(original.graph).id,
        "origin_node": original.name,
    }
    fields["before"] = place_of(original.meta)
    if "role" not in event:
        trace.graph.forward_owners[node.name] = owner = owners.forward_owner(
            trace, original
        ).with_labels(users_labels(original.meta["custom"]))
        fields["owner"] = owner.place
    return fields


def _describe(graph: GraphState, node: Any, evidence: Evidence | None) -> Event:
    """The fields that all events about the new node share.

    Source lines that they name are quoted first.
    """
    fields = node_fields(node, graph.fields)
    trace = graph.trace
    if (
        trace
        and (trace.interpreted or trace.previous_op)
        and not ("line" in fields and "module_class" in fields)
    ):
        _fill_in_place(fields, trace, node)
    if grad_fn := backward.grad_fn_fields() or (evidence and evidence.grad_fn):
        fields.update(grad_fn)
    if evidence:
        fields.update(evidence.ownership)
        if evidence.owner:
            graphs.quote_line(graph, evidence.owner.place)
    elif graph.forward_owners and (owner := graph.forward_owners.get(node.name)):
        fields["owner"] = owner.place
    if place := graph.seen_in.pop(node.name, None):
        fields["seen_in"] = place
        graphs.quote_line(graph, place)
    graphs.quote_line(graph, fields)
    return fields


def _fill_in_place(fields: Event, trace: TraceState, node: Any) -> None:
    """Some tracers add a node's module a moment later.

    Others record no module or line, although we know them.
    """
    module_stack, inferred = None, []
    if trace.interpreted:
        module_stack = trace.tracer.module_stack
    elif trace.previous_op and node.op not in ("placeholder", "output"):
        module_stack = trace.previous_op.module_stack
        if "line" not in fields and (line := owners.line_of(trace.previous_op.place)):
            fields.update(cast(Event, line))
            inferred.append("line")
    if module_stack and "module_class" not in fields:
        fields.update(cast(Event, module_in(module_stack)))
        if not trace.tracer.module_stack:
            inferred.append("module")
    if inferred:
        fields["inferred_fields"] = inferred


def _source_of_seq_nr(node: Any) -> str:
    """The source that PyTorch's order of precedence picks, checked against the number that the node
    really got.
    """
    context, replayed = fx_traceback.current_meta, fx_traceback.current_replay_node
    if replayed is not None and not torch_api.is_preserving_seq_nr() and "seq_nr" in replayed.meta:
        source, number = "replay_node", replayed.meta["seq_nr"]
    elif context.get("in_grad_fn", 0) > 0:
        source, number = "grad_fn", context["grad_fn_seq_nr"][-1]
    elif torch_api.is_preserving_seq_nr():
        source, number = "preserved", context.get("seq_nr")
    else:
        source, number = "counter", torch_api.next_sequence_nr() - 1
    return source if type(number) is int and number == node.meta["seq_nr"] else "unknown"


def _other_events(graph: GraphState, node: Any, fields: Event) -> list[Event]:
    events: list[Event] = []
    if "is_gradient_acc" in node.meta:
        events.append(fields | {"event": "gradient_acc.tagged"})
    if (
        torch_api.REGENERATED in node.meta
        and (replayed := fx_traceback.current_replay_node) is not None
    ):
        events.append(fields | _copied_from_replay_node(graph, node, replayed))
    if len(state.threads) > 1:
        events += [fields | leak for leak in leaks.from_other_threads(graph, node.meta)]
    return events


def _copied_from_replay_node(graph: GraphState, node: Any, replayed: Any) -> Event:
    """What a view that functionalization made again took from the original view, in place of its
    own context's.
    """
    context, meta = fx_traceback.current_meta, node.meta
    took_seq_nr = "seq_nr" in meta and _source_of_seq_nr(node) == "replay_node"
    fields = ["seq_nr"] if took_seq_nr else []
    fields += [
        f
        for f in ("custom", "stack_trace")
        if f in replayed.meta and meta.get(f) is replayed.meta[f]
    ]
    overwritten: dict[str, Any] = {}
    if took_seq_nr:
        in_grad_fn = context.get("in_grad_fn", 0) > 0
        own_number = (
            context["grad_fn_seq_nr"][-1] if in_grad_fn else torch_api.next_sequence_nr() - 1
        )
        if own_number != meta["seq_nr"]:
            overwritten["seq_nr"] = own_number
    if (
        "custom" in fields
        and context.get("custom")
        and (lost := labels_lost(context["custom"], meta))
    ):
        overwritten["custom"] = lost
    own_line = line_in(context.get("stack_trace"))
    if "stack_trace" in fields and own_line and own_line != line_in(meta.get("stack_trace")):
        overwritten["stack_trace"] = f"{own_line['file']}:{own_line['line']}"
    event: Event = {"event": "meta.copied", "source": "replay_node", "from_node": replayed.name}
    event |= {"fields": fields, "overwritten": overwritten}
    if (other := graphs.of_graph(replayed.graph)) is not graph:
        event["from_graph"] = other.id
    if module := module_in(replayed.meta.get("nn_module_stack")).get("module"):
        event["from_module"] = module
    return event


def _dynamo_begins_a_node(tracer: Any, *args: object, **kwargs: object) -> GraphState | None:
    """Dynamo adds a node's module and line after it has made the node, so the node's events wait
    until then.
    """
    graph = graphs.of_tracer(tracer)
    if graph.unfinished_nodes is not None:
        return None  # lifting an argument makes nodes in the middle of making another
    graph.unfinished_nodes = []
    return graph


def _dynamo_finishes_a_node(graph: GraphState, error: BaseException | None) -> None:
    nodes, graph.unfinished_nodes = graph.unfinished_nodes, None
    for node, inherited in nodes or ():
        _report(graph, node, inherited)


_DYNAMO = "torch._dynamo.output_graph"
PATCHES = (
    Patch("torch.fx.proxy", "TracerBase.create_node", after=_created),
    Patch(
        _DYNAMO,
        "SubgraphTracer.create_proxy",
        _dynamo_begins_a_node,
        finish=_dynamo_finishes_a_node,
    ),
)
