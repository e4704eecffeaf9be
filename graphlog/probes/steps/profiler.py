"""Runs PyTorch's profiler over some turns of the loop, and then over one more for its memory."""

from __future__ import annotations

import json
import os
import sys
import time
from typing import Any

import torch

from graphlog.format import trace_marks
from graphlog.format.trace_marks import Metadata
from graphlog.probes.steps import tensors
from graphlog.probes.steps.module_paths import ModulePaths
from graphlog.recording import dispatcher
from graphlog.runtime import launchers

# A turn that takes this much longer than the one before is not a step: the loop has ended.
_OVERDUE_FACTOR, _OVERDUE_SECONDS, _MAX_EXTRA_SECONDS = 4, 0.25, 30
_MAX_UNUSED_TURNS = 200  # under one profiler
_MAX_ATTEMPTS = 3  # to time all steps in a row, where a fork or an evaluation comes between
_MAX_STARTS = 25


class StepProfiler:
    """Call every method on the thread that runs the loop."""

    def __init__(self, paths: ModulePaths) -> None:
        self.deadline = float("inf")  # of the turn that is being profiled
        self.is_starting = self.is_training = False
        # The ids of the program's record_function blocks that began under one of our profilers. A
        # block that ends under the next profiler makes PyTorch write to freed memory.
        self.open_blocks: set[int] = set()
        self._paths = paths
        self._profiler: Any = None
        self._range: Any = None
        self._watched: tensors.Watch | None = None
        self._starts = self._unused_turns = self._compile_work = 0
        self._turn_began = time.monotonic()
        self.start_over()

    def start_over(self, waits_a_turn: bool = False) -> None:
        """What looked like turns of the loop until now were only parts of one."""
        if self._watched:
            self.stop()
        self._earliest_start = 1 + waits_a_turn
        self._turn = 0  # how many have ended
        self._steps: list[int] = []
        self._has_times = self._has_memory = False
        self._is_whole_turn = False
        self._kept: list[int] = []  # how many steps each attempt has given

    @property
    def is_running(self) -> bool:
        return self._profiler is not None

    @property
    def tracks_memory(self) -> bool:
        return self._watched is not None

    @property
    def is_done(self) -> bool:
        return self._has_memory or (self._starts >= _MAX_STARTS and not self.is_running)

    def turn_ends(self) -> None:
        if _is_capturing():  # this turn has launched nothing, and the next began within it
            self._is_whole_turn = False
            return
        first, count = wanted_steps()
        self._turn += 1
        seconds = time.monotonic() - self._turn_began
        if self.is_running:
            self._close_range()
            if self._compile_work != _compile_work():
                self._steps.clear()  # the code that they ran may have been replaced
                self.stop()
            elif self._is_whole_turn:
                self._steps.append(self._turn)
            else:
                self._unused_turns += 1
        # The profiler starts one turn early, since its own first turn is slower.
        timed = [step for step in self._steps if step >= first]
        if len(timed) >= count or (self._watched and self._steps):
            self.stop()
        elif self._unused_turns > _MAX_UNUSED_TURNS:
            self._starts = _MAX_STARTS
            self.stop()
        if (
            not self.is_running
            and not self.is_done
            and self._turn >= max(first - 2, self._earliest_start)
        ):
            self._start()
        self._turn_began = time.monotonic()
        if self.is_running:
            extra = min((_OVERDUE_FACTOR - 1) * seconds + _OVERDUE_SECONDS, _MAX_EXTRA_SECONDS)
            # Tracking memory and lines makes a turn slower.
            self.deadline = self._turn_began + (seconds + extra) * (4 if self._watched else 1)
            self._range = torch.profiler.record_function(f"{trace_marks.STEP}{self._turn + 1}")
            self._range.__enter__()
            self.open_blocks.discard(id(self._range))
            self._is_whole_turn = True

    def _start(self) -> None:
        if self.open_blocks or torch.autograd._profiler_enabled():
            return
        activities = [torch.profiler.ProfilerActivity.CPU]
        for name in ("cuda", "xpu"):
            if getattr(torch, name).is_initialized():
                activities.append(getattr(torch.profiler.ProfilerActivity, name.upper()))
                getattr(torch, name).synchronize()  # or the turn before would be in the trace
        watched = tensors.Watch(self._paths) if self._has_times else None
        profiler = torch.profiler.profile(
            activities=activities, record_shapes=True, profile_memory=watched is not None
        )
        self.is_starting = True
        try:
            profiler.start()
        finally:
            self.is_starting = False
        self._profiler, self._watched = profiler, watched
        self._starts += 1
        self._unused_turns, self._compile_work = 0, _compile_work()

    def _close_range(self) -> None:
        if self._range:
            self._range.__exit__(None, None, None)
        self._range, self.deadline = None, float("inf")

    def stop(self) -> None:
        """Keeps the turns that have ended, if there are any."""
        if not self.is_running or _is_capturing():
            return
        is_within_a_turn = self._range is not None
        self._close_range()
        first, count = wanted_steps()
        steps = [step for step in self._steps if step >= first] or self._steps
        profiler, watched = self._profiler, self._watched
        self._profiler, self._watched, self._steps = None, None, []
        metadata = Metadata(steps=steps, is_training=self.is_training)
        try:
            metadata.update(watched.finish() if watched else {})
            profiler.add_metadata_json(trace_marks.METADATA_KEY, json.dumps(metadata))
        finally:
            profiler.stop()
        if steps and watched:
            self._has_memory = True
            _save(profiler, steps, has_memory=True)
        elif steps:
            if len(steps) >= max(self._kept, default=0):
                path = _save(profiler, steps, has_memory=False)
                if is_within_a_turn:
                    _cut_after(path, steps[-1])
            self._kept.append(len(steps))
            self._has_times = len(steps) >= count or len(self._kept) >= _MAX_ATTEMPTS


