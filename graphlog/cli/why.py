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
    common.add_logs(parser)
    parser.add_argument("--graph", help="a graph's id, a compile id or a subgraph's path")
    parser.add_argument("--rank", type=int, help="default: the lowest rank that has the node")
    parser.add_argument("--limit", type=int, default=20, help="the most nodes to show (default 20)")
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.opened(args.logs) as log:
        answer = explain(args.query, log, args.graph, args.rank, max(args.limit, 1))
    if args.json:
        common.print_json(answer.data())
    else:
        print(render(answer))
    return ExitStatus.OK
