"""Gives each FX graph an id and a purpose, and reports when its trace starts and ends."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from graphlog.format.attributions import Located
from graphlog.format.graph_purposes import is_pattern
from graphlog.probes import torch_api
from graphlog.probes.patching.guard import error_fields
from graphlog.probes.patching.patch_set import attach_to_unnoticed_imports
from graphlog.probes.tracing.frames import callers
from graphlog.probes.tracing.places import OWN_DIR, source_seen
from graphlog.probes.tracing.state import GraphState, state
from graphlog.recording import dispatcher, spans


def new_state(purpose: str, parent: GraphState | None = None) -> GraphState:
    graph_id, thread = f"{purpose}-{next(state.graph_numbers)}", threading.get_ident()
    fields = dispatcher.with_compile_id({"graph": graph_id, "purpose": purpose})
    span = spans.Span(spans.current.span)
    # The autograd engine's thread knows of no compile and no span.
    if parent and parent.thread != thread:
        fields, span.parent = parent.fields | fields, parent.span
    state.threads.add(thread)
    return GraphState(
        graph_id, purpose, parent, fields, span, thread, parent.quoted_lines if parent else set()
    )


def register(fx_graph: Any, graph: GraphState) -> GraphState:
    graph.references.append(
        weakref.ref(fx_graph, functools.partial(state.graphs.pop, id(fx_graph)))
    )
    state.graphs[id(fx_graph)] = graph
    return graph


def known(fx_graph: Any) -> GraphState | None:
    return state.graphs.get(id(fx_graph))


def of_graph(fx_graph: Any) -> GraphState:
    """A graph that no tracer made, such as a copy, gets its id here."""
    return state.graphs.get(id(fx_graph)) or register(fx_graph, new_state("untraced"))


def of_tracer(tracer: Any) -> GraphState:
    """The graph that `tracer` is building.

    Tracers that never call Tracer.trace are first noticed here.
    """
    if graph := state.graphs.get(id(tracer.graph)):
        return graph
    traces = state.thread.traces
    if traces and traces[-1].tracer is tracer:
        graph = traces[-1].graph
    elif type(tracer).__name__ == torch_api.DYNAMO_TRACER:
        attach_to_unnoticed_imports()
        graph = (
            new_state("dynamo_subgraph", known(tracer.parent.graph))
            if tracer.parent
            else new_state("dynamo")
        )
        graph.logged = {}
        start(graph)
        if state.thread.dynamo_graphs:
            state.thread.dynamo_graphs[-1].append(graph)
    elif any(
        frame.f_code.co_name == torch_api.COMPILED_AUTOGRAD_FRAME for frame in islice(callers(), 10)
    ):
        start(graph := new_state("compiled_autograd"))
    elif torch.fx.traceback.has_preserved_node_meta() and is_pattern(purpose_of(tracer, None)):
        graph = new_state("pattern")
    else:
        graph = new_state("other")
    return register(tracer.graph, graph)


def purpose_of(tracer: Any, parent: GraphState | None) -> str:
    """What the trace that is starting is for, judged by the code that asked for it."""
    purpose = asking_file = None
    for frame in islice(callers(), 82):
        code = frame.f_code
        if code.co_filename.startswith(torch_api.TORCH_DIR):
            if torch_api.is_pattern_matcher(code):
                return "pattern"
            purpose = purpose or torch_api.PURPOSE_BY_CALLER.get(code.co_name)
            if asking_file and torch_api.is_tracer_trace(code):
                break  # the rest of the stack belongs to the parent
        if asking_file is None and not code.co_filename.startswith(
            (*torch_api.TRACER_FILES, OWN_DIR)
        ):
            asking_file = code.co_filename
    if parent and is_pattern(parent.purpose):
        return "pattern"
    if purpose:
        return purpose
    if asking_file is None or asking_file.startswith(torch_api.TORCH_DIR):
        return "subgraph" if parent else "internal"
    return (
        "make_fx"
        if isinstance(tracer, torch.fx.experimental.proxy_tensor.PythonKeyTracer)
        else "symbolic_trace"
    )


def start(graph: GraphState) -> None:
    graph.is_open = True
    event = graph.fields | {"event": "graph.started"}
    if graph.parent:
        event["parent_graph"] = graph.parent.id
    dispatcher.start(event, graph.span)


def finish(graph: GraphState, error: BaseException | None = None, root: Any = None) -> None:
    """`root` is the module that holds the graph's subgraphs, if those are to be listed."""
    if not graph.is_open:
        return
    graph.is_open = False
    event = (
        graph.fields
        | {"event": "graph.finished", "node_count": graph.node_count}
        | error_fields(error)
    )
    if root is not None and (
        subgraphs := {path: of_graph(each).id for path, each in with_subgraphs(root) if path}
    ):
        event["subgraphs"] = subgraphs
    dispatcher.finish(event, graph.span)


def quote_line(graph: GraphState, place: Located) -> None:
    """Logs the text of a source line when it is first named, so that the log can be read on another
    machine.
    """
    if "line" in place and (line := (place["file"], place["line"])) not in graph.quoted_lines:
        graph.quoted_lines.add(line)
        if seen := source_seen(*line):
            dispatcher.emit([graph.fields | seen], graph.span)


def with_subgraphs(graph_module: Any) -> Iterator[tuple[str, Any]]:
    """Each graph in a module, once, with its path."""
    for path, module in graph_module.named_modules():
        if isinstance(module, torch.fx.GraphModule):
            yield path, module.graph
