"""`graphlog report`."""

from __future__ import annotations

import argparse
import gc

from graphlog.cli import common
from graphlog.reporters.html import page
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
    text = (
        "also show time by module, from the profiler's .json or .json.gz, or a folder of "
        "one per rank"
    )
    parser.add_argument("--trace", metavar="FILE", help=text)
    parser.add_argument("--rank", type=int, help="show only this rank's graphs, time and memory")
    text = "the most nodes to draw, over all graphs (default %(default)s)"
    parser.add_argument("--max-nodes", type=int, default=page.MAX_NODES, metavar="N", help=text)


def run(args: argparse.Namespace) -> int:
    thresholds = gc.get_threshold()
    # A graph's objects live and die together, so collecting often only walks them again.
    gc.set_threshold(100_000)
    try:
        with common.opened(args.logs) as log:
            size = page.write(log, args.output, args.rank, args.max_nodes, args.trace)
    finally:
        gc.set_threshold(*thresholds)
    say(f"wrote {args.output} ({size / 1000:,.0f} kB)")
    return ExitStatus.OK
