"""Settings from arguments, variables and a TOML file, in that order of precedence."""

from __future__ import annotations

import json
import os
import re
import stat
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from graphlog.runtime import signals
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.sizes import parse_size
from graphlog.runtime.stderr import did_you_mean

MAX_FILE_BYTES = 64 * 1024
MAX_NESTING = 32
_YES, _NO = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | int):
        raise ValueError("expected text")
    if "\0" in (text := str(value).strip()):
        raise ValueError("it holds a NUL character")
    return text


def _words(value: object) -> tuple[str, ...]:
    parts = value if isinstance(value, list | tuple | set | frozenset | range) else [value]
    return tuple(
        dict.fromkeys(word for part in parts for word in re.findall(r"[^,\s]+", _text(part)))
    )


def _names(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(word.lower() for word in _words(value)))


def _artifacts(value: object) -> tuple[str, ...]:
    return tuple("1" if word in _YES else word for word in _names(value) if word not in _NO)


def _flag(value: object) -> bool:
    if (word := _text(value).lower()) not in _YES + _NO:
        raise ValueError("expected 1 or 0")
    return word in _YES


def _ranks(value: object) -> tuple[tuple[int, int], ...]:
    words = _names(
        re.sub(r"\s*-\s*", "-", value) if isinstance(value, str) and len(value) < 4096 else value
    )
    spans = []
    for word in () if words == ("all",) else words:
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("expected ranks such as 0 or 0,4-7")
        spans.append((int(match[1]), int(match[2] or match[1])))
    return tuple(spans)


def _size(value: object) -> int:
    try:
        return parse_size(_text(value))
    except GraphlogError:
        raise ValueError("expected a size such as 500MB, or 0 for no cap") from None


def _folder(value: object) -> str:
    if not (text := _text(value)):
        raise ValueError("expected a folder")
    return os.path.expanduser(text)


def _run_name(value: object) -> str:
    if (
        not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", text := _text(value))
        or text == "latest"
    ):
        raise ValueError("expected up to 100 letters, digits, '_', '.' or '-', and not 'latest'")
    return text


def _otel_level(value: object) -> str:
    if (word := _text(value).lower()) not in ("full", "summary"):
        raise ValueError("expected full or summary")
    return word


def _setting(default: object, parse: Callable[[object], object]) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """A field's name is its argument and its TOML key; `variable` gives its environment
    variable.
    """

    artifacts: tuple[str, ...] = _setting((), _artifacts)
    export: tuple[str, ...] = _setting(("json",), _names)
    dir: str = _setting("graphlog-runs", _folder)
    run: str = _setting("", _run_name)
    ranks: tuple[tuple[int, int], ...] = _setting((), _ranks)
    events: tuple[str, ...] = _setting((), _words)
    modules: tuple[str, ...] = _setting((), _words)
    max_size: int = _setting(2 * 2**30, _size)
    otel_level: str = _setting("full", _otel_level)
    repair: bool = _setting(False, _flag)
    fresh: bool = _setting(False, _flag)
    # An OpenTelemetry SpanExporter. It is an object, so only an argument can give it.
    span_exporter: Any = None

    def for_the_log(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in _PARSERS}

    def records_rank(self, rank: int) -> bool:
        return not self.ranks or any(first <= rank <= last for first, last in self.ranks)


_PARSERS: dict[str, Callable[[object], Any]] = {
    f.name: f.metadata["parse"] for f in fields(Settings) if f.metadata
}


def is_debugging() -> bool:
    """Whether GRAPHLOG_DEBUG asks that a probe's fault be raised, for graphlog's developers."""
    return os.environ.get("GRAPHLOG_DEBUG", "").strip().lower() in _YES


def variable(name: str) -> str:
    return "GRAPHLOG" if name == "artifacts" else f"GRAPHLOG_{name.upper()}"


def load(arguments: Mapping[str, object], environ: Mapping[str, str]) -> tuple[Settings, list[str]]:
    """Returns the settings, and a message for each one that could not be used.

    Never raises on bad input.
    """
    problems: list[str] = []
    given: list[tuple[str, str, object]] = []  # name, where it was set, value; later ones win
    arguments = dict(arguments)
    span_exporter = arguments.pop("span_exporter", None)
    if path := arguments.pop("config", None) or environ.get("GRAPHLOG_CONFIG", "").strip():
        try:
            table = _read_toml(_folder(path))
            given += [
                (key.strip().lower().replace("-", "_"), f"{key} in {path}", v)
                for key, v in table.items()
            ]
        except (OSError, ValueError) as error:
            signals.reraise_if_interrupt(error)
            problems.append(
                f"settings file {path} is ignored: {getattr(error, 'strerror', None) or error}"
            )
    for name in _PARSERS:
        value = environ.get(variable(name))
        if value is not None and (value.strip() or name == "artifacts"):
            given.append((name, variable(name), value))
    given += [(name, name, value) for name, value in arguments.items() if value is not None]

    values = {}
    for name, where, raw in given:
        if name not in _PARSERS:
            problems.append(f"unknown setting {where} is ignored.{did_you_mean(name, _PARSERS)}")
            continue
        try:
            values[name] = _PARSERS[name](raw)
        except ValueError as error:
            problems.append(f"{where} is ignored: {error}, got {raw!r:.80}")
    # graphlog advises both as remedies. If they recorded nothing, the next command would answer
    # from the run before.
    if values.get("repair") or values.get("fresh"):
        asked = next((raw for name, _, raw in reversed(given) if name == "artifacts"), "")
        if values.get("artifacts") == ("help",) or not str(asked).strip():
            values["artifacts"] = (*values.get("artifacts", ()), "1")
    if span_exporter is not None:
        values |= {
            "span_exporter": span_exporter,
            "export": _names([*values.get("export", Settings.export), "otel"]),
        }
    return Settings(**values), problems


def read_text(path: str, limit: int) -> str:
    """A small text file as editors save it: UTF-8 or UTF-16, with or without a BOM."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe could block for ever
        raise ValueError("it is not a regular file")
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"it is larger than {limit // 1024} KiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()}") from None
    return re.sub(r"\r\n?", "\n", text)


def _read_toml(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = read_text(path, MAX_FILE_BYTES)
    too_deep = ValueError(f"it nests deeper than {MAX_NESTING} levels")
    # A long dotted key takes quadratic time.
    if re.search(rf"(?m)^[^=#\n.]*(?:\.[^=#\n.]*){{{MAX_NESTING}}}", text):
        raise too_deep
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    # The settings may stand at the top, under [graphlog], or under [tool.graphlog] in a
    # pyproject.toml.
    for holder in (table.get("tool"), table):
        if isinstance(holder, dict) and isinstance(holder.get("graphlog"), dict):
            return dict(holder["graphlog"])
    return table
