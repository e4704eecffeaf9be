"""`graphlog why`."""

from __future__ import annotations

import argparse

from graphlog.analysis.why import explain
from graphlog.cli import common
from graphlog.reporters.text.why import render
from graphlog.runtime.errors import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "query", metavar="NODE", help="a node's name, a seq_nr, a module, FILE.py:LINE or a kernel"
    )
    common.add_logs(parser, "the lowest rank that has the node")
    parser.add_argument("--graph", help="a graph's id, a compile id or a subgraph's path")
    parser.add_argument("--limit", type=int, default=20, help="the most nodes to show (default 20)")
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    answer = explain(args.query, reading.open(args.logs), args.graph, max(args.limit, 1))
    if args.json:
        common.print_json(answer.data())
    else:
        print(render(answer))
    return ExitStatus.OK
