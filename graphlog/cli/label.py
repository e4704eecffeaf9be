"""`graphlog label`."""

from __future__ import annotations

import argparse

from graphlog.analysis.label import history_of
from graphlog.cli import common
from graphlog.reporters.text.label import render
from graphlog.runtime.errors import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "label",
        metavar="KEY[=VALUE]",
        help="a key given to annotate, and perhaps one of its values",
    )
    common.add_logs(parser)
    parser.add_argument("--rank", type=int, help="default: all ranks, added up")
    parser.add_argument(
        "--limit", type=int, default=20, help="the most places to list under a heading (default 20)"
    )
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.opened(args.logs) as log:
        history = history_of(args.label, log, args.rank)
        history.coverage.add_files(log)
    history.coverage.expects_all_ranks = args.rank is None
    if args.json:
        common.print_json(history.data())
    else:
        print(render(history, max(args.limit, 1)))
    return ExitStatus.OK
