"""A view for people, on stderr: one aligned row per event."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

from structlog.dev import Column, ConsoleRenderer, KeyValueColumnFormatter

from graphlog import RunInfo
from graphlog.format.events import KINDS, Event
from graphlog.runtime.stderr import printable, write_stderr
from graphlog.runtime.terminal import wants_colour

_DIM, _BOLD, _RED, _CYAN, _RESET = "\x1b[2m", "\x1b[1m", "\x1b[31m", "\x1b[36m", "\x1b[0m"
_ENVELOPE = frozenset(
    {"v", "ts", "artifact", "run", "rank", "pid", "trace_id", "span_id", "parent_span_id"}
)
# Left to the JSON log: with these, a row no longer fits a screen.
_DETAIL = frozenset(
    {
        "op",
        "purpose",
        "inputs",
        "inherited",
        "fields",
        "joint",
        "module_class",
        "origin_graph",
        "origin_node",
        "grad_fn_seq_nr",
        "settings",
        "tag",
        "file",
        "line",
    }
)


def _text(value: object) -> str:
    return printable(
        value
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    )


def _short(place: Any) -> dict[str, Any]:
    where = (
        {"at": f"{os.path.basename(place['file'])}:{place.get('line', '?')}"}
        if "file" in place
        else {}
    )
    return {
        key: value for key, value in place.items() if key not in _DETAIL and value not in ("", {})
    } | where


class ConsoleExporter:
    inline = True
    destination = "the console"

    def __init__(self, info: RunInfo) -> None:
        colour = wants_colour(sys.stderr)

        def column(key: str, style: str, width: int = 0, key_style: str | None = None) -> Column:
            style, reset = (style, _RESET) if colour else ("", "")
            key_style = key_style if colour or key_style is None else ""
            return Column(key, KeyValueColumnFormatter(key_style, style, reset, _text, width))

        def renderer(event_style: str) -> ConsoleRenderer:
            columns = [column("ts", _DIM), column("rank", _DIM, 3), column("compile_id", _DIM, 5)]
            columns += [
                column("graph", _DIM, 12),
                column("event", event_style, 19),
                column("node", _CYAN, 20),
            ]
            return ConsoleRenderer(
                columns=[*columns, column("", "", key_style=_DIM)], sort_keys=False
            )

        self._plain, self._alarming = renderer(_BOLD), renderer(_BOLD + _RED)

    def export(self, events: Sequence[Event]) -> None:
        write_stderr("".join(self._row(event) + "\n" for event in events))

    def close(self) -> None:
        """Nothing is buffered."""

    def _row(self, event: Event) -> str:
        row: dict[str, Any] = {
            printable(key): value for key, value in event.items() if key not in _ENVELOPE
        }
        if event["event"] in KINDS:
            row = _short(row) | {
                key: _short(row[key]) for key in ("owner", "before", "after") if key in row
            }
            if event["event"] == "graph.started":
                row["purpose"] = event["purpose"]
        else:  # structlog prints these two raw, below the row
            row = {
                f"{key}_" if key in ("exception", "stack", "exc_info") else key: v
                for key, v in row.items()
            }
        seconds, micros = divmod(event["ts"], 10**6)
        row["ts"] = f"{time.strftime('%H:%M:%S', time.localtime(seconds))}.{micros // 1000:03}"
        row["rank"] = f"r{event['rank']}"
        alarming = (
            "error" in row
            or row.get("reason") == "no_forward_match"
            or row["event"] == "state.leaked"
        )
        renderer = self._alarming if alarming else self._plain
        return renderer(None, "", {"compile_id": "-", "graph": "-", "node": "-", **row})
