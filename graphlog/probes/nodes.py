"""Each node that a tracer makes: its `seq_nr`, what it inherits, and its tags."""

from __future__ import annotations

from os import write
from threading import get_ident
from time import time_ns
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

from graphlog import hub, signals
from graphlog.encoding import LINE_START, Part, part_of, quoted
from graphlog.events import Event
from graphlog.probes import backward, graphs, owners, parts, state
from graphlog.probes.backward import grad_fn_of
from graphlog.probes.engine import counter, current_autograd_node
from graphlog.probes.graphs import Traced, threads
from graphlog.probes.patching import Patch
from graphlog.probes.places import labels_lost, location, place_of
from graphlog.probes.timeline import Tracing

_INHERITABLE = frozenset({"stack_trace", "autograd_backward", *torch.fx.proxy._COPY_META_FIELDS})
_is_preserving_seq_nr = getattr(fx_traceback, "_is_preserving_node_seq_nr", bool)  # not in 2.10
_known = graphs.known
_REPLAYED = ',"source":"replay_node"'
_Keys = tuple[Any, ...]  # those of a new node's meta, then None, then those of the tracing context
_inherited: dict[_Keys, Part] = parts.new_memo()


def _inherited_part(keys: _Keys) -> Part:
    end = keys.index(None)
    fields = [field for field in keys[:end] if field in _INHERITABLE and field in keys[end:]]
    return parts.remember(_inherited, keys, part_of({"inherited": fields}))


def _created(call: tuple[Any, ...], node: Any, keys: _Keys = ()) -> None:
    """Runs for every traced node, between long stretches of PyTorch's code. It has `keys` if the node had to wait.

    The processor's caches are cold by then, so each step costs, and a call most of all. Hence its length.
    """
    graph = _known.get(id(node.graph)) or graphs.of_tracer(call[0])
    meta = node.meta
    context = fx_traceback.current_meta
    if not keys:
        graph.node_count += 1
        keys = (*meta, None, *context)
        if graph.quiet:
            if "seq_nr" not in meta:
                return
            if not graph.open:
                graph.start()
        if graph.waiting is not None:
            return graph.waiting.append((call, node, keys))

    # Its origin and owner. In the three usual cases, `_observe` would only confirm what is known already.
    autograd_node = current_autograd_node()
    replayed = fx_traceback.current_replay_node
    tracing = graph.tracing
    stack, line = None, ""
    if tracing is None:
        why = "" if autograd_node is None else grad_fn_of(autograd_node)
    elif replayed is not None or tracing.applying:
        why, stack, line = _observe(graph, tracing, node)
    elif (source := tracing.source) and source.is_plain and autograd_node is None:
        why = source.part
    elif (
        not source and (entry := backward.running.get(autograd_node)) and entry.graph is graph
        and (evidence := entry.plain or (entry.done and entry.accumulation()))
        and not tracing.recomputing and "custom" not in meta
        and counter() == tracing.home.upto and get_ident() == graph.thread
    ):  # fmt: skip
        tracing.previous_op = None
        graph.evidence[node.name] = evidence
        why = evidence.part
    else:
        why, stack, line = _observe(graph, tracing, node)
    if not hub.recordings:
        return  # repair alone is on

    if "nn_module_stack" in meta:
        stack = meta["nn_module_stack"] or stack
    if stack:
        for innermost in stack.values():  # noqa: B007  the quickest way to the last
            pass
        path, module = parts.modules.get(innermost) or parts.module_of(innermost)
    else:
        path = module = ""
    if "stack_trace" in meta and (trace := meta["stack_trace"]):
        line = parts.lines.get(trace) or parts.line_of(trace) or line
    if line not in graph.lines:
        graph.quote(line)
    labels = parts.labels_of(meta["custom"]).part if "custom" in meta else ""
    inputs = ""
    for each in node._input_nodes:
        inputs = f"{inputs},{quoted(each.name)}" if inputs else quoted(each.name)

    if "seq_nr" in meta:
        # Which source PyTorch's order of precedence picks, checked against the number that the node really got.
        if replayed is not None and not _is_preserving_seq_nr() and "seq_nr" in replayed.meta:
            how, number = _REPLAYED, replayed.meta["seq_nr"]
        elif "in_grad_fn" in context and context["in_grad_fn"] > 0:
            how, number = ',"source":"grad_fn"', context["grad_fn_seq_nr"][-1]
        elif _is_preserving_seq_nr():
            how, number = ',"source":"preserved"', context.get("seq_nr")
        else:
            how, number = ',"source":"counter"', counter() - 1
        if type(number) is not int or number != meta["seq_nr"]:
            how, number = ',"source":"unknown"', int(meta["seq_nr"])
        inherited = _inherited.get(keys) or _inherited_part(keys)

        # `Recording.take_node` and the exporter's write, as one piece of text and without a call.
        pen, data = graph.pen, None
        if pen.thread == get_ident():
            try:
                pen.in_use = True
                if (out := pen.exporter) is not None and pen.span is graph.span:
                    cursor = pen.cursor
                    if path is cursor.module and cursor.group_room:
                        cursor.group_room -= 1
                    else:
                        cursor.place(path)
                    data = (
                        f"{LINE_START}{time_ns() // 1000}{graph.head}{quoted(node.name)}"
                        f'{parts.calls.get(id(node.target)) or parts.call_of(node)},"seq_nr":{number}{module}{line}'
                        f'{labels},"inputs":[{inputs}]{why}{how}{inherited}{cursor.group}}}\n'
                    ).encode()
                    pen.counts["seq_nr.assigned"] += 1
                    length = len(data)
                    try:
                        done = write(out.file, data) if out.size + length <= out.safe_size else 0
                    except OSError as error:
                        signals.pass_on(error)
                        done = 0
                    if done == length:
                        out.size += length
                    else:
                        out.append(data, 1, done)
            except UnicodeEncodeError:  # a lone surrogate
                pass
            finally:
                pen.in_use = False
        if data is None:
            fields = f'{graph.part}{parts.name_part(node)}{module}{line}{labels},"inputs":[{inputs}]{why}'
            pen = hub.emit_node("seq_nr.assigned", path, fields + how + inherited, graph.span)
            if pen.span is graph.span:
                graph.head, graph.pen = f'{pen.head}{graph.part},"node":', pen
    else:
        how, fields = "", f'{graph.part}{parts.name_part(node)}{module}{line}{labels},"inputs":[{inputs}]{why}'
        hub.emit_node("node.created", path, fields, graph.span)

    if replayed is not None or "is_gradient_acc" in meta or len(threads) > 1:
        if tracing and tracing.source:
            why = why.removeprefix(tracing.source.part)
        fields = f"{graph.part}{parts.name_part(node)}{module}{line}{labels}{why}"
        if "is_gradient_acc" in meta:
            hub.emit_node("gradient_acc.tagged", path, fields, graph.span)
        for name, own in _also(graph, meta, how) if replayed is not None or len(threads) > 1 else ():
            hub.emit_node(name, path, fields + own, graph.span)
    if tracing is None and node.op == "output":  # a graph that is built outside Tracer.trace has no other end
        graph.finish()


