"""Gives each line the id of the span that holds it, so that the log and the trace are one record.

`X.started` opens a span and `X.finished` closes it. Events about nodes go to groups under the open span: one
group per run of consecutive nodes of a module, each small enough for any backend to keep whole.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from collections.abc import Iterable

from graphlog.events import Event

MAX_EVENTS = 128


class _Ids:
    """Span ids that never draw on `random`, whose stream belongs to the user."""

    def __init__(self) -> None:
        self.reseed()

    def reseed(self) -> None:
        self._numbers = itertools.count(int.from_bytes(os.urandom(8), "big") >> 1 | 1)

    def take(self) -> str:
        return f"{next(self._numbers):016x}"


ids = _Ids()


def trace_id_of(run: str) -> str:
    return hashlib.sha256(run.encode()).hexdigest()[:32]


class Span:
    __slots__ = ("cursors", "parent")

    def __init__(self, parent: Span | None) -> None:
        self.parent = parent
        self.cursors: dict[Placer, _Cursor] = {}


class _Open(threading.local):
    span: Span | None = None


current = _Open()


class _Cursor:
    """Where one recording's next event under a span goes."""

    __slots__ = ("group", "group_room", "module", "room", "span_id")

    def __init__(self) -> None:
        self.span_id = ids.take()
        self.room = MAX_EVENTS - 3  # its start, its end, and a note that the log was capped
        self.module: str | None = None
        self.group = ""
        self.group_room = 0


class Placer:
    """Places one recording's events. A span that it did not see open is stood in for by its parent."""

    def __init__(self) -> None:
        self._root = _Cursor()
        self.root_id = self._root.span_id

    def _cursor(self, span: Span | None) -> _Cursor:
        while span is not None:
            if cursor := span.cursors.get(self):
                return cursor
            span = span.parent
        return self._root

    def open(self, line: Event, span: Span) -> None:
        cursor = span.cursors[self] = _Cursor()
        line["span_id"] = cursor.span_id
        line["parent_span_id"] = self._cursor(span.parent).span_id

    def close(self, line: Event, span: Span) -> None:
        if cursor := span.cursors.get(self):
            line["span_id"] = cursor.span_id
            cursor.room = cursor.group_room = 0  # the span may be sent now, so what comes later needs a new group
        else:
            self.place([line], span)

    def place(self, lines: Iterable[Event], span: Span | None) -> None:
        cursor = (span and span.cursors.get(self)) or self._cursor(span)
        for line in lines:
            if "node" in line:
                module = line.get("module", "")
            elif cursor.room:
                cursor.room -= 1
                line["span_id"] = cursor.span_id
                continue
            else:
                module = cursor.module or ""
            if module != cursor.module or not cursor.group_room:
                cursor.module, cursor.group, cursor.group_room = module, ids.take(), MAX_EVENTS
            cursor.group_room -= 1
            line["span_id"] = cursor.group
            line["parent_span_id"] = cursor.span_id
