"""A DuckDB database whose views `events` and `nodes` are a log.

It reaches no other file and no network.
"""

from __future__ import annotations

import atexit
import os
import re
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import duckdb
import msgspec
import zstandard

from graphlog.analysis.nodes import NodeRow, node_rows
from graphlog.analysis.sql.columns import Columns, of_rows
from graphlog.logs.opener import MAX_LINE_BYTES
from graphlog.logs.run import Run
from graphlog.runtime.errors import GraphlogError

Connection = duckdb.DuckDBPyConnection

_BATCH = 2048
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_WHOLE_ROWS = re.compile(
    r"\*|\b(describe|summarize|show|columns)\b|^\s*(from|table)\b|\(\s*events\s*\)"
)
# Making the view `nodes` takes as long as `check`, so it waits for a query that needs it.
_without_nodes: weakref.WeakKeyDictionary[Connection, tuple[Run, Path]] = (
    weakref.WeakKeyDictionary()
)


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


@contextmanager
def database(
    run: Run, writable: Path | None = None, whole_rows: bool = True
) -> Iterator[Connection]:
    """A database for the length of a block."""
    folder = tempfile.TemporaryDirectory(prefix="graphlog-")
    with (
        folder,
        _plain_errors(),
        _connect(run, Path(folder.name), writable, whole_rows) as connection,
    ):
        yield connection


def lasting_database(run: Run) -> Connection:
    """A database whose temporary files are removed when it and its relations are gone, or else at
    exit.
    """
    folder = tempfile.TemporaryDirectory(prefix="graphlog-")
    with ExitStack() as on_error, _plain_errors():
        connection = _connect(run, Path(on_error.enter_context(folder)), None, True)
        weakref.finalize(connection, on_error.pop_all().close)
    # Before 1.5, a relation does not keep its connection alive.
    if re.match(r"1\.[0-4]\.", duckdb.__version__):
        atexit.register(connection.close)
    return connection


def relation(connection: Connection, sql: str) -> duckdb.DuckDBPyRelation:
    with _plain_errors():
        return _bind(connection, sql)


def _bind(connection: Connection, sql: str) -> duckdb.DuckDBPyRelation:
    try:
        return connection.sql(sql)
    except duckdb.CatalogException:
        if connection not in _without_nodes or "nodes" not in sql.lower():
            raise
    run, folder = _without_nodes[connection]
    with open(path := folder / "nodes.jsonl", "wb") as file:
        file.writelines(msgspec.json.encode(row) + b"\n" for row in node_rows(run))
    connection.execute(f"CREATE VIEW nodes AS FROM {_read_json(path, of_rows(NodeRow))}")
    del _without_nodes[connection]
    return connection.sql(sql)


def _read_json(path: Path, columns: dict[str, str]) -> str:
    types = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in columns.items())
    return f"""read_json(
        {literal(path)}, columns = {{{types}}}, format = 'newline_delimited',
        maximum_object_size = {MAX_LINE_BYTES}, hive_partitioning = false, ignore_errors = true
    )"""


def _open(**config: str | bool) -> Connection:
    """To Slurm, a job with 0 memory has all of the node's.

    DuckDB would take that as a limit of 0 bytes.
    """
    if any(
        re.fullmatch(r"\s*0+\D*", os.environ.get(name, ""))
        for name in ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU")
    ):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        config["memory_limit"] = f"{memory * 4 // 5}B"  # DuckDB's usual share
    return duckdb.connect(config={**_OFFLINE, **config})


def _connect(run: Run, folder: Path, writable: Path | None, whole_rows: bool) -> Connection:
    columns = _write_events(run, events := folder / "events.jsonl.zst", whole_rows)
    connection = _open(temp_directory=str(folder / "spill"))
    folders = ", ".join(literal(each) for each in (folder, writable) if each)
    connection.execute(f"""
        SET enable_progress_bar = false;
        SET allowed_directories = [{folders}];
        SET enable_external_access = false;
        SET lock_configuration = true;
        CREATE VIEW events AS FROM {_read_json(events, columns.types())}
    """)
    _without_nodes[connection] = run, folder
    return connection


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except duckdb.PermissionException:
        raise GraphlogError(
            "a query can read only the log: no other file, extension or address"
        ) from None
    except duckdb.Error as error:  # the message goes on to quote the statement over several lines
        raise GraphlogError(" ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())) from None


def _write_events(run: Run, path: Path, whole_rows: bool) -> Columns:
    """DuckDB's own reader is stricter than ours and does not count what it skips, so it gets a copy
    of the valid lines.
    """
    columns = Columns()
    # A built-in event has a field that we do not know only if a later release wrote it.
    columns.learn(run.events(near_users_events=not whole_rows))
    with open(path, "wb") as file:
        if columns.overflow:
            lines = (msgspec.json.encode(columns.with_extra(e)) + b"\n" for e in run.events())
            file.writelines(map(zstandard.compress, lines))
        else:
            file.writelines(run.packed_lines())
    return columns


@dataclass
class Result:
    """Each value is text, or None for NULL. DuckDB makes the text, so any type can be printed."""

    names: list[str]
    numeric: list[bool]
    rows: Iterator[tuple[str | None, ...]]


@contextmanager
def query(run: Run, sql: str, *, as_json: bool = False) -> Iterator[Result]:
    """Runs one SELECT. Lists and objects come as JSON text; with `as_json`, every value does."""
    sql = re.sub(r";[;\s]*(--[^\n']*\s*)?$", "", sql)  # it becomes a subquery
    whole_rows = _WHOLE_ROWS.search(re.sub(r"count\s*\(\s*\*\s*\)", "", sql.lower()))
    with database(run, whole_rows=bool(whole_rows)) as connection:
        run.progress.show("running the query")
        answer = _bind(connection, sql)
        kinds = [str(kind) for kind in answer.types]
        texts = [
            f"to_json(#{position})::VARCHAR"
            if as_json or _is_nested(kind)
            else f"#{position}::VARCHAR"
            for position, kind in enumerate(kinds, 1)
        ]
        cursor = connection.execute(f"SELECT {', '.join(texts)} FROM ({sql}\n)")
        first = cursor.fetchmany(_BATCH)  # most errors come now, before anything is printed
        run.progress.show("")
        rows = chain(first, chain.from_iterable(iter(lambda: cursor.fetchmany(_BATCH), [])))
        numeric = [
            bool(re.fullmatch(r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)", kind)) for kind in kinds
        ]
        yield Result(answer.columns, numeric, rows)


def _is_nested(kind: str) -> bool:
    return kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))


def require_one_select(sql: str) -> None:
    """Call this before reading the log, which can take long."""
    try:
        sql.encode()
        with _plain_errors(), _open(enable_external_access=False) as connection:
            statements = connection.extract_statements(sql)
    except UnicodeEncodeError:
        raise GraphlogError("the SQL is not valid UTF-8") from None
    # DuckDB splits it.
    is_pivot = re.search(r"\bpivot\b", sql, re.IGNORECASE) and ";" not in sql.rstrip("; \n")
    if not is_pivot and [statement.type for statement in statements] != [
        duckdb.StatementType.SELECT
    ]:
        raise GraphlogError(
            'give one SELECT, such as "SELECT event, count(*) FROM events GROUP BY 1"'
        )
