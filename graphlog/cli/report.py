"""`graphlog report`."""

from __future__ import annotations

import argparse
from functools import partial

from graphlog.analysis.coverage import Coverage
from graphlog.cli import common
from graphlog.reporters.html import page
from graphlog.reporters.html.content import Options
from graphlog.runtime.errors import ExitStatus
from graphlog.runtime.stderr import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    parser.add_argument(
        "-o",
        "--output",
        default="graphlog-report.html",
        metavar="FILE",
        help="default: %(default)s",
    )
    text = "the profiler's trace, or a folder of one per rank; default: those that the run kept"
    parser.add_argument("--against", metavar="LOGS", help="an earlier run to compare with")
    parser.add_argument("--trace", metavar="FILE", help=text)
    text = "the most nodes to draw, over all graphs (default %(default)s)"
    parser.add_argument("--max-nodes", type=int, default=page.MAX_NODES, metavar="N", help=text)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    open_logs = reading.open_if_any if args.trace else partial(reading.open, all_ranks=True)
    recorded = open_logs(args.logs)
    against = reading.open([args.against], all_ranks=True) if args.against else None
    options = Options(args.rank, args.max_nodes, args.trace)
    size = page.write(recorded, args.output, options, against)
    reading.answered(
        Coverage(recorded.only(args.rank if args.rank in recorded.ranks else None)).gaps()
    )
    say(f"wrote {args.output} ({size / 1000:,.0f} kB)")
    return ExitStatus.OK
