"""`graphlog memory`."""

from __future__ import annotations

import argparse

from graphlog.analysis.memory.answer import MEASURE, Memory, memory_of
from graphlog.analysis.memory.sizes import exact_size
from graphlog.cli import breakdown, common
from graphlog.reporters.text.memory import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.sizes import parse_size
from graphlog.runtime.stderr import say

_OPTIONS = (
    ("--trace", "TRACE", "measure from a profiler trace that was made with profile_memory=True"),
    ("--against", "LOGS", "an earlier run to compare with, as a folder or a file"),
    ("--max", "BYTES", "exit 1 if more than this is saved, such as 500MB or 1.5GiB"),
    ("--max-peak", "BYTES", "exit 1 if the peak is higher than this"),
    ("--fit", "BYTES", "say what to checkpoint so that the peak is at most this"),
    ("--graph", "GRAPH", "count only one call of this graph, given by its id or its compile id"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser, "the rank that needs most")
    breakdown.add_options(parser, ("module", "class", "line", "op"))
    for option, value, text in _OPTIONS:
        parser.add_argument(option, metavar=value, help=text)
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    grouping = breakdown.grouping(args)
    most, most_at_peak, fit = (
        None if text is None else parse_size(text) for text in (args.max, args.max_peak, args.fit)
    )
    recorded = (
        reading.open_if_any(args.logs) if args.trace else reading.open(args.logs, all_ranks=True)
    )
    memory = memory_of(recorded, args.rank, args.graph, args.trace)
    against = None if args.against is None else _read_other(args, reading)
    if fit is not None:
        memory.add_advice(recorded, fit)
    if most is not None and not args.graph:
        memory.saved.gaps += memory.saved.why_a_step_may_save_more()
    if most_at_peak is not None and (not memory.peak or memory.peak.why_too_low):
        cause = memory.peak.why_too_low if memory.peak else "the log does not show the peak"
        memory.saved.gaps.append(f"{cause}; {MEASURE}")
    reading.answered(memory.saved.gaps_with(against.saved if against else None))
    if args.json:
        common.print_json(memory.data(grouping, against))
    else:
        print(render(memory, grouping, against, args.limit), flush=True)
    is_over = [
        _is_over(max([memory.saved.total, *memory.saved.by_rank.values()]), most, "is saved"),
        _is_over(memory.peak.bytes if memory.peak else 0, most_at_peak, "is held at the peak"),
        memory.advice and not memory.advice.plan,
    ]
    return ExitStatus.FOUND if any(is_over) else ExitStatus.OK


def _is_over(size: int, limit: int | None, what: str) -> bool:
    if limit is None or size <= limit:
        return False
    say(f"{exact_size(size)} {what}, which is more than the limit of {exact_size(limit)}")
    return True


def _read_other(args: argparse.Namespace, reading: common.Reading) -> Memory:
    try:
        return memory_of(reading.open([args.against], all_ranks=True), args.rank, args.graph)
    except GraphlogError as error:
        raise GraphlogError(f"--against {args.against}: {error}", error.status) from None
