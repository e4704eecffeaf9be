"""Profiles a few steps of an unmodified program once its compiles have settled, for `graphlog run
--profile`.

A step begins when compiled code that has already run is called again, and in training only after a
backward. If something is compiled while the profiler runs, its trace is thrown away, and the
profiler is started again later.

A range that begins under one profiler and ends under the next makes PyTorch write to freed memory.
Our steps begin in the middle of the program's ranges, such as DDP's, so the next profiler waits
until those have ended.
"""

from __future__ import annotations

import atexit
import os
import sys
import threading
from typing import Any

import torch

from graphlog.probes.patching.guard import call_guarded
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing import graphs, module_names
from graphlog.probes.tracing.state import state
from graphlog.runtime import launchers
from graphlog.runtime.run_folder import MODULE_MARK, TRACES_VARIABLE
from graphlog.runtime.stderr import warn

_STEPS = 3


class _StepProfiler:
    def __init__(self) -> None:
        self._is_wanted = True
        # A profiler must be stopped where it was started.
        self._thread: tuple[int, int] | None = None
        # The ids of the compiled functions that this step has called.
        self._called: set[int] = set()
        self._uses_dynamo = self._trains = self._had_backward = self._is_starting = (
            self._gave_way
        ) = False
        self._paths: dict[int, str | None] = {}  # by the id of a module
        self._profiler: Any = None
        self._step: Any = None  # the open range of the step that is being profiled
        self._steps = self._compile_work = 0
        # The ids of the record_function blocks that began under our profiler.
        self._open_ranges: set[int] = set()

    def function_is_called(self, callback: object) -> None:
        if callback:  # None and False stand for code that Dynamo is to leave alone
            self._uses_dynamo = True
            self._is_called(callback)
            if self._profiler and not _is_compiling():
                self._mark_module()

    def _mark_module(self) -> None:
        """Several blocks may share one graph, and nothing else in a trace says which of them is
        running.
        """
        called = module_names.modules_being_called()
        if called and (key := id(called[-1])) not in self._paths:
            self._paths[key] = (
                module_names.ModuleNames(_this_thread.__code__, called)
                .fields()
                .get("compiled_module")
            )
        with torch.profiler.record_function(
            MODULE_MARK + ((called and self._paths[id(called[-1])]) or "")
        ):
            pass

    def graph_is_called(self, graph: object, *args: object, **kwargs: object) -> None:
        if not self._uses_dynamo:
            self._is_called(graph)

    def module_is_called(self, call: object, module: Any, *args: object, **kwargs: object) -> None:
        if (
            not self._uses_dynamo
            and (graph := graphs.known(module.graph))
            and graph.purpose in ("make_fx", "rebuilt")
        ):
            self._is_called(module)

    def backward_starts(self, *args: object, **kwargs: object) -> None:
        if _is_compiling():
            return
        # What looked like steps until now was evaluation, or the blocks of one forward.
        if not self._trains:
            self._is_wanted, self._compile_work = True, -1
        self._trains = self._had_backward = True

    def range_begins(self, block: object) -> None:
        if self._profiler:
            self._open_ranges.add(id(block))

    def range_ends(self, block: object, *error: object) -> None:
        self._open_ranges.discard(id(block))

    def a_profiler_starts(self, *args: object, **kwargs: object) -> None:
        """PyTorch can run only one profiler at a time."""
        if not self._is_starting and self._is_wanted and not self._gave_way and not _is_compiling():
            self._gave_way = True
            self.finish()
            warn(
                "the program starts a profiler of its own, so --profile stops. Give its trace to "
                "`graphlog profile`"
            )
        elif not self._is_starting:  # Inductor times kernels with one
            self._stop(save=False)

    def _is_called(self, code: object) -> None:
        if (
            not self._is_wanted
            or self._gave_way
            or _is_compiling()
            or torch._C._current_graph_task_id() != -1
        ):
            return
        if self._thread is None:
            self._thread = _this_thread()
            atexit.register(call_guarded, "the profiler", self.finish)
        if self._thread != _this_thread():
            return
        if id(code) in self._called and (self._had_backward or not self._trains):
            self._called.clear()
            self._had_backward = False
            self._next_step()
        self._called.add(id(code))

    def _next_step(self) -> None:
        was_profiling = bool(self._profiler)
        if self._compile_work != _compile_work():
            self._stop(save=False)
        elif self._profiler and self._steps == _STEPS:
            self._is_wanted = False
            self._stop(save=True)
        if self._profiler:
            self._step.__exit__(None, None, None)
        elif was_profiling or self._open_ranges:
            return  # waiting a step lets the ranges that PyTorch opens in C++ end too
        else:
            self._start()
        self._step = torch.profiler.record_function(f"ProfilerStep#{self._steps}").__enter__()
        self._steps += 1

    def _start(self) -> None:
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
            torch.cuda.synchronize()  # or the end of the step before would be in the trace
        profiler = torch.profiler.profile(activities=activities, acc_events=False)
        self._is_starting = True
        try:
            profiler.start()
        finally:
            self._is_starting = False
        self._profiler, self._steps, self._compile_work = profiler, 0, _compile_work()

    def finish(self) -> None:
        self._stop(save=self._compile_work == _compile_work())

    def _stop(self, *, save: bool) -> None:
        if not self._profiler or self._thread != _this_thread():
            return
        profiler, self._profiler = self._profiler, None
        self._step.__exit__(None, None, None)
        profiler.stop()
        if save:
            os.makedirs(folder := os.environ[TRACES_VARIABLE], exist_ok=True)
            profiler.export_chrome_trace(
                os.path.join(folder, f"rank{launchers.rank()}-{os.getpid()}.json")
            )


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _is_compiling() -> bool:
    return bool(state.thread.traces or state.thread.phases)


def _compile_work() -> int:
    """Grows with every compile, and when a kernel is tuned or a CUDA graph is recorded."""
    utils = sys.modules.get("torch._dynamo.utils")
    return sum(map(len, utils.compilation_time_metrics.values())) if utils else 0


def is_asked_for() -> bool:
    return bool(os.environ.get(TRACES_VARIABLE))


_steps = _StepProfiler()
PATCHES = (
    Patch("torch._dynamo.eval_frame", "_callback_from_stance", _steps.function_is_called),
    Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", _steps.graph_is_called),
    Patch("torch.fx.graph_module", "_WrappedCall.__call__", _steps.module_is_called),
    Patch("torch.autograd", "_make_grads", _steps.backward_starts),
    Patch("torch.autograd.profiler", "record_function.__enter__", _steps.range_begins),
    Patch("torch.autograd.profiler", "record_function.__exit__", _steps.range_ends),
    Patch("torch.autograd.profiler", "profile._prepare_trace", _steps.a_profiler_starts),
)
