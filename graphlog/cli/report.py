"""`graphlog report`."""

from __future__ import annotations

import argparse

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
    text = "the most nodes to draw, over all graphs (default %(default)s)"
    parser.add_argument("--max-nodes", type=int, default=page.MAX_NODES, metavar="N", help=text)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    recorded = reading.open(args.logs)
    size = page.write(recorded, args.output, args.max_nodes, args.trace)
    say(f"wrote {args.output} ({size / 1000:,.0f} kB)")
    return ExitStatus.OK
