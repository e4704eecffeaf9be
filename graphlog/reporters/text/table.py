"""Rows of text in aligned columns."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain, islice

from graphlog.runtime.stderr import printable


def table(
    rows: Iterable[Sequence[str]],
    *,
    right_aligned: Container[int] = (),
    underline: bool = False,
    measured_rows: int | None = None,
    max_width: int = sys.maxsize,
) -> Iterator[str]:
    """One line for each row. `underline` adds a line of dashes after the first.

    Only the first `measured_rows` decide the widths, so that the rest can be streamed. A cell that
    is wider than its column is printed whole.
    """
    cells = ([printable(text) for text in row] for row in rows)
    head = list(islice(cells, measured_rows))
    widths = [min(max(map(_width, column)), max_width) for column in zip(*head, strict=True)]
    if underline:
        head.insert(1, ["-" * width for width in widths])
    for row in chain(head, cells):
        padded = []
        for column, text in enumerate(row):
            padding = " " * (widths[column] - _width(text))
            padded.append(padding + text if column in right_aligned else text + padding)
        yield "  ".join(padded).rstrip()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
