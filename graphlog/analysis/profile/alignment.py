"""Lines up the operators in a trace with a graph's calls, by position."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from graphlog.analysis.profile.shares import Call

# What runs around a graph's calls: allocations, views, copies of inputs, and zero gradients for
# unused outputs.
_HOUSEKEEPING = frozenset(
    f"aten::{name}"
    for name in (
        "empty",
        "empty_strided",
        "empty_like",
        "as_strided",
        "view",
        "select",
        "detach",
        "alias",
        "clone",
        "copy_",
        "zero_",
        "item",
        "is_nonzero",
        "resize_",
        "set_",
        "record_stream",
        "zeros",
        "contiguous",
    )
)


class Mismatch(Exception):
    """The trace does not show these calls. The message says where the two part."""


def align(
    names: Sequence[str], calls: Sequence[Call], allow_extra: bool = False
) -> list[Call | None]:
    """The call that each of `names` belongs to, or None where that cannot be shown.

    The named calls must all be there, in order. They are matched once from the front and once from
    the back, and a match counts only if both agree. What lies between two matches goes to the one
    unnamed call there, if there is one.
    """
    named = [index for index, call in enumerate(calls) if call.name]
    wanted = [calls[index].name or "" for index in named]
    earliest = list(_first_positions(names, wanted))
    latest = [
        len(names) - 1 - position for position in _first_positions(names[::-1], wanted[::-1])
    ][::-1]
    certain = [
        (index, early)
        for index, early, late in zip(named, earliest, latest, strict=True)
        if early == late
    ]
    found: list[Call | None] = [None] * len(names)
    for index, position in certain:
        found[position] = calls[index]
    for (call_before, before), (call_after, after) in pairwise(
        [(-1, -1), *certain, (len(calls), len(names))]
    ):
        between, positions = calls[call_before + 1 : call_after], range(before + 1, after)
        if len(between) == 1 and not between[0].name:
            found[before + 1 : after] = [between[0]] * len(positions)
        elif between and not all(call.name for call in between):
            found[before + 1 : after] = _around_unnamed(names[before + 1 : after], between)
        elif not allow_extra:
            _refuse_extra([names[position] for position in positions], between)
    return found


def _first_positions(names: Sequence[str], wanted: Sequence[str]) -> Iterator[int]:
    position = -1
    for count, name in enumerate(wanted, 1):
        try:
            position = names.index(name, position + 1)
        except ValueError:
            raise Mismatch(
                f"the trace lacks {name}, which is call {count:,} of {len(wanted):,} in the log"
            ) from None
        yield position


def _around_unnamed(names: Sequence[str], calls: Sequence[Call]) -> list[Call | None]:
    """An unnamed call may run the same operators as its neighbours.

    Those that follow a match directly are certain.
    """
    found: list[Call | None] = [None] * len(names)
    start = end = 0
    while start < len(names) and names[start] == calls[start].name:
        found[start] = calls[start]
        start += 1
    while start + end < len(names) and names[-1 - end] == calls[-1 - end].name:
        found[-1 - end] = calls[-1 - end]
        end += 1
    if len(calls) - start - end == 1:
        found[start : len(names) - end] = [calls[start]] * (len(names) - start - end)
    return found


def _refuse_extra(names: list[str], calls: Sequence[Call]) -> None:
    for call in calls:
        names.remove(call.name or "")
    if extra := next((name for name in names if name not in _HOUSEKEEPING), None):
        raise Mismatch(f"the trace has a call of {extra} that the log lacks")


def occurrences(names: Sequence[str], calls: Sequence[Call]) -> Iterator[range]:
    """Where the calls run among other operators, for a graph that has no range of its own in the
    trace.
    """
    letters: dict[str | None, str] = {}
    stretches = [
        "".join(letters.setdefault(call.name, chr(len(letters) + 1)) for call in stretch)
        for is_named, stretch in groupby(calls, lambda call: bool(call.name))
        if is_named
    ]
    text, end = "".join([letters.get(name, "\0") for name in names]), 0
    while stretches and (start := text.find(stretches[0], end)) >= 0:
        end = start
        for stretch in stretches:
            if (found := text.find(stretch, end)) < 0:
                return
            end = found + len(stretch)
        yield range(start, end)
