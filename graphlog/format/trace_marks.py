"""What `graphlog run --profile` adds to the profiler's traces, and where it keeps them."""

from __future__ import annotations

from typing import TypedDict

# Within a run's folder. The memory step is apart, because tracking allocations distorts times.
TIME_FOLDER, MEMORY_FOLDER = "traces", "memory"
# `graphlog run` gives the program its run's folder, and which steps to profile, as FIRST,COUNT.
FOLDER_VARIABLE, STEPS_VARIABLE = "_GRAPHLOG_PROFILE", "_GRAPHLOG_PROFILE_STEPS"
FIRST_STEP, STEP_COUNT = 3, 3

# The names of ranges. The first two are PyTorch's own.
STEP = "ProfilerStep#"
OPTIMIZER = "Optimizer.step#"
BACKWARD = "graphlog.backward"
MODULE = "graphlog.module: "  # PATH (Class)
LINE = "graphlog.line: "  # FILE:LINE
# An instant: ROLE ADDRESS,ADDRESS WHOSE. ROLE is inputs, outputs, saved, gradients or freed. WHOSE
# is a module for gradients, and an autograd node's sequence number for saved tensors.
TENSORS = "graphlog.tensors: "
# In traces from before module ranges: an instant just before a compiled call, with a module's path.
CALLED_IN = "graphlog: compiled code is called in "

METADATA_KEY = "graphlog"


class OlderTensor(TypedDict):
    """Memory that was allocated before the step began."""

    address: int
    bytes: int
    device: str
    kind: str
    module: str | None
    description: str


class Metadata(TypedDict, total=False):
    steps: list[int]  # the numbers of the steps that count; the trace may hold parts of others
    is_training: bool
    tensors: list[OlderTensor]
    updates_buffers: list[str]  # the paths of the modules that changed a buffer in the step
