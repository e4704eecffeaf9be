"""`graphlog diff`."""

from __future__ import annotations

import argparse
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from graphlog.analysis import diff, wording
from graphlog.analysis.diff import Difference, Side
from graphlog.analysis.files import LogError
from graphlog.attributions import module_family
from graphlog.cli import common
from graphlog.notices import printable, say


def _two_ranks(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[, ]+([0-9]{1,9}))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rank or two, such as 3 or 0,3")
    return int(match[1]), int(match[2] or match[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "two runs, each a folder or a file; or one, to compare its ranks with its lowest (default: GRAPHLOG_DIR)"
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=text)
    parser.add_argument("--ranks", type=_two_ranks, metavar="A[,B]", help="rank A on the left and B on the right")
    parser.add_argument("--limit", type=int, default=30, help="the most source lines to show (default 30)")
    common.add_json(parser)


@dataclass
class _Outcome:
    """Pairs of ranks that differ in the same way."""

    left: Side
    right: Side
    left_ranks: list[int]
    right_ranks: list[int]


def run(args: argparse.Namespace) -> int:
    if len(args.logs) > 2:
        raise LogError(f"diff takes one or two runs, not {len(args.logs)}; name a run's folder instead of its files")
    one_run = len(args.logs) < 2
    wanted = [[rank] for rank in args.ranks] if args.ranks else [[], []]
    with ExitStack() as stack:
        logs = [stack.enter_context(common.opened(paths)) for paths in [[path] for path in args.logs] or [[]]]
        scope, remarks = diff.survey((logs[0], wanted[0]), (logs[-1], wanted[1]))
        lefts = diff.read(logs[0], scope, wanted[0])
        rights = lefts if one_run and not args.ranks else diff.read(logs[-1], scope, wanted[1])
    names = (args.logs or ["the run"])[0], (args.logs or ["the run"])[-1]
    for name, sides, ranks in zip(names, (lefts, rights), wanted, strict=True):
        if ranks and not sides:
            raise LogError(f"rank {ranks[0]} is not in {name}")
    pairs, unmatched = _pairs(list(lefts), list(rights), one_run)

    outcomes: dict[tuple[Difference, ...], _Outcome] = {}
    for a, b in pairs:
        outcome = outcomes.setdefault(
            tuple(diff.differences(lefts[a], rights[b])), _Outcome(lefts[a], rights[b], [], [])
        )
        outcome.left_ranks.append(a)
        outcome.right_ranks.append(b)
    compared = [(lefts[a], rights[b]) for a, b in pairs]
    for name, sides in dict(zip(names, (lefts, rights), strict=True)).items():
        remarks += dict.fromkeys(f"{name}: {text}" for side in sides.values() for text in side.coverage.caveats())
    differs = any(outcomes) or bool(unmatched)
    nothing = not differs and not any(left.seen_whole and right.seen_whole for left, right in compared)

    if args.json:
        found = [
            difference.data() | {"left_ranks": sorted(set(outcome.left_ranks)), "right_ranks": outcome.right_ranks}
            for same, outcome in outcomes.items()
            for difference in same
        ]
        common.print_json({"differences": found, "unmatched_ranks": unmatched, "caveats": remarks})
    else:
        paint = common.painter(sys.stdout)
        for same, outcome in outcomes.items():
            for line in _blocks(same, outcome, names, max(args.limit, 1)) if same else ():
                style = {"-": "error", "+": "good"}.get(line.lstrip()[:1])
                print(paint(printable(line), style) if style else printable(line))
        if unmatched:
            print(f"only one side has {wording.ranks(unmatched)}")
        for remark in remarks:
            print(printable(remark))
        if not nothing:
            print(_conclusion(outcomes, compared))
    if nothing:
        say(f"nothing to compare: {'a cache hit hid every compile' if scope.hits else 'nothing was traced'}")
    return 1 if differs else 3 if nothing else 0


def _pairs(lefts: list[int], rights: list[int], one_run: bool) -> tuple[list[tuple[int, int]], list[int]]:
    """The ranks to compare, and those that only one side has."""
    if one_run and lefts == rights:
        if len(lefts) < 2:
            raise LogError("there is only one rank to compare; name a second run, or two ranks with --ranks A,B")
        return [(lefts[0], rank) for rank in rights[1:]], []
    if len(lefts) == len(rights) == 1:
        return [(lefts[0], rights[0])], []
    return [(rank, rank) for rank in lefts if rank in rights], sorted(set(lefts) ^ set(rights))


def _blocks(found: tuple[Difference, ...], outcome: _Outcome, names: tuple[str, str], limit: int) -> Iterator[str]:
    for sign, name, side, ranks in (
        ("---", names[0], outcome.left, outcome.left_ranks),
        ("+++", names[1], outcome.right, outcome.right_ranks),
    ):
        yield f"{sign} {name} ({wording.ranks(ranks)}{f', torch {side.torch}' if side.torch else ''})"
    lines = [(where, list(same)) for where, same in itertools.groupby(found, lambda d: (d.spot.file, d.spot.line))]
    for (file, line), same in lines[:limit]:
        text = outcome.right.texts.get((file, line)) or outcome.left.texts.get((file, line), "")
        yield ""
        yield f"{file}:{line}  {text}".rstrip() if line else file or "with no source line"
        yield from _changes(same)
    if lines[limit:]:
        yield f"and {wording.plural(len(lines) - limit, 'more line')}; --limit shows more"
    yield ""


def _changes(found: list[Difference]) -> Iterator[str]:
    """32 layers that changed alike read as one entry, and so do the ops of a line."""
    alike: dict[tuple[str, str, str], dict[str, tuple[dict[str, int], dict[str, None]]]] = {}
    for spot, left, right in found:
        family = module_family(spot.module)
        for sign, states in (("-", left), ("+", right)):
            for state, count in states:
                ops, modules = alike.setdefault((spot.stage, family, sign), {}).setdefault(state, ({}, {}))
                ops[spot.op] = ops.get(spot.op, 0) + count
                modules[spot.module] = None
    for (stage, family, sign), by_state in alike.items():
        for state, (ops, modules) in by_state.items():
            module = f"{family} ({len(modules)} modules)" if len(modules) > 1 else next(iter(modules))
            listed = wording.some([op if count == 1 else f"{count:,} {op}" for op, count in ops.items()])
            yield f"  {sign} {stage}{f', in {module}' if module else ''}: {listed}: {state}"


def _conclusion(outcomes: dict[tuple[Difference, ...], _Outcome], compared: list[tuple[Side, Side]]) -> str:
    places = wording.plural(len({spot for pair in compared for side in pair for spot in side.facts}), "place")
    differing = len({difference.spot for same in outcomes for difference in same})
    alike = outcomes.get(())
    on_ranks = f"; no difference on {wording.ranks(alike.right_ranks)}" if differing and alike else ""
    verdict = wording.plural(differing, "difference") if differing else "no differences"
    return f"{verdict} in {places} (a source line, module and op in one stage){on_ranks}"
