"""`graphlog diff`."""

from __future__ import annotations

import argparse
import re
import sys

from graphlog.analysis.diff import compare
from graphlog.cli import common
from graphlog.reporters.text.diff import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import printable


def _two_ranks(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[, ]+([0-9]{1,9}))?", text.strip())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a rank or two, such as 3 or 0,3")
    return int(match[1]), int(match[2] or match[1])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        "two runs, each a folder or a file; or one, to compare its ranks with its lowest "
        "(default: GRAPHLOG_DIR)"
    )
    parser.add_argument("logs", nargs="*", metavar="LOGS", help=text)
    parser.add_argument(
        "--ranks",
        "--rank",
        type=_two_ranks,
        metavar="A[,B]",
        help="rank A on the left and B on the right",
    )
    parser.add_argument(
        "--limit", type=int, default=30, help="the most source lines to show (default 30)"
    )
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    if (count := len(args.logs)) > 2:
        raise GraphlogError(
            f"diff takes one or two runs, not {count}; name a run's folder instead of its files"
        )
    named = [(path, [path]) for path in args.logs] or [("the run", [])]
    comparison = compare([(name, reading.open(paths)) for name, paths in named], args.ranks)
    reading.answered(comparison.gaps, printed=True)
    if args.json:
        common.print_json(comparison.data())
    else:
        for line in render(comparison, common.painter(sys.stdout), max(args.limit, 1)):
            print(line)
    if comparison.differs():
        return ExitStatus.FOUND
    if reason := comparison.why_nothing():
        raise GraphlogError(
            "; ".join([f"nothing to compare: {reason}", *comparison.gaps[:1]]), ExitStatus.NO_ANSWER
        )
    if comparison.gaps and not args.allow_partial:
        last_line = f"incomplete: not all of it was compared. {comparison.gaps[0]}"
        print(printable(last_line), file=sys.stderr if args.json else sys.stdout)
    return ExitStatus.OK
