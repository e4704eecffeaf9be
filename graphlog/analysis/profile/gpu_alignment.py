"""Lines up what a GPU ran with a graph's calls, where a trace lacks some operators or kernels.

A replayed CUDA graph is one launch without operators, and some kernels never have an operator.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from graphlog.analysis.profile.alignment import occurrences
from graphlog.analysis.profile.executions import is_collective, is_collective_kernel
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
_BEFORE_MATMUL, _AFTER_MATMUL = re.compile("Memset"), re.compile("splitKreduce")
_NO_KERNEL = ("_c10d_functional::wait_tensor", "aten::view", "aten::reshape", "aten::set_")
_INDUCTORS = re.compile(r"triton_[a-z]{3}_fused")
_COLLECTIVE = "a collective"
_SAME_NAME = "triton_"  # what every kernel is called without `triton.unique_kernel_names`


class Alignment(NamedTuple):
    calls: list[Call | None]  # for each name
    missing: list[str]  # Inductor's kernels that the trace lacks
    strangers: list[str]  # kernels of Inductor's that the log lacks

    @property
    def surprises(self) -> int:
        return len(self.missing) + len(self.strangers)


def align_kernels(names: Sequence[str], calls: Sequence[Call]) -> Alignment:
    """`names` are those of operators or of kernels, and are matched by name and order.

    What lies between two matches belongs to the calls between them.
    """
    calls = [c for c in calls if not c.is_cpp and (c.name not in _NO_KERNEL or c.name in names)]
    names = [_COLLECTIVE if is_collective_kernel(name) else name for name in names]
    wanted = [_name_in_trace(call, set(names)) for call in calls]
    anchors = _matches(wanted, names)
    found: list[Call | None] = [None] * len(names)
    unmatched = dict(enumerate(calls))
    for index, position in anchors:
        found[position] = unmatched.pop(index)
    # Kernels that were captured on two streams may start in either order.
    for index in [index for index, call in unmatched.items() if call.is_generated]:
        same = (p for p, name in enumerate(names) if name == wanted[index] and not found[p])
        if (moved := next(same, None)) is not None:
            found[moved] = unmatched.pop(index)
    strangers = [p for p, name in enumerate(names) if not found[p] and _INDUCTORS.match(name)]
    for (call_before, before), (call_after, after) in pairwise(
        [(-1, -1), *anchors, (len(calls), len(names))]
    ):
        between = [unmatched[i] for i in range(call_before + 1, call_after) if i in unmatched]
        between = [call for call in between if not _is_triton(call)]
        positions = [p for p in range(before + 1, after) if not found[p]]
        # A call without a name may be one of several kernels that Inductor chooses from.
        if all(call.name for call in between):
            positions = [p for p in positions if p not in strangers]
        for position, call in zip(
            positions, _external([names[p] for p in positions], between), strict=True
        ):
            found[position] = call
    missing = [call.name or "" for call in unmatched.values() if _is_triton(call)]
    return Alignment(found, missing, [names[p] for p in strangers if not found[p]])


def _name_in_trace(call: Call, names: set[str]) -> str | None:
    name = call.name or ""
    if name in names:
        return name
    if is_collective(name):
        return _COLLECTIVE
    if call.is_generated and _SAME_NAME in names:
        return _SAME_NAME
    # Inductor numbers the user's own Triton kernel, and the GPU knows it without that number.
    without_number = name.rpartition("_")[0]
    return without_number if call.is_generated and without_number in names else call.name


def _matches(wanted: list[str | None], names: Sequence[str]) -> list[tuple[int, int]]:
    """Pairs of an index in `wanted` and a position in `names`, in the order of both."""
    shared = set(wanted) & set(names)
    indices = [index for index, name in enumerate(wanted) if name in shared]
    positions = [position for position, name in enumerate(names) if name in shared]
    left, right = [wanted[i] for i in indices], [names[p] for p in positions]
    if left == right:
        return list(zip(indices, positions, strict=True))
    blocks = SequenceMatcher(None, left, right, autojunk=False).get_matching_blocks()
    return [(indices[a + n], positions[b + n]) for a, b, size in blocks for n in range(size)]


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
    positions = [position for position, name in enumerate(names) if _INDUCTORS.match(name)]
    kernels = [names[position] for position in positions]
    found: list[Call | None] = [None] * len(names)
    runs = []
    for _, (schedule, *alike) in sorted(by_kernels.items(), key=lambda each: -len(each[0])):
        anchors = [index for index, call in enumerate(schedule.calls) if _is_triton(call)]
        blocks = recorded.blocks.get(schedule.compile_id)
        for span in occurrences(kernels, [schedule.calls[index] for index in anchors]):
            kernels[span.start : span.stop] = [""] * len(span)
            start, end = positions[span.start], positions[span.stop - 1] + 1
            inner = schedule.calls[anchors[0] : anchors[-1] + 1]
            calls = align_kernels(names[start:end], inner).calls
            if blocks:
                block = blocks.named_by(()) or blocks.together
                calls = [call and blocks.as_run_by(block, call) for call in calls]
            if all(other.has_owners_of(schedule) for other in alike):
                found[start:end] = calls
            runs.append(schedule)
    return found, runs


def _is_triton(call: Call) -> bool:
    return call.is_generated and bool(_INDUCTORS.match(call.name or ""))


def _external(kernels: Sequence[str], calls: Sequence[Call]) -> list[Call | None]:
    """A matmul runs one matmul kernel, so matmuls are taken off both ends.

    The calls that remain share the rest.
    """
    if len(kernels) == len(calls) > 1:
        return [replace(call, is_guess=True) for call in calls]
    found: list[Call | None] = [None] * len(kernels)
    left, start, end = list(calls), 0, len(kernels)
    while (
        len(left) > 1 and left[0].name in _MATMULS and (size := _one_matmul(kernels[start:end], 1))
    ):
        found[start : start + size] = [replace(left.pop(0), is_guess=True)] * size
        start += size
    while (
        len(left) > 1
        and left[-1].name in _MATMULS
        and (size := _one_matmul(kernels[start:end], -1))
    ):
        found[end - size : end] = [replace(left.pop(), is_guess=True)] * size
        end -= size
    if left:
        together = (
            left[0]
            if len(left) == 1
            else Call(
                None,
                False,
                [share for call in left for share in call.shares],
                sum(call.flops for call in left),
            )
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
