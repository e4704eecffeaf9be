"""Lines up the kernels of a replayed CUDA graph with a graph's calls.

A replay is one launch with no operators.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from graphlog.analysis.profile.alignment import Mismatch, occurrences
from graphlog.analysis.profile.schedules import RecordedProcess, Schedule
from graphlog.analysis.profile.shares import Call

_MATMULS = (
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::baddbmm",
    "aten::_scaled_mm",
    "aten::_int_mm",
)
_MATMUL_KERNEL = re.compile(r"gemm|gemv|nvjet|^Cijk_", re.IGNORECASE)
# A workspace, or the bias.
_BEFORE_MATMUL = re.compile(r"Memset|Memcpy|memset|memcpy|elementwise_kernel")
_AFTER_MATMUL = re.compile(r"splitKreduce|reduce_1Block|epilogue")
_NO_KERNEL = ("_c10d_functional::wait_tensor", "aten::view", "aten::reshape", "aten::set_")


def align_replay(names: Sequence[str], calls: Sequence[Call]) -> list[Call | None]:
    """Inductor's kernels are matched by name and order.

    The kernels between two of them are the external calls'.
    """
    calls = [call for call in calls if not call.is_cpp and call.name not in _NO_KERNEL]
    anchors, position = [], -1
    for index, call in enumerate(calls):
        if call.is_generated:
            position = _find(names, call.name or "", position + 1)
            anchors.append((index, position))
    found: list[Call | None] = [None] * len(names)
    for index, position in anchors:
        found[position] = calls[index]
    for (call_before, before), (call_after, after) in pairwise(
        [(-1, -1), *anchors, (len(calls), len(names))]
    ):
        kernels, between = names[before + 1 : after], calls[call_before + 1 : call_after]
        if all(call.name for call in between) and (
            extra := [k for k in kernels if k.startswith("triton_")]
        ):
            raise Mismatch(f"the trace has a call of {extra[0]} that the log lacks")
        found[before + 1 : after] = _external(kernels, between)
    return found


def find_in_replay(
    names: Sequence[str], recorded: RecordedProcess
) -> tuple[list[Call | None], list[Schedule]]:
    """For a CUDA graph that nothing marks.

    Each graph is found from its first Triton kernel to its last.

    Also returns the graphs that were found, once for each time.
    """
    by_kernels: dict[tuple[str | None, ...], list[Schedule]] = {}
    for schedule in recorded.schedules:
        by_kernels.setdefault(
            tuple(call.name for call in schedule.calls if _is_triton(call)), []
        ).append(schedule)
    positions = [position for position, name in enumerate(names) if name.startswith("triton_")]
    kernels = [names[position] for position in positions]
    found: list[Call | None] = [None] * len(names)
    runs = []
    for _, (schedule, *alike) in sorted(by_kernels.items(), key=lambda each: -len(each[0])):
        anchors = [index for index, call in enumerate(schedule.calls) if _is_triton(call)]
        blocks = recorded.blocks.get(schedule.compile_id)
        for span in occurrences(kernels, [schedule.calls[index] for index in anchors]):
            kernels[span.start : span.stop] = [""] * len(span)
            start, end = positions[span.start], positions[span.stop - 1] + 1
            with suppress(Mismatch):
                calls = align_replay(names[start:end], schedule.calls[anchors[0] : anchors[-1] + 1])
                if blocks:
                    calls = [
                        call and blocks.as_run_by(blocks.named_by(()) or blocks.together, call)
                        for call in calls
                    ]
                if all(other.has_owners_of(schedule) for other in alike):
                    found[start:end] = calls
                runs.append(schedule)
    return found, runs


def _is_triton(call: Call) -> bool:
    return call.is_generated and (call.name or "").startswith("triton_")


def _find(names: Sequence[str], kernel: str, start: int) -> int:
    """Inductor numbers the user's own Triton kernel, and the GPU may know it without that
    number.
    """
    accepted = (kernel,) if kernel.startswith("triton_") else (kernel, kernel.rpartition("_")[0])
    for position in range(start, len(names)):
        if names[position] in accepted:
            return position
    raise Mismatch(f"the replayed CUDA graph lacks {kernel}")


def _external(kernels: Sequence[str], calls: Sequence[Call]) -> list[Call | None]:
    """A matmul runs one matmul kernel, so matmuls are taken off both ends.

    The calls that remain share the rest.
    """
    found: list[Call | None] = [None] * len(kernels)
    left, start, end = list(calls), 0, len(kernels)
    while (
        len(left) > 1 and left[0].name in _MATMULS and (size := _one_matmul(kernels[start:end], 1))
    ):
        found[start : start + size] = [left.pop(0)] * size
        start += size
    while (
        len(left) > 1
        and left[-1].name in _MATMULS
        and (size := _one_matmul(kernels[start:end], -1))
    ):
        found[end - size : end] = [left.pop()] * size
        end -= size
    if left:
        together = (
            left[0]
            if len(left) == 1
            else Call(None, False, [share for call in left for share in call.shares])
        )
        found[start:end] = [together] * (end - start)
    return found


def _one_matmul(kernels: Sequence[str], direction: int) -> int:
    """How many kernels at the front, or at the back, make up one matmul. 0 if there is none."""
    kernels = kernels[::direction]
    leading, trailing = (_BEFORE_MATMUL, _AFTER_MATMUL)[::direction]
    size = 0
    while size < len(kernels) and leading.search(kernels[size]):
        size += 1
    if size == len(kernels) or not _MATMUL_KERNEL.search(kernels[size]):
        return 0
    size += 1
    while size < len(kernels) and trailing.search(kernels[size]):
        size += 1
    return size
