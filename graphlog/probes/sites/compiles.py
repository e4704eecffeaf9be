"""Each compile, and the phases that PyTorch times within it."""

from __future__ import annotations

import sys
import threading
from typing import Any

from graphlog.format.events import Event, Place
from graphlog.probes import torch_api
from graphlog.probes.patching.guard import error_fields
from graphlog.probes.patching.patch import Patch
from graphlog.probes.sites import traces
from graphlog.probes.tracing import fallbacks, graphs
from graphlog.probes.tracing.function_names import CompiledFrame
from graphlog.probes.tracing.module_names import ModuleNames, modules_being_called
from graphlog.probes.tracing.state import state
from graphlog.recording import dispatcher, spans

_MAX_REMEMBERED_COMPILES = 256
# After `code`.
_COMPILE_PARAMETERS = ("globals", "locals", "builtins", "closure", "compiler_fn", "one_graph")


class OpenSpan:
    """A span that is the thread's current one from the event `KIND.started` until the event
    `KIND.finished`.
    """

    def __init__(self, kind: str, fields: Event, parent: spans.Span | None = None) -> None:
        self._kind, self.fields = kind, fields
        self._outer = spans.current.span
        self.span = spans.Span(parent or self._outer)
        self.error_at_start = sys.exc_info()[1]
        dispatcher.start(fields | {"event": f"{kind}.started"}, self.span)
        spans.current.span = self.span

    def end(self, error: BaseException | None) -> None:
        spans.current.span = self._outer
        dispatcher.finish(
            self.fields | {"event": f"{self._kind}.finished"} | error_fields(error), self.span
        )


class _OpenCompile(OpenSpan):
    module_names: ModuleNames
    fullgraph = False
    convert_frame_box: Any = None  # where Dynamo notes whether a graph break is an error


class _UnderWay(threading.local):
    def __init__(self) -> None:
        self.compiles: list[_OpenCompile] = []


_under_way = _UnderWay()


def _compile_starts(code: Any, *args: Any, compile_id: object, **kwargs: Any) -> _OpenCompile:
    given = dict(zip(_COMPILE_PARAMETERS, args, strict=False)) | kwargs
    frame = CompiledFrame(code, given["globals"], given["locals"], given["closure"])
    called = modules_being_called()
    if (module := frame.module()) is not None:
        called.append(module)
    module_names = ModuleNames(code, called)
    fields: Event = {"compile_id": str(compile_id)}
    opened = _OpenCompile(
        "compile", fields | frame.fields(called[-1] if called else None) | module_names.fields()
    )
    opened.module_names, opened.fullgraph = module_names, given["one_graph"]
    opened.convert_frame_box = kwargs.get("convert_frame_box")
    _under_way.compiles.append(opened)
    remembered = state.compile_spans
    remembered.pop(fields["compile_id"], None)
    remembered[fields["compile_id"]] = opened.span
    if len(remembered) > _MAX_REMEMBERED_COMPILES:
        del remembered[next(iter(remembered))]
    state.thread.dynamo_graphs.append([])
    try:
        traces.while_compiling.enter(opened)
    except BaseException as error:  # such as Ctrl-C
        _compile_ends(opened, error)
        raise
    return opened


def module_called_by_name(tracer: Any) -> Place:
    output = getattr(tracer, "output_graph", None)  # a pass may add nodes with a plain tracer
    if not _under_way.compiles or not output or not (translator := output.current_tx):
        return {}
    names = _under_way.compiles[-1].module_names
    return names.called_by_name(translator, translator.nn_module_stack)


def _module_is_called(key: str, source: Any, translator: Any, module: object) -> None:
    if _under_way.compiles:
        # A method in the older versions.
        recorded = source.name() if callable(source.name) else source.name
        _under_way.compiles[-1].module_names.note_call(
            key, recorded, module, bool(translator.nn_module_stack)
        )


def _tracing_fails(args: object, error: BaseException) -> None:
    """Dynamo catches this kind of error before the compile ends."""
    if _under_way.compiles and fallbacks.is_skipped_work(error):
        _under_way.compiles[-1].fields["fallback_reason"] = fallbacks.reason_of(error)


def _checkpoint_fails(args: tuple[Any, ...], error: BaseException) -> None:
    """Dynamo resumes after the call, but checkpoint() turns Dynamo off for the whole block that it
    runs.
    """
    if _under_way.compiles and fallbacks.is_break_in_own_frame(error, args[1]):
        _under_way.compiles[-1].fields["fallback_reason"] = fallbacks.reason_of(error)


def _compile_ends(opened: _OpenCompile, error: BaseException | None) -> None:
    _under_way.compiles.pop()
    opened.fields.update(opened.module_names.aliases())
    del opened.module_names
    opened.fields.pop("reusable_by", None)
    traces.while_compiling.leave(opened)
    traced = state.thread.dynamo_graphs.pop()
    for graph in traced:
        graphs.finish(graph, error)  # Dynamo abandons a graph when it restarts or fails
    if error and fallbacks.is_swallowed(error, opened.fullgraph, opened.convert_frame_box):
        opened.fields["fallback_reason"] = fallbacks.reason_of(error)
    elif error:
        opened.fields.pop("fallback_reason", None)
    if not traced and opened.fields["function"].endswith(fallbacks.COMPREHENSIONS):
        opened.fields.pop("fallback_reason", None)
    opened.end(error)


def _start_phase(phase: str) -> OpenSpan:
    fields = dispatcher.with_compile_id({"phase": phase})
    parent = state.compile_spans.get(fields.get("compile_id", "")) if phase == "backward" else None
    return OpenSpan("phase", fields, parent)


def _partition_starts(*args: object, **kwargs: object) -> OpenSpan:
    """PyTorch has a timer for this phase only under Inductor."""
    return _start_phase("partition")


def _timer_starts(logger: object, event_name: str, *args: object, **kwargs: object) -> None:
    phases = state.thread.phases
    # Kernels are also loaded while a step runs and in Inductor's worker processes. Neither is a
    # part of a compile.
    if (phase := torch_api.PHASE_BY_TIMER.get(event_name)) and (phase != "build_kernels" or phases):
        phases.append((event_name, _start_phase(phase)))


def _timer_ends(logger: object, event_name: str, *args: object, **kwargs: object) -> None:
    phases = state.thread.phases
    if phases and phases[-1][0] == event_name:
        opened = phases.pop()[1]
        error = sys.exc_info()[1]  # PyTorch stops its timers in a `finally`
        opened.end(
            None if error is opened.error_at_start or torch_api.is_dynamo_restart(error) else error
        )


PATCHES = (
    Patch("torch._dynamo.convert_frame", "_compile", _compile_starts, finish=_compile_ends),
    Patch("torch._dynamo.convert_frame", "compile_frame", failed=_tracing_fails),
    Patch("torch._dynamo.variables.nn_module", "record_nn_module_stack", _module_is_called),
    Patch(
        "torch._dynamo.variables.higher_order_ops",
        "CheckpointHigherOrderVariable._call_function",
        failed=_checkpoint_fails,
    ),
    Patch("torch._dynamo.utils", "ChromiumEventLogger.log_event_start", _timer_starts),
    Patch("torch._dynamo.utils", "ChromiumEventLogger.log_event_end", _timer_ends),
    Patch(
        "torch._functorch._aot_autograd.graph_compile",
        "_aot_stage2a_partition",
        _partition_starts,
        finish=OpenSpan.end,
    ),
)
