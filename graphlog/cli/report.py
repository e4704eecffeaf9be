"""`graphlog report`."""

from __future__ import annotations

import argparse
import gc

from graphlog.cli import common
from graphlog.notices import say
from graphlog.report import page


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    parser.add_argument("-o", "--output", default="graphlog-report.html", metavar="FILE", help="default: %(default)s")
    parser.add_argument("--rank", type=int, help="draw only this rank's graphs; default: every graph that differs")
    text = "the most nodes to draw, over all graphs (default %(default)s)"
    parser.add_argument("--max-nodes", type=int, default=page.MAX_NODES, metavar="N", help=text)


def run(args: argparse.Namespace) -> int:
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # a graph's objects live and die together, so collecting often only walks them again
    try:
        with common.opened(args.logs) as log:
            size = page.write(log, args.output, args.rank, args.max_nodes)
    finally:
        gc.set_threshold(*thresholds)
    say(f"wrote {args.output} ({size / 1000:,.0f} kB)")
    return 0
