"""`graphlog memory`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from graphlog.analysis.memory.answer import Memory, memory_of
from graphlog.analysis.memory.sizes import exact_size
from graphlog.cli import breakdown, common
from graphlog.reporters.text.memory import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.sizes import parse_size
from graphlog.runtime.stderr import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    breakdown.add_options(parser, ("module", "class", "line", "op"))
    parser.add_argument(
        "--against", metavar="LOGS", help="an earlier run to compare with, as a folder or a file"
    )
    parser.add_argument(
        "--max", metavar="BYTES", help="exit 1 if more than this is saved, such as 500MB or 1.5GiB"
    )
    parser.add_argument("--rank", type=int, help="default: the rank that saves most")
    parser.add_argument("--graph", help="count only this graph, given by its id or its compile id")
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    grouping, most = breakdown.grouping(args), None if args.max is None else parse_size(args.max)
    memory = _read(args.logs, args)
    against = None if args.against is None else _read_other(args)
    if args.json:
        common.print_json(memory.data(grouping, against))
    else:
        print(render(memory, grouping, against, args.limit), flush=True)
    gaps = memory.gaps_with(against)
    for gap in gaps:
        say(f"not exact: {gap}")
    if most is not None and memory.total > most:
        say(
            f"{exact_size(memory.total)} is saved, which is more than the limit of "
            f"{exact_size(most)}"
        )
        return ExitStatus.FOUND
    return ExitStatus.NO_ANSWER if gaps else ExitStatus.OK


def _read(paths: Sequence[str], args: argparse.Namespace) -> Memory:
    with common.opened(paths) as log:
        return memory_of(log, args.rank, args.graph)


def _read_other(args: argparse.Namespace) -> Memory:
    try:
        return _read([args.against], args)
    except GraphlogError as error:
        raise GraphlogError(f"--against {args.against}: {error}", error.status) from None
