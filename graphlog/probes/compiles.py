"""Each compile, the phases that PyTorch times within it, and what its caches answer."""

from __future__ import annotations

import sys
import threading
from typing import Any

from graphlog import hub, spans
from graphlog.events import Event
from graphlog.notices import describe
from graphlog.probes import graphs, traces
from graphlog.probes.patching import Patch
from graphlog.values import clean_text

# The names under which PyTorch times a step, and ours.
_PHASES = {
    "bytecode_tracing": "dynamo",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "aot_autograd",
    "_recursive_pre_grad_passes": "pre_grad_passes",
    "_recursive_joint_graph_passes": "joint_passes",
    "inductor_compile": "inductor",
    "_recursive_post_grad_passes": "post_grad_passes",
    "GraphLowering.run": "lowering",
    "GraphLowering.codegen": "codegen",
    "PyCodeCache.load_by_key_path": "build_kernels",
    "build_guards": "guards",
    "entire_backward_compile": "backward",
    "compiled_autograd": "compiled_autograd",
}
_REMEMBERED = 256
_compile_spans: dict[str, spans.Span] = {}  # for the backward, which is compiled after its compile has ended


class Scope:
    """A span that is the thread's current one from `KIND.started` to `KIND.finished`."""

    def __init__(self, kind: str, fields: Event, parent: spans.Span | None = None) -> None:
        self.kind, self.fields = kind, fields
        self._outer = spans.current.span
        self.span = spans.Span(parent or self._outer)
        self.error_outside = sys.exc_info()[1]
        hub.start(fields | {"event": f"{kind}.started"}, self.span)
        spans.current.span = self.span

    def end(self, error: BaseException | None) -> None:
        spans.current.span = self._outer
        event = self.fields | {"event": f"{self.kind}.finished"}
        hub.finish(event | {"error": clean_text(describe(error))} if error else event, self.span)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.phases: list[tuple[str, Scope]] = []


_thread = _Thread()


def _compile_starts(code: Any, *args: object, compile_id: object, **kwargs: object) -> Scope:
    name = getattr(code, "co_qualname", code.co_name)
    where: Event = {"function": clean_text(name), "file": clean_text(code.co_filename), "line": code.co_firstlineno}
    scope = Scope("compile", {"compile_id": str(compile_id), **where})
    _compile_spans.pop(str(compile_id), None)
    _compile_spans[str(compile_id)] = scope.span
    if len(_compile_spans) > _REMEMBERED:
        del _compile_spans[next(iter(_compile_spans))]
    graphs.thread.dynamo_graphs.append([])
    try:
        traces.while_compiling.enter(scope)
    except BaseException as error:  # such as Ctrl-C
        _compile_ends(scope, error)
        raise
    return scope


def _compile_ends(scope: Scope, error: BaseException | None) -> None:
    traces.while_compiling.leave(scope)
    for graph in graphs.thread.dynamo_graphs.pop():
        graph.finish(error)  # those that Dynamo gave up on, to restart or to fail
    scope.end(error)


def _start_phase(phase: str) -> Scope:
    fields = hub.in_compile({"phase": phase})
    parent = _compile_spans.get(fields.get("compile_id", "")) if phase == "backward" else None
    return Scope("phase", fields, parent)


def _partition_starts(*args: object, **kwargs: object) -> Scope:
    """PyTorch times this for Inductor only."""
    return _start_phase("partition")


def _timer_starts(logger: object, event_name: str, *args: object, **kwargs: object) -> None:
    # Kernels are also loaded while a step runs and in Inductor's worker processes, which compile nothing.
    if (phase := _PHASES.get(event_name)) and (phase != "build_kernels" or _thread.phases):
        _thread.phases.append((event_name, _start_phase(phase)))


def _timer_ends(logger: object, event_name: str, *args: object, **kwargs: object) -> None:
    if _thread.phases and _thread.phases[-1][0] == event_name:
        scope = _thread.phases.pop()[1]
        error = sys.exc_info()[1]  # PyTorch calls this from a `finally`
        is_restart = "RestartAnalysis" in type(error).__name__
        scope.end(None if error is scope.error_outside or is_restart else error)


def _report_cache(cache: str, state: str) -> None:
    event: Event = {"event": "cache.hit", "cache": cache}
    if state != "hit":
        event = {"event": "cache.missed", "cache": cache, "reason": state}
    hub.emit([hub.in_compile(event)], spans.current.span)


def _aot_counters(*args: object, **kwargs: object) -> dict[str, int]:
    return dict(sys.modules["torch._dynamo.utils"].counters.get("aot_autograd", {}))


def _aot_cache_answered(before: dict[str, int], result: Any) -> None:
    compiled = result[0] if isinstance(result, tuple) else result  # a pair from 2.13 on
    bypassed = _aot_counters().get("autograd_cache_bypass") != before.get("autograd_cache_bypass")
    _report_cache("aot_autograd", "hit" if compiled is not None else "bypass" if bypassed else "miss")


def _fx_cache_answered(call: object, result: Any) -> None:
    _report_cache("fx_graph", "miss" if result[0] is None else "hit")


_AOT = "torch._functorch._aot_autograd"
PATCHES = (
    Patch("torch._dynamo.convert_frame", "_compile", _compile_starts, finish=_compile_ends),
    Patch("torch._dynamo.utils", "ChromiumEventLogger.log_event_start", _timer_starts),
    Patch("torch._dynamo.utils", "ChromiumEventLogger.log_event_end", _timer_ends),
    Patch(f"{_AOT}.graph_compile", "_aot_stage2a_partition", _partition_starts, finish=Scope.end),
    Patch(f"{_AOT}.autograd_cache", "AOTAutogradCache.try_load", _aot_counters, _aot_cache_answered),
    Patch("torch._inductor.codecache", "FxGraphCache.load_with_key", after=_fx_cache_answered),
)
