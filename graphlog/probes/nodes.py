"""Each node that a tracer makes: its `seq_nr`, what it inherits, and its tags."""

from __future__ import annotations

import operator
import threading
from typing import Any, cast

import torch
from torch.fx import traceback as fx_traceback

from graphlog import hub
from graphlog.events import Event
from graphlog.probes import graphs, owners, state
from graphlog.probes.backward import current_autograd_node, fields_of, running
from graphlog.probes.graphs import Traced
from graphlog.probes.patching import Patch
from graphlog.probes.places import about, attribution, location
from graphlog.probes.timeline import counter
from graphlog.values import clean_labels

_INHERITABLE = frozenset({"stack_trace", "autograd_backward", *torch.fx.proxy._COPY_META_FIELDS})
_is_preserving_seq_nr = getattr(fx_traceback, "_is_preserving_node_seq_nr", bool)  # not in 2.10
_known = graphs.known
_name_of = operator.attrgetter("name")


class _Dynamo(threading.local):
    """Dynamo adds a node's module and line after making it, so its events wait until it has."""

    waiting: list[tuple[Traced, Any, list[Event]]] | None = None


_dynamo = _Dynamo()


def _source_of(number: int, context: dict[str, Any], replayed: Any) -> str:
    """Which source PyTorch's order of precedence picks, checked against the number that the node really got."""
    preserving = _is_preserving_seq_nr()
    if replayed is not None and not preserving and "seq_nr" in replayed.meta:
        source, offered = "replay_node", replayed.meta["seq_nr"]
    elif context.get("in_grad_fn", 0) > 0:
        source, offered = "grad_fn", context["grad_fn_seq_nr"][-1]
    elif preserving:
        source, offered = "preserved", context.get("seq_nr")
    else:
        source, offered = "counter", counter() - 1
    return source if offered == number else "unknown"


def _created(call: tuple[Any, ...], node: Any) -> None:
    tracer = call[0]
    graph = _known.get(tracer.graph) or graphs.of_tracer(tracer)
    graph.node_count += 1
    meta = node.meta
    numbered = "seq_nr" in meta
    if graph.quiet and not numbered:
        return
    if not graph.open and graph.quiet:
        graph.start()

    autograd_node = current_autograd_node()
    entry = running.get(autograd_node) if autograd_node is not None else None
    tracing, evidence = graph.tracing, None
    if tracing:
        evidence = owners.observe(graph, tracing, node, entry if entry and entry.graph is graph else None)
    if not hub.recordings:
        return  # repair alone is on

    event = about(node, "node.created", graph.fields)
    event["inputs"] = [*map(_name_of, node._input_nodes)]
    if tracing:
        if tracing.source:
            event["origin_graph"] = tracing.source.graph_id
            event["origin_node"] = tracing.source.node.name
            if "module_class" not in event and tracer.module_stack:
                attribution(event, None, tracer.module_stack, None)
        elif tracing.previous_op and node.op not in ("placeholder", "output"):
            # Plain Python code: PyTorch adds the module a moment later or never, and the line likewise.
            place = {field: value for field, value in tracing.previous_op.place.items() if field != "custom"}
            event.update(cast(Event, {field: value for field, value in place.items() if field not in event}))
    if evidence:
        event |= evidence.fields
    if autograd_node is not None:
        event |= entry.fields if entry else fields_of(autograd_node)

    events = [event]
    context, replayed = fx_traceback.current_meta, fx_traceback.current_replay_node
    if numbered:
        event["event"] = "seq_nr.assigned"
        event["source"] = _source_of(meta["seq_nr"], context, replayed)
        event["inherited"] = [*filter(context.__contains__, filter(_INHERITABLE.__contains__, meta))]
        if "seq_nr" not in event:
            raise TypeError(f"{node.name} has a seq_nr that is no int")
    if "is_gradient_acc" in meta:
        events.append(_sibling(event, {"event": "gradient_acc.tagged"}))
    if replayed is not None and "is_functional_regenerated" in meta:
        events.append(_sibling(event, _regenerated(meta, context, replayed, event)))
    if state.blocks and "custom" in event:
        events += [_sibling(event, leak) for leak in state.foreign_labels(graph, event)]
    if len(state.root_traces) > 1 and numbered and (thread := owners.foreign_source(graph)):
        events.append(_sibling(event, {"event": "state.leaked", "what": "current_meta", "thread": thread}))

    if tracing is None and _dynamo.waiting is not None and graph.purpose.startswith("dynamo"):
        _dynamo.waiting.append((graph, node, events))
    else:
        _emit(graph, events)
        if tracing is None and node.op == "output":
            graph.finish()


def _emit(graph: Traced, events: list[Event]) -> None:
    made = events[0]
    if "file" in made and (made["file"], made["line"]) not in graph.lines:
        events = graph.quote(made["file"], made["line"]) + events
    if (owner := made.get("owner")) and "file" in owner and (owner["file"], owner["line"]) not in graph.lines:
        events = graph.quote(owner["file"], owner["line"]) + events
    hub.emit(events, graph.span)


def _sibling(made: Event, own: Event) -> Event:
    """Another event about the same node."""
    event = made.copy()
    for field in ("inputs", "inherited", "source", "origin_graph", "origin_node"):
        event.pop(field, None)  # type: ignore[misc]
    return event | own


def _regenerated(meta: dict[str, Any], context: dict[str, Any], replayed: Any, made: Event) -> Event:
    """What a view that functionalization rebuilt took from the original, in place of its own context's."""
    fields = ["seq_nr"] if made.get("source") == "replay_node" else []
    fields += [f for f in ("custom", "stack_trace") if f in replayed.meta and meta.get(f) is replayed.meta[f]]
    overwritten: dict[str, Any] = {}
    if "seq_nr" in fields:
        own_number = context["grad_fn_seq_nr"][-1] if context.get("in_grad_fn", 0) > 0 else counter() - 1
        if own_number != made["seq_nr"]:
            overwritten["seq_nr"] = own_number
    if "custom" in fields and context.get("custom"):
        own = clean_labels(context["custom"])
        if lost := {key: value for key, value in own.items() if (key, value) not in made.get("custom", {}).items()}:
            overwritten["custom"] = lost
    own_line = location(context.get("stack_trace") or "")
    if "stack_trace" in fields and own_line and own_line != (made.get("file"), made.get("line")):
        overwritten["stack_trace"] = f"{own_line[0]}:{own_line[1]}"
    event: Event = {"event": "meta.copied", "source": "replay_node", "from_node": replayed.name, "fields": fields}
    event["overwritten"] = overwritten
    if (graph := graphs.of_graph(replayed.graph).id) != made["graph"]:
        event["from_graph"] = graph
    if module := attribution({}, None, replayed.meta.get("nn_module_stack"), None).get("module"):
        event["from_module"] = module
    return event


def _dynamo_begins(*args: object, **kwargs: object) -> bool | None:
    if _dynamo.waiting is not None:
        return None  # lifting an argument makes nodes in the middle of making another
    _dynamo.waiting = []
    return True


def _dynamo_is_done(token: bool, error: BaseException | None) -> None:
    waiting, _dynamo.waiting = _dynamo.waiting, None
    for graph, node, events in waiting or ():
        for event in events:
            attribution(event, None, node.meta.get("nn_module_stack"), node.meta.get("stack_trace"))
        _emit(graph, events)
        if node.op == "output":
            graph.finish()


PATCHES = (
    Patch("torch.fx.proxy", "TracerBase.create_node", after=_created),
    Patch("torch._dynamo.output_graph", "SubgraphTracer.create_proxy", _dynamo_begins, finish=_dynamo_is_done),
)
