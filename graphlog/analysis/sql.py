"""A DuckDB database whose view `events` is a log. It reaches no other file and no network."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb

from graphlog.analysis.files import MAX_LINE_BYTES, LogError
from graphlog.analysis.reader import Log
from graphlog.analysis.staging import stage

_BATCH = 2048
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_WHOLE_ROWS = re.compile(r"\*|\b(describe|summarize|show|columns)\b|^\s*(from|table)\b|\(\s*events\s*\)")


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


@contextmanager
def database(
    log: Log, fields: Collection[str] | None = None, writable: Path | None = None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """`fields` are the declared ones that will be read, if that is known. DuckDB's errors become LogErrors."""
    with tempfile.TemporaryDirectory(prefix="graphlog-") as folder:
        files, columns = stage(log, Path(folder), fields)
        types = ", ".join(f"{literal(name)}: {literal(kind)}" for name, kind in columns.types().items())
        folders = [folder, *([writable] if writable else [])]
        try:
            with duckdb.connect(config={**_OFFLINE, "temp_directory": str(Path(folder, "spill"))}) as connection:
                connection.execute(f"""
                    SET enable_progress_bar = false;
                    SET allowed_directories = [{", ".join(map(literal, folders))}];
                    SET allowed_paths = [{", ".join(literal(_readable(file.resolve())) for file in files)}];
                    SET enable_external_access = false;
                    SET lock_configuration = true;
                    CREATE VIEW events AS FROM read_json(
                        [{", ".join(map(literal, files))}], columns = {{{types}}}, format = 'newline_delimited',
                        maximum_object_size = {MAX_LINE_BYTES}, hive_partitioning = false, ignore_errors = true
                    ) WHERE v IS NOT NULL
                """)
                yield connection
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except duckdb.PermissionException:
            raise LogError("a query can read only the log: no other file, extension or address") from None
        except duckdb.Error as error:
            raise LogError(_message(error)) from None


def _readable(path: Path) -> str:
    return str(path).encode(errors="replace").decode()


def _message(error: duckdb.Error) -> str:
    """Without DuckDB's picture of the statement, which needs several lines."""
    return " ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())


@dataclass
class Result:
    """Each value is text, or None for NULL. DuckDB makes the text, so any type can be printed."""

    names: list[str]
    numeric: list[bool]
    rows: Iterator[tuple[str | None, ...]]


@contextmanager
def query(log: Log, sql: str, *, as_json: bool = False) -> Iterator[Result]:
    """Runs one SELECT. Lists and objects come as JSON text; with `as_json`, every value does."""
    _require_one_select(sql)
    sql = re.sub(r";[;\s]*(--[^\n']*\s*)?$", "", sql)  # it becomes a subquery
    words = re.sub(r"count\s*\(\s*\*\s*\)", "", sql.lower())
    with database(log, None if _WHOLE_ROWS.search(words) else set(re.findall(r"\w+", words))) as connection:
        log.tell("running the query")
        relation = connection.sql(sql)
        kinds = [str(kind) for kind in relation.types]
        texts = [
            f"to_json(#{position})::VARCHAR" if as_json or _is_nested(kind) else f"#{position}::VARCHAR"
            for position, kind in enumerate(kinds, 1)
        ]
        cursor = connection.execute(f"SELECT {', '.join(texts)} FROM ({sql}\n)")
        first = cursor.fetchmany(_BATCH)  # most errors come now, before anything is printed
        log.tell("")

        def rows() -> Iterator[tuple[str | None, ...]]:
            batch = first
            while batch:
                yield from batch
                batch = cursor.fetchmany(_BATCH)

        numeric = [bool(re.fullmatch(r"\w*INT(EGER)?|DOUBLE|FLOAT|DECIMAL\(.*\)", kind)) for kind in kinds]
        yield Result(relation.columns, numeric, rows())


def _is_nested(kind: str) -> bool:
    return kind.endswith("]") or kind.startswith(("STRUCT", "MAP"))


def _require_one_select(sql: str) -> None:
    """Before the log is read, which can take long."""
    try:
        sql.encode()
        with duckdb.connect(config={**_OFFLINE, "enable_external_access": False}) as connection:
            statements = connection.extract_statements(sql)
    except UnicodeEncodeError:
        raise LogError("the SQL is not valid UTF-8") from None
    except duckdb.Error as error:
        raise LogError(_message(error)) from None
    is_pivot = re.search(r"\bpivot\b", sql, re.IGNORECASE) and ";" not in sql.rstrip("; \n")  # DuckDB splits it
    if not is_pivot and [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
        raise LogError('give one SELECT, such as "SELECT event, count(*) FROM events GROUP BY 1"')
