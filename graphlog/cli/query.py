"""`graphlog query`."""

from __future__ import annotations

import argparse

from graphlog.analysis.sql.database import query, require_one_select
from graphlog.cli import common
from graphlog.reporters.text.query import print_csv, print_json, print_table
from graphlog.runtime.errors import ExitStatus

_PRINTERS = {"table": print_table, "json": print_json, "csv": print_csv}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = (
        'one SELECT in DuckDB\'s SQL over the table events or nodes; "DESCRIBE events" '
        "lists the columns"
    )
    parser.add_argument("sql", metavar="SQL", help=text)
    common.add_logs(parser)
    parser.add_argument(
        "--format", type=str.lower, choices=_PRINTERS, default="table", help="default: table"
    )
    for name in ("json", "csv"):
        parser.add_argument(
            f"--{name}",
            dest="format",
            action="store_const",
            const=name,
            help=f"print {name.upper()}",
        )


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    require_one_select(args.sql)
    with query(reading.open(args.logs), args.sql, as_json=args.format == "json") as result:
        _PRINTERS[args.format](result)
    return ExitStatus.OK
