"""Each node that a tracer makes: its `seq_nr`, what it inherits, and its tags."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import traceback as fx_traceback

from graphlog import hub
from graphlog.events import Event
from graphlog.probes import graphs, owners, state
from graphlog.probes.backward import current_autograd_node, fields_of, running
from graphlog.probes.graphs import Traced, threads
from graphlog.probes.patching import Patch
from graphlog.probes.places import about, attribution, location
from graphlog.probes.timeline import counter
from graphlog.values import clean_labels

_INHERITABLE = frozenset({"stack_trace", "autograd_backward", *torch.fx.proxy._COPY_META_FIELDS})
_is_preserving_seq_nr = getattr(fx_traceback, "_is_preserving_node_seq_nr", bool)  # not in 2.10
_known = graphs.known


class _Dynamo(threading.local):
    """Dynamo adds a node's module and line after making it, so its events wait until it has."""

    waiting: list[tuple[Traced, Any, list[Event]]] | None = None


_dynamo = _Dynamo()


def _source_of(number: int, context: dict[str, Any], replayed: Any) -> str:
    """Which source PyTorch's order of precedence picks, checked against the number that the node really got."""
    if replayed is not None and not _is_preserving_seq_nr() and "seq_nr" in replayed.meta:
        return "replay_node" if number == replayed.meta["seq_nr"] else "unknown"
    if context.get("in_grad_fn", 0) > 0:
        return "grad_fn" if number == context["grad_fn_seq_nr"][-1] else "unknown"
    if _is_preserving_seq_nr():
        return "preserved" if number == context.get("seq_nr") else "unknown"
    return "counter" if number == counter() - 1 else "unknown"


def _created(call: tuple[Any, ...], node: Any) -> None:
    """Runs for every traced node, between long stretches of PyTorch's code: each step here costs."""
    graph = _known.get(id(node.graph)) or graphs.of_tracer(call[0])
    graph.node_count += 1
    meta = node.meta
    if graph.quiet:
        if "seq_nr" not in meta:
            return
        if not graph.open:
            graph.start()

    autograd_node = current_autograd_node()
    entry = running.get(autograd_node)
    tracing = graph.tracing
    evidence = tracing and owners.observe(graph, tracing, node, entry if entry and entry.graph is graph else None)
    if not hub.recordings:
        return  # repair alone is on

    event = about(node, "seq_nr.assigned", graph.blank)
    event["inputs"] = [each.name for each in node._input_nodes]
    if tracing:
        if source := tracing.source:
            event["origin_graph"] = source.graph_id
            event["origin_node"] = source.node.name
            if "module_class" not in event and call[0].module_stack:
                attribution(event, None, call[0].module_stack, None)
        elif tracing.previous_op and node.op not in ("placeholder", "output"):
            # Plain Python code: PyTorch adds the module a moment later or never, and the line likewise.
            place = {field: value for field, value in tracing.previous_op.place.items() if field != "custom"}
            event.update(cast(Event, {field: value for field, value in place.items() if field not in event}))
    if evidence:
        event |= evidence.fields
    if autograd_node is not None and not (entry and evidence and evidence is entry.plain):
        event |= entry.fields if entry else fields_of(autograd_node)

    context, replayed = fx_traceback.current_meta, fx_traceback.current_replay_node
    if "seq_nr" in meta:
        event["source"] = _source_of(event["seq_nr"], context, replayed)
        event["inherited"] = [field for field in meta if field in _INHERITABLE and field in context]
    else:
        event["event"] = "node.created"
    events = [event]
    if replayed is not None or "is_gradient_acc" in meta or len(threads) > 1:
        events += [_sibling(event, own) for own in _also(graph, meta, event)]

    if tracing is None:
        if _dynamo.waiting is not None and graph.purpose.startswith("dynamo"):
            _dynamo.waiting.append((graph, node, events))
        else:
            _emit_untraced(graph, node, events)
    elif (event.get("file"), event.get("line")) in graph.lines and (not evidence or evidence.line in graph.lines):
        hub.emit_nodes(events, graph.span)
    else:
        hub.emit(graph.quote(event, event.get("owner", {})) + events, graph.span)


def _also(graph: Traced, meta: dict[str, Any], made: Event) -> Iterator[Event]:
    """What else there is to say about a new node."""
    if "is_gradient_acc" in meta:
        yield {"event": "gradient_acc.tagged"}
    if (replayed := fx_traceback.current_replay_node) is not None and "is_functional_regenerated" in meta:
        yield _regenerated(meta, fx_traceback.current_meta, replayed, made)
    if "custom" in made:
        yield from state.foreign_labels(graph, made)
    if "seq_nr" in made and (thread := state.foreign_source(graph)):
        yield {"event": "state.leaked", "what": "current_meta", "thread": thread}


def _emit_untraced(graph: Traced, node: Any, events: list[Event]) -> None:
    """For a graph that is built outside Tracer.trace, and so ends with its output."""
    if quotes := graph.quote(events[0]):
        hub.emit(quotes, graph.span)
    hub.emit_nodes(events, graph.span)
    if node.op == "output":
        graph.finish()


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
        _emit_untraced(graph, node, events)


PATCHES = (
    Patch("torch.fx.proxy", "TracerBase.create_node", after=_created),
    Patch("torch._dynamo.output_graph", "SubgraphTracer.create_proxy", _dynamo_begins, finish=_dynamo_is_done),
)
