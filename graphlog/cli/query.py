"""`graphlog query`."""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import sys
import unicodedata
from collections.abc import Sequence

from graphlog.analysis import wording
from graphlog.analysis.sql import Result, query
from graphlog.cli import common
from graphlog.notices import printable, say

_MEASURED_ROWS = 1000  # a table's columns are as wide as these need, and the rest are streamed
_MANY_COLUMNS = 20
_WIDEST = 60  # a longer value is printed whole, and pushes its row out of line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sql", metavar="SQL", help='one SELECT in DuckDB\'s SQL; "DESCRIBE events" lists the columns')
    common.add_logs(parser)
    parser.add_argument("--format", type=str.lower, choices=_PRINTERS, default="table", help="default: table")
    for name in ("json", "csv"):
        parser.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"print {name.upper()}")


def run(args: argparse.Namespace) -> int:
    with common.opened(args.logs) as log, query(log, args.sql, as_json=args.format == "json") as result:
        _PRINTERS[args.format](result)
    return 0


def _print_json(result: Result) -> None:
    """A list of objects, one a line."""
    names: list[str] = []
    for name in result.names:
        while name in names:
            name += "_"
        names.append(name)
    separator = "\n"
    sys.stdout.write("[")
    for row in result.rows:
        values = [None if text is None else json.loads(text, parse_constant=str) for text in row]  # JSON has no NaN
        sys.stdout.write(separator + json.dumps(dict(zip(names, values, strict=True))))
        separator = ",\n"
    print("\n]")


def _print_csv(result: Result) -> None:
    rows = itertools.chain([result.names], result.rows)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(([printable(text or "") for text in row] for row in rows) if sys.stdout.isatty() else rows)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text)


def _print_table(result: Result) -> None:
    head = list(itertools.islice(result.rows, _MEASURED_ROWS))
    shown = list(range(len(result.names)))
    if len(shown) > _MANY_COLUMNS and 0 < len(head) < _MEASURED_ROWS:
        shown = [column for column in shown if any(row[column] is not None for row in head)] or shown

    def cells(row: Sequence[str | None]) -> list[str]:
        return [printable(row[column] or "") for column in shown]

    measured = zip(*map(cells, [result.names, *head]), strict=True)
    widths = [min(max(map(_width, column)), _WIDEST) for column in measured]

    def line(row: Sequence[str | None]) -> str:
        parts = []
        for column, width, text in zip(shown, widths, cells(row), strict=True):
            padding = " " * (width - _width(text))
            parts.append(padding + text if result.numeric[column] else text + padding)
        return "  ".join(parts).rstrip()

    print(common.painter(sys.stdout)(line(result.names), "bold"))
    print("  ".join("-" * width for width in widths))
    for row in itertools.chain(head, result.rows):
        print(line(row))
    sys.stdout.flush()
    if hidden := len(result.names) - len(shown):
        say(f"left out {wording.plural(hidden, 'column')} with only NULL; --csv and --json keep them")


_PRINTERS = {"table": _print_table, "json": _print_json, "csv": _print_csv}
