"""A comparison of two runs or ranks, with one block for each source line that differs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from graphlog.analysis import wording
from graphlog.analysis.diff import Comparison, Difference, RankPairs
from graphlog.format.attributions import module_family
from graphlog.reporters.text.terminal import Paint
from graphlog.runtime.stderr import printable

_NUMBER = re.compile(r"[0-9]{1,18}")
_MAX_UNFOLDED = 3


class _Nodes(NamedTuple):
    ops: Counter[str]
    modules: set[str]


def render(comparison: Comparison, paint: Paint, limit: int) -> Iterator[str]:
    for differences, pairs in comparison.pairs.items():
        for line in map(printable, _blocks(differences, pairs, limit) if differences else ()):
            style = {"-": "error", "+": "good"}.get(line.lstrip()[:1])
            yield paint(line, style) if style else line
    if comparison.unmatched_ranks:
        yield f"only one side has {wording.ranks(comparison.unmatched_ranks)}"
    yield from map(printable, comparison.caveats)
    if not comparison.why_nothing():
        yield _conclusion(comparison)


def _blocks(differences: tuple[Difference, ...], pairs: RankPairs, limit: int) -> Iterator[str]:
    left, right = pairs[0]
    for sign, sides in zip(("---", "+++"), zip(*pairs, strict=True), strict=True):
        torch = f", torch {sides[0].torch}" if sides[0].torch else ""
        yield f"{sign} {sides[0].name} ({wording.ranks(side.rank for side in sides)}{torch})"
    lines = [
        (where, list(same))
        for where, same in groupby(differences, lambda d: (d.location.file, d.location.line))
    ]
    for (file, line), same in lines[:limit]:
        text = right.texts.get((file, line)) or left.texts.get((file, line), "")
        yield ""
        yield f"{file}:{line}  {text}".rstrip() if line else file or "with no source line"
        yield from _changes(same)
    if lines[limit:]:
        yield f"and {wording.plural(len(lines) - limit, 'more line')}; --limit shows more"
    yield ""


def _changes(differences: Iterable[Difference]) -> Iterator[str]:
    """Layers that changed in the same way share one entry, and so do the ops of a line."""
    entries: dict[tuple[str, str, str], dict[str, _Nodes]] = {}
    for location, left, right in differences:
        for sign, states in (("-", left), ("+", right)):
            for state, count in states:
                by_state = entries.setdefault(
                    (location.stage, module_family(location.module), sign), {}
                )
                nodes = by_state.setdefault(state, _Nodes(Counter(), set()))
                nodes.ops[location.op] += count
                nodes.modules.add(location.module)
    for (stage, family, sign), by_state in entries.items():
        for state, (ops, modules) in _folded(by_state):
            module = (
                f"{family} ({len(modules)} modules)" if len(modules) > 1 else next(iter(modules))
            )
            listed = wording.some(
                [op if count == 1 else f"{count:,} {op}" for op, count in ops.items()]
            )
            yield f"  {sign} {stage}{f', in {module}' if module else ''}: {listed}: {state}"


def _folded(by_state: dict[str, _Nodes]) -> Iterator[tuple[str, _Nodes]]:
    """Many descriptions that differ only in their numbers, as labels by layer do, become the first
    and the last.
    """
    series: dict[str, list[str]] = {}
    for state in by_state:
        series.setdefault(_NUMBER.sub("0", state), []).append(state)
    for states in series.values():
        if len(states) <= _MAX_UNFOLDED:
            yield from ((state, by_state[state]) for state in states)
            continue
        ops: Counter[str] = Counter()
        for state in states:
            ops.update(by_state[state].ops)
        places = [(module, state) for state in states for module in by_state[state].modules]
        places.sort(
            key=lambda place: [int(number) for text in place for number in _NUMBER.findall(text)]
        )
        first, last = (
            f"{state} in {module}" if module else state for module, state in (places[0], places[-1])
        )
        yield f"from {first} to {last}", _Nodes(ops, {module for module, _ in places})


def _conclusion(comparison: Comparison) -> str:
    places = {
        location for pair in comparison.compared() for side in pair for location in side.states
    }
    differing = len(
        {difference.location for differences in comparison.pairs for difference in differences}
    )
    same = [right.rank for _, right in comparison.pairs.get((), ())]
    on_ranks = f"; no difference on {wording.ranks(same)}" if differing and same else ""
    result = wording.plural(differing, "difference") if differing else "no differences"
    return (
        f"{result} in {wording.plural(len(places), 'place')} (a source line, module and op in one "
        f"stage){on_ranks}"
    )
