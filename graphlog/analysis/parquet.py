"""A log as one Parquet file, with the columns that `graphlog query` has."""

from __future__ import annotations

import os

from graphlog.analysis.output import replacing
from graphlog.analysis.reader import Log
from graphlog.analysis.sql import database, literal


def write(log: Log, output: str | os.PathLike[str]) -> int:
    """Returns the number of events written."""
    with replacing(output, log) as draft, database(log, writable=draft.parent) as connection:
        log.tell("writing Parquet")
        copied = connection.execute(f"COPY events TO {literal(draft)} (FORMAT parquet, COMPRESSION zstd)")
        return int(copied.fetchall()[0][0])
