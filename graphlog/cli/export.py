"""`graphlog export`."""

from __future__ import annotations

import argparse

from graphlog.cli import common
from graphlog.runtime.errors import ExitStatus
from graphlog.runtime.stderr import say

_DEFAULT_OUTPUT = {"parquet": "graphlog.parquet", "perfetto": "graphlog-perfetto.json"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", required=True, type=str.lower, choices=("otel", *_DEFAULT_OUTPUT))
    common.add_logs(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="for parquet and perfetto")
    parser.add_argument(
        "--level", choices=("full", "summary"), help="for otel; default: GRAPHLOG_OTEL_LEVEL"
    )


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    recorded = reading.open(args.logs)
    if args.to == "otel":
        from graphlog.cli.replay import replay

        replay(recorded, args.level)
        return ExitStatus.OK
    from graphlog.reporters import parquet, perfetto

    output = args.output or _DEFAULT_OUTPUT[args.to]
    count = (parquet.write if args.to == "parquet" else perfetto.write)(recorded, output)
    say(f"wrote {count:,} events to {output}")
    return ExitStatus.OK