def wanted_steps() -> tuple[int, int]:
    """The number of the first step to time, and how many."""
    first, count = os.environ[trace_marks.STEPS_VARIABLE].split(",")
    return int(first), int(count)


def _save(profiler: Any, steps: list[int], has_memory: bool) -> str:
    run_folder = os.environ[trace_marks.FOLDER_VARIABLE]
    name = f"rank{launchers.rank()}-{os.getpid()}.json"
    memory_trace = os.path.join(run_folder, trace_marks.MEMORY_FOLDER, name)
    path = memory_trace if has_memory else os.path.join(run_folder, trace_marks.TIME_FOLDER, name)
    if os.path.exists(memory_trace):
        os.remove(memory_trace)  # it is of what looked like a step earlier
    os.makedirs(os.path.dirname(path), exist_ok=True)
    profiler.export_chrome_trace(path)
    trace = os.path.relpath(path, run_folder)
    dispatcher.emit([{"event": "steps.profiled", "trace": trace, "steps": steps}], None)
    return path


def _cut_after(path: str, last_step: int) -> None:
    """Removes what the program did after its loop, with the kernels that it launched then."""
    with open(path, "rb") as file:
        trace = json.loads(file.read().decode(errors="replace"), strict=False)
    events, name = trace["traceEvents"], f"{trace_marks.STEP}{last_step}"
    step = max(
        (e for e in events if (e.get("name"), e.get("cat")) == (name, "user_annotation")),
        key=lambda event: event["ts"],
    )
    end = step["ts"] + step["dur"]
    launched = {e.get("args", {}).get("correlation") for e in events if e.get("ts", 0) <= end}
    launched.discard(None)
    trace["traceEvents"] = [
        event
        for event in events
        if event.get("ts", 0) <= end or event.get("args", {}).get("correlation") in launched
    ]
    with open(path, "w", encoding="utf-8") as file:
        json.dump(trace, file)


def _is_capturing() -> bool:
    """Starting or stopping a profiler synchronizes, which CUDA refuses during a graph capture."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _compile_work() -> int:
    """Grows with every compile, and when a kernel is tuned or a CUDA graph is recorded."""
    utils = sys.modules.get("torch._dynamo.utils")
    return sum(map(len, utils.compilation_time_metrics.values())) if utils else 0