def _observe(graph: Traced, tracing: Tracing, node: Any) -> tuple[Part, Any, Part]:
    """The node's origin and evidence; and the module stack and the line that stand in if it has none."""
    autograd_node = current_autograd_node()
    why = "" if autograd_node is None else grad_fn_of(autograd_node)
    if evidence := owners.observe(graph, tracing, node, owners.running_in(graph)):
        why = why + evidence.part.removeprefix(evidence.grad_fn) if why else evidence.part
        if evidence.line not in graph.lines:
            graph.quote(evidence.line)
    if tracing.source:
        return tracing.source.part + why, tracing.tracer.module_stack, ""
    if (previous := tracing.previous_op) and node.op not in ("placeholder", "output"):
        # Plain Python code: PyTorch adds the module a moment later or never, and the line likewise.
        return why, previous.module_stack, previous.line
    return why, None, ""


def _also(graph: Traced, meta: dict[str, Any], how: str) -> list[tuple[str, Part]]:
    """What else there is to say about a new node: the name of each event, and its own fields."""
    events = []
    if (replayed := fx_traceback.current_replay_node) is not None and "is_functional_regenerated" in meta:
        events.append(("meta.copied", part_of(_regenerated(graph, meta, replayed, how))))
    if len(threads) > 1:
        leaks = state.foreign_labels(graph, meta["custom"]) if meta.get("custom") is not None else []
        if "seq_nr" in meta and (thread := state.foreign_source(graph)):
            leaks.append({"what": "current_meta", "thread": thread})
        events += [("state.leaked", part_of(leak)) for leak in leaks]
    return events


def _regenerated(graph: Traced, meta: dict[str, Any], replayed: Any, how: str) -> Event:
    """What a view that functionalization rebuilt took from the original, in place of its own context's."""
    context, place = fx_traceback.current_meta, place_of(meta)
    fields = ["seq_nr"] if how == _REPLAYED else []
    fields += [f for f in ("custom", "stack_trace") if f in replayed.meta and meta.get(f) is replayed.meta[f]]
    overwritten: dict[str, Any] = {}
    if "seq_nr" in fields:
        own_number = context["grad_fn_seq_nr"][-1] if context.get("in_grad_fn", 0) > 0 else counter() - 1
        if own_number != meta["seq_nr"]:
            overwritten["seq_nr"] = own_number
    if "custom" in fields and context.get("custom") and (lost := labels_lost(context["custom"], meta)):
        overwritten["custom"] = lost
    own_line = location(context.get("stack_trace") or "")
    if "stack_trace" in fields and own_line and own_line != (place.get("file"), place.get("line")):
        overwritten["stack_trace"] = f"{own_line[0]}:{own_line[1]}"
    event: Event = {"source": "replay_node", "from_node": replayed.name, "fields": fields}
    event["overwritten"] = overwritten
    if (other := graphs.of_graph(replayed.graph)) is not graph:
        event["from_graph"] = other.id
    if module := place_of({"nn_module_stack": replayed.meta.get("nn_module_stack")}).get("module"):
        event["from_module"] = module
    return event


def _dynamo_begins(tracer: Any, *args: object, **kwargs: object) -> Traced | None:
    """Dynamo adds a node's module and line after making it, so its events wait until it has."""
    graph = _known.get(id(tracer.graph)) or graphs.of_tracer(tracer)
    if graph.waiting is not None:
        return None  # lifting an argument makes nodes in the middle of making another
    graph.waiting = []
    return graph


def _dynamo_is_done(graph: Traced, error: BaseException | None) -> None:
    waiting, graph.waiting = graph.waiting, None
    for call, node, keys in waiting or ():
        _created(call, node, keys)


PATCHES = (
    Patch("torch.fx.proxy", "TracerBase.create_node", after=_created),
    Patch("torch._dynamo.output_graph", "SubgraphTracer.create_proxy", _dynamo_begins, finish=_dynamo_is_done),
)
