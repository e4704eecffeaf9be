"""Finds the turns of the program's loop, and marks its module calls in the profiler's trace.

It watches calls with `sys.settrace`. Dynamo would see a hook or a wrapper on a module, and compile
other graphs or guards. Tracing begins with the first model call, pauses during compiles, and ends
with the profile.

A turn ends with the most telling thing that the program has done: an optimizer's update, or else a
backward, or else a call of a model. Among equals, it is the one that appeared last. The profiler
starts and stops only once control is back in the program's own code, outside PyTorch's ranges.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from graphlog.format import trace_marks
from graphlog.probes.patching.guard import handle_fault, hide_from_dynamo
from graphlog.probes.patching.patch import Patch
from graphlog.probes.steps import tensors
from graphlog.probes.steps.module_paths import ModulePaths
from graphlog.probes.steps.profiler import StepProfiler, wanted_steps
from graphlog.probes.tracing import module_names
from graphlog.probes.tracing.frames import callers
from graphlog.probes.tracing.places import NOT_USERS_FILES
from graphlog.probes.tracing.state import state
from graphlog.runtime.stderr import warn

_CALL, _GRAD, _BACKWARD, _UPDATE = range(4)
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
_WATCHED_NAMES = {"step", "compile_wrapper", "_engine_run_backward", "replay", "__call__"}
_MAX_TURNS = 2000  # to wait for the profile, or for an optimizer that has not yet been used

_Signal = tuple[int, object]  # how telling it is, and what was called


@dataclass
class _Open:
    """A call that is under way."""

    frame: FrameType
    signal: _Signal | None = None
    range: Any = None
    module: str | None = None  # the innermost one


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Open] = []
        self.lines: dict[FrameType, Any] = {}  # the open range of each frame's current line


class _Loop:
    def __init__(self) -> None:
        self.paths = ModulePaths()
        self.profiler = StepProfiler(self.paths)
        self.unused_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_over = self.is_tracing = False
        self._owner: int | None = None  # a profiler must end on the thread that began it
        self._thread = _Thread()
        self._seen: set[_Signal] = set()
        self._ends_turn: _Signal = (-1, None)
        self._has_turn_ended = False
        self._turns = 0

    @property
    def is_on_its_thread(self) -> bool:
        return self._owner == threading.get_ident()

    def wake(self, level: int = _CALL) -> None:
        """Begins to trace this thread, unless that could show nothing new."""
        is_news = level > self._ends_turn[0]
        if self.is_over or sys.gettrace() is _on_call or _is_compiling():
            return
        if not is_news and (self.is_tracing or self.profiler.is_done):
            return
        if self.profiler.is_running or torch._C._current_graph_task_id() != -1:
            return
        if torch.utils.data.get_worker_info():
            return
        if sys.gettrace():
            self.is_over = True
            return warn("a debugger or a coverage tool is tracing, so --profile does nothing")
        self._owner, self.is_tracing = threading.get_ident(), True
        self._thread.calls.clear()
        for frame in reversed(list(callers())):
            frame.f_trace = self.on_call(frame)
        sys.settrace(_on_call)

    def sleep(self) -> None:
        if self.is_on_its_thread:
            self.interrupt()
            self.is_tracing = False
        if sys.gettrace() is _on_call:
            sys.settrace(None)

    def interrupt(self) -> None:
        """Stops the profiler in the middle of a turn."""
        if self.is_on_its_thread and self.profiler.is_running:
            for call in reversed(self._thread.calls):
                if call.range:
                    tensors.end_range(call.range)
                call.range = None
            while self._thread.lines:
                tensors.end_range(self._thread.lines.popitem()[1])
            self.profiler.stop()

    def _stop_if_overdue(self) -> None:
        """Not within compiled code, a backward or an optimizer, where PyTorch has ranges open."""
        if time.monotonic() > self.profiler.deadline:
            codes = {call.frame.f_code for call in self._thread.calls}
            if codes <= {_MODULE_CALL}:
                self.interrupt()

    def on_call(self, frame: FrameType) -> Any:
        """Returns the function that is to trace the frame, if any."""
        code, profiler = frame.f_code, self.profiler
        if code is _MODULE_CALL:
            self._stop_if_overdue()
        if code is _MODULE_CALL or code.co_name in _WATCHED_NAMES:
            if not self.is_on_its_thread and not profiler.is_running:
                return self.sleep()
            if not _is_compiling() and (call := self._describe(frame)):
                self._thread.calls.append(call)
                frame.f_trace_lines = False
                return _on_return
        if profiler.tracks_memory and not code.co_filename.startswith(NOT_USERS_FILES):
            return _on_line
        caller = frame.f_back
        is_next_to_loop = caller and caller.f_trace is _on_line and not self._thread.calls
        return _on_line if caller and is_next_to_loop and _is_same_file(frame, caller) else None

    def _describe(self, frame: FrameType) -> _Open | None:
        code, calls = frame.f_code, self._thread.calls
        call = _Open(frame, module=calls[-1].module if calls else None)
        name = None
        if code is _MODULE_CALL:
            module = frame.f_locals["self"]
            call.signal = _CALL, id(module)
            if issubclass(type(module), torch.fx.GraphModule):
                return call  # such as a compiled graph, whose nodes have their own modules
            caller, call.module = call.module, self.paths.of(module, call.module)
            if call.module == caller:
                return call  # within a wrapper, or a module that is used as a function
            kind = type(module_names.unwrapped(module)).__name__
            name = f"{trace_marks.MODULE}{call.module} ({kind})"
        elif code.co_name == "step" and code.co_varnames[:1] == ("self",):
            if not issubclass(type(optimizer := frame.f_locals.get("self")), torch.optim.Optimizer):
                return None
            self.unused_optimizers.discard(optimizer)
            call.signal = _UPDATE, id(optimizer)
            name = f"{trace_marks.OPTIMIZER}{type(optimizer).__name__}.step"
        elif not code.co_filename.startswith(NOT_USERS_FILES):
            return None
        elif code.co_name == "compile_wrapper":
            # One compiled function may be given each block of a model in turn.
            modules = filter(module_names.is_module, frame.f_locals["args"])
            call.signal = _CALL, (id(frame.f_locals["fn"]), *map(id, modules))
        elif code.co_name == "_engine_run_backward":
            if torch._C._current_graph_task_id() != -1:
                return None  # a reentrant checkpoint
            accumulates = frame.f_locals["kwargs"].get("accumulate_grad")
            call.signal, name = (_BACKWARD if accumulates else _GRAD, None), trace_marks.BACKWARD
        elif code.co_name == "replay" and not calls:  # a CUDA graph of the program's own
            call.signal = _UPDATE, id(frame.f_locals.get("self"))
        elif code.co_filename.endswith("output_code.py"):  # Inductor, without Dynamo
            call.signal = _CALL, id(frame.f_locals.get("self"))
        else:
            return None
        if name and self.profiler.is_running:
            call.range = tensors.begin_range(name)
            if self.profiler.tracks_memory and code is _MODULE_CALL:
                tensors.mark("inputs", [frame.f_locals["args"], frame.f_locals["kwargs"]])
            elif self.profiler.tracks_memory and name == trace_marks.BACKWARD:
                tensors.mark_saved(frame.f_locals["t_outputs"])
        return call

    def on_return(self, frame: FrameType, result: object) -> None:
        calls = self._thread.calls
        if not calls or calls[-1].frame is not frame:
            return
        call = calls.pop()
        level = call.signal[0] if call.signal else _CALL
        if call.range:
            if self.profiler.tracks_memory and level == _CALL:
                tensors.mark("outputs", [result])
            elif self.profiler.tracks_memory and level == _BACKWARD:
                tensors.mark_gradients(self.paths)
            tensors.end_range(call.range)
        if not self.is_on_its_thread:
            return
        if call.signal and (level > _CALL or not calls):
            self._note(call.signal)
        if self._has_turn_ended and not calls:
            for each in callers():
                if each.f_back is None or not each.f_code.co_filename.startswith(NOT_USERS_FILES):
                    each.f_trace = _on_line

    def _note(self, signal: _Signal) -> None:
        level = signal[0]
        is_new = signal not in self._seen and level >= self._ends_turn[0]
        if is_new and (level > _CALL or not self.profiler.is_done):
            self._seen.add(signal)
            self._ends_turn = signal
            if self.profiler.tracks_memory:
                self.interrupt()
            # A backward or an update may be about to follow, and the first backward compiles.
            may_go_on = torch.is_grad_enabled() if level == _CALL else self.unused_optimizers
            self.profiler.start_over(waits_a_turn=bool(may_go_on))
            self.profiler.is_training = level > _CALL
        self._has_turn_ended |= signal == self._ends_turn

    def on_line(self, frame: FrameType, event: str) -> None:
        profiler, lines = self.profiler, self._thread.lines
        if frame in lines:
            tensors.end_range(lines.pop(frame))
        if self.is_on_its_thread:
            if self._has_turn_ended and not self._thread.calls:
                self._end_turn()
            if event == "return" and frame.f_back is None:  # the thread is about to end
                self.sleep()
            else:
                self._stop_if_overdue()
        if profiler.tracks_memory and event == "line":
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            lines[frame] = tensors.begin_range(trace_marks.LINE + place)

    def _end_turn(self) -> None:
        while self._thread.lines:
            tensors.end_range(self._thread.lines.popitem()[1])
        self._has_turn_ended = False
        self._turns += 1
        self.profiler.turn_ends()
        first, count = wanted_steps()
        has_waited_enough = self._turns > _MAX_TURNS + first + count
        if has_waited_enough or (self.profiler.is_done and not self.unused_optimizers):
            self.sleep()


def _is_same_file(one: FrameType, other: FrameType) -> bool:
    return one.f_code.co_filename == other.f_code.co_filename


def _is_compiling() -> bool:
    return bool(state.thread.traces or state.thread.phases)


def _on_call(frame: FrameType, event: str, argument: object) -> Any:
    try:
        return _loop.on_call(frame)
    except Exception as error:
        return _give_up(error)


def _on_return(frame: FrameType, event: str, argument: object) -> None:
    try:
        if event == "return":
            _loop.on_return(frame, argument)
    except Exception as error:
        _give_up(error)


def _on_line(frame: FrameType, event: str, argument: object) -> None:
    try:
        if event != "exception":
            _loop.on_line(frame, event)
    except Exception as error:
        _give_up(error)


def _give_up(error: Exception) -> None:
    _loop.is_over = True
    try:
        _loop.sleep()
    except Exception:
        sys.settrace(None)
    handle_fault("the profiler", error)


def _first_module_is_called(module: object, arguments: object) -> None:
    """Only an eager program that does not train needs this hook. It is gone before any compile."""
    if not _is_compiling():
        _remove_hook()
        try:
            _loop.wake()
        except Exception as error:
            _give_up(error)


def _remove_hook(*args: object, **kwargs: object) -> None:
    while _hooks:
        _hooks.pop().remove()


def set_wanted(is_wanted: bool) -> None:
    if not is_wanted:
        _remove_hook()
        _loop.sleep()
    else:
        register: Any = torch.nn.modules.module.register_module_forward_pre_hook
        _hooks.append(register(_first_module_is_called))


def is_asked_for() -> bool:
    return bool(os.environ.get(trace_marks.FOLDER_VARIABLE))


def _compiled_code_is_called(code: object, *args: object, **kwargs: object) -> None:
    if code:  # Dynamo's None and False stand for code that it is to leave alone
        _loop.wake()


def _pause(*args: object, **kwargs: object) -> bool:
    if was_tracing := sys.gettrace() is _on_call:
        sys.settrace(None)
    return was_tracing


def _resume(was_tracing: bool, outcome: object) -> None:
    if was_tracing and _loop.is_tracing:
        sys.settrace(_on_call)


def _recompute_begins(*args: object, **kwargs: object) -> None:
    """On a GPU, the backward and its checkpoints run on another thread."""
    if _loop.profiler.is_running and not sys.gettrace():
        sys.settrace(_on_call)


def _block_begins(block: object) -> None:
    if _loop.profiler.is_running:
        _loop.profiler.open_blocks.add(id(block))


def _another_profiler_starts(*args: object, **kwargs: object) -> None:
    """PyTorch can run only one profiler at a time. Inductor times kernels with one."""
    if _loop.profiler.is_starting:
        return
    _loop.interrupt()
    if not _is_compiling() and not _loop.is_over and not _loop.profiler.is_done:
        _loop.is_over = True
        _loop.sleep()
        warn(
            "the program starts a profiler of its own, so --profile stops. Give its trace to "
            "`graphlog profile`"
        )


def _after_fork() -> None:
    global _loop
    if sys.gettrace() is _on_call:
        sys.settrace(None)
    _loop = _Loop()


def _stop_outside_a_backward(*args: object, **kwargs: object) -> None:
    """When a backward ends, it restores the profiler that the thread had when it began."""
    if torch._C._current_graph_task_id() == -1:
        _loop.interrupt()


def _before_fork() -> None:
    """A child would inherit the profiler, and never stop it."""
    try:
        _stop_outside_a_backward()
    except Exception as error:
        _give_up(error)


_loop = _Loop()
_hooks: list[Any] = []
for _function in (_on_call, _on_return, _on_line, _first_module_is_called, _before_fork):
    hide_from_dynamo(_function)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)

_PROFILER = "torch.autograd.profiler"
PATCHES = (
    Patch("torch._dynamo.eval_frame", "OptimizeContext.__init__", _remove_hook),
    Patch("torch._dynamo.eval_frame", "_callback_from_stance", _compiled_code_is_called),
    Patch("torch._inductor.output_code", "CompiledFxGraph.__call__", _compiled_code_is_called),
    Patch("torch.autograd", "_make_grads", lambda *args, **kwargs: _loop.wake(_BACKWARD)),
    Patch(
        "torch.optim.optimizer",
        "Optimizer.add_param_group",
        lambda optimizer, *args, **kwargs: _loop.unused_optimizers.add(optimizer),
    ),
    Patch("torch._dynamo.convert_frame", "_compile", _pause, _resume, _resume),
    Patch("torch._inductor.compile_fx", "_compile_fx_inner", _pause, _resume, _resume),
    Patch("torch.utils.checkpoint", "_recomputation_hook.__init__", _recompute_begins),
    Patch("torch.utils.checkpoint", "detach_variable", _recompute_begins),
    Patch("torch.cuda.graphs", "CUDAGraph.capture_begin", _stop_outside_a_backward),
    Patch(_PROFILER, "record_function.__enter__", _block_begins),
    Patch(
        _PROFILER,
        "record_function.__exit__",
        lambda block, *error: _loop.profiler.open_blocks.discard(id(block)),
    ),
    Patch(_PROFILER, "profile._prepare_trace", _another_profiler_starts),
    Patch(_PROFILER, "emit_itt.__enter__", _another_profiler_starts),
    Patch(_PROFILER, "emit_nvtx.__enter__", _another_profiler_starts),
)
