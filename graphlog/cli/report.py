"""`graphlog report`."""

from __future__ import annotations

import argparse
import gc
import os

from graphlog.cli import common
from graphlog.logs.profiler_trace import find_traces
from graphlog.reporters.html import page
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    parser.add_argument("-o", "--output", default="graphlog-report.html", metavar="FILE", help="default: %(default)s")
    text = "also show time by module, from the profiler's .json or .json.gz, or a folder of one per rank"
    parser.add_argument("--trace", metavar="FILE", help=text)
    parser.add_argument("--rank", type=int, help="show only this rank's graphs, time and memory")
    text = "the most nodes to draw, over all graphs (default %(default)s)"
    parser.add_argument("--max-nodes", type=int, default=page.MAX_NODES, metavar="N", help=text)


def run(args: argparse.Namespace) -> int:
    traces = find_traces(args.trace) if args.trace and os.path.exists(args.output) else []
    if any(trace.exists() and trace.samefile(args.output) for trace in traces):
        raise GraphlogError(f"{args.output} is the trace itself, and is left as it is; name another file with -o")
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # a graph's objects live and die together, so collecting often only walks them again
    try:
        with common.opened(args.logs) as log:
            size = page.write(log, args.output, args.rank, args.max_nodes, args.trace)
    finally:
        gc.set_threshold(*thresholds)
    say(f"wrote {args.output} ({size / 1000:,.0f} kB)")
    return ExitStatus.OK
