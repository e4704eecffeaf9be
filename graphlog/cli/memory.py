"""`graphlog memory`."""

from __future__ import annotations

import argparse

from graphlog.analysis.memory.answer import Memory, memory_of
from graphlog.analysis.memory.sizes import exact_size
from graphlog.cli import breakdown, common
from graphlog.reporters.text.memory import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.sizes import parse_size
from graphlog.runtime.stderr import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser, "the rank that saves most")
    breakdown.add_options(parser, ("module", "class", "line", "op"))
    parser.add_argument(
        "--against", metavar="LOGS", help="an earlier run to compare with, as a folder or a file"
    )
    parser.add_argument(
        "--max", metavar="BYTES", help="exit 1 if more than this is saved, such as 500MB or 1.5GiB"
    )
    parser.add_argument("--graph", help="count only this graph, given by its id or its compile id")
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    grouping, most = breakdown.grouping(args), None if args.max is None else parse_size(args.max)
    memory = memory_of(reading.open(args.logs), args.graph)
    against = None if args.against is None else _read_other(args, reading)
    if args.json:
        common.print_json(memory.data(grouping, against))
    else:
        print(render(memory, grouping, against, args.limit), flush=True)
    reading.answered(memory.gaps_with(against))
    if most is not None and memory.total > most:
        say(
            f"{exact_size(memory.total)} is saved, which is more than the limit of "
            f"{exact_size(most)}"
        )
        return ExitStatus.FOUND
    return ExitStatus.OK


def _read_other(args: argparse.Namespace, reading: common.Reading) -> Memory:
    try:
        return memory_of(reading.open([args.against]), args.graph)
    except GraphlogError as error:
        raise GraphlogError(f"--against {args.against}: {error}", error.status) from None
