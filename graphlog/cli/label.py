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
    common.add_logs(parser, "all ranks, added up")
    parser.add_argument(
        "--limit", type=int, default=20, help="the most places to list under a heading (default 20)"
    )
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    history = history_of(args.label, reading.open(args.logs))
    reading.answered(history.coverage.gaps(), printed=not args.json)
    if args.json:
        common.print_json(history.data())
    else:
        print(render(history, max(args.limit, 1)))
    return ExitStatus.OK
