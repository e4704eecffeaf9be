"""The result of a query as a table, JSON or CSV. Rows are printed as they come, since there can be
millions.
"""

from __future__ import annotations

import csv
import json
import re
import sys
from itertools import chain, islice
from types import SimpleNamespace

from graphlog.analysis import wording
from graphlog.analysis.sql.database import Result
from graphlog.reporters.text.table import table
from graphlog.reporters.text.terminal import painter
from graphlog.runtime.stderr import printable, say

_MEASURED_ROWS = 1000
_MANY_COLUMNS = 20
_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?|inf|nan)")


def print_json(result: Result) -> None:
    """A list of objects, one on each line."""
    names: list[str] = []
    for name in result.names:
        while name in names:
            name += "_"
        names.append(name)
    separator = "\n"
    sys.stdout.write("[")
    for row in result.rows:
        # JSON has no NaN.
        values = [None if text is None else json.loads(text, parse_constant=str) for text in row]
        sys.stdout.write(separator + json.dumps(dict(zip(names, values, strict=True))))
        separator = ",\n"
    print("\n]")


def print_csv(result: Result) -> None:
    is_terminal = sys.stdout.isatty()
    # The writer quotes a carriage return only if its line ending has one, so it gets one that is
    # then taken off.
    lines = SimpleNamespace(write=lambda line: sys.stdout.write(line.removesuffix("\r\n") + "\n"))
    writer = csv.writer(lines, lineterminator="\r\n")
    for row in chain([result.names], result.rows):
        cells = [_not_a_formula(text or "") for text in row]
        writer.writerow(map(printable, cells) if is_terminal else cells)


def _not_a_formula(text: str) -> str:
    """A spreadsheet takes a cell that begins with an apostrophe as text."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def print_table(result: Result) -> None:
    head = list(islice(result.rows, _MEASURED_ROWS))
    shown = list(range(len(result.names)))
    if len(shown) > _MANY_COLUMNS and 0 < len(head) < _MEASURED_ROWS:
        shown = [
            column for column in shown if any(row[column] is not None for row in head)
        ] or shown
    rows = (
        [row[column] or "" for column in shown] for row in chain([result.names], head, result.rows)
    )
    numeric = {index for index, column in enumerate(shown) if result.numeric[column]}
    lines = table(
        rows, right_aligned=numeric, underline=True, measured_rows=1 + len(head), max_width=60
    )
    print(painter(sys.stdout)(next(lines), "bold"))
    for line in lines:
        print(line)
    sys.stdout.flush()
    if hidden := len(result.names) - len(shown):
        say(
            f"left out {wording.plural(hidden, 'column')} with only NULL; --csv and "
            "--json keep them"
        )
