"""A log as one Parquet file, with the columns that `graphlog query` has."""

from __future__ import annotations

import os

from graphlog.analysis.sql.database import database, literal
from graphlog.logs.run import Run
from graphlog.runtime.output import PARQUET, replacing


def write(run: Run, output: str | os.PathLike[str]) -> int:
    """Returns the number of events written."""
    with (
        replacing(output, PARQUET, run.files) as temporary,
        database(run, writable=temporary.parent) as connection,
    ):
        run.progress.show("writing Parquet")
        copied = connection.execute(
            f"COPY events TO {literal(temporary)} (FORMAT parquet, COMPRESSION zstd)"
        )
        return int(copied.fetchall()[0][0])
