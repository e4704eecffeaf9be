"""Gives each line the id of the span that holds it, so that the log and the trace are one record.

`X.started` opens a span and `X.finished` closes it. Events about nodes go to groups under the open span: one
group per run of consecutive nodes of a module, each small enough for any backend to keep whole.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphlog.encoding import Part

MAX_EVENTS = 128


class _Ids:
    """Span ids that never draw on `random`, whose stream belongs to the user."""

    def __init__(self) -> None:
        self.reseed()

    def reseed(self) -> None:
        self._numbers = itertools.count(int.from_bytes(os.urandom(8), "big") >> 1 | 1 << 60)  # 16 digits

    def take(self) -> str:
        return hex(next(self._numbers))[2:]


ids = _Ids()


def trace_id_of(run: str) -> str:
    return hashlib.sha256(run.encode()).hexdigest()[:32]


class Span:
    __slots__ = ("cursors", "parent")

    def __init__(self, parent: Span | None) -> None:
        self.parent = parent
        self.cursors: dict[Placer, Cursor] = {}


class _Open(threading.local):
    span: Span | None = None


current = _Open()


class Cursor:
    """Where one recording's next line under a span goes."""

    __slots__ = ("group", "group_room", "module", "own", "room", "span_id", "trace")

    def __init__(self, trace: Part) -> None:
        self.trace = trace
        self.span_id = ids.take()
        self.own: Part = f'{trace},"span_id":"{self.span_id}"'
        self.room = MAX_EVENTS - 3  # its start, its end, and a note that the log was capped
        self.module: str | None = None
        self.group: Part = ""
        self.group_room = 0

    def place(self, module: str | None) -> Part:
        """The ids of the next line. `module` is None if it is about no node."""
        if module is None:
            if self.room:
                self.room -= 1
                return self.own
            module = self.module or ""
        if module != self.module or not self.group_room:
            self.module, self.group_room = module, MAX_EVENTS
            self.group = f'{self.trace},"span_id":"{ids.take()}","parent_span_id":"{self.span_id}"'
        self.group_room -= 1
        return self.group


class Placer:
    """Gives one recording's lines their ids. A span that it did not see open is stood in for by its parent."""

    def __init__(self, trace_id: str) -> None:
        self._root = Cursor(f',"trace_id":"{trace_id}"')

    def cursor(self, span: Span | None) -> Cursor:
        while span is not None:
            if cursor := span.cursors.get(self):
                return cursor
            span = span.parent
        return self._root

    def open(self, span: Span | None) -> Part:
        if span is None:
            return self._root.own
        cursor = span.cursors[self] = Cursor(self._root.trace)
        return f'{cursor.own},"parent_span_id":"{self.cursor(span.parent).span_id}"'

    def close(self, span: Span | None) -> Part:
        if not (cursor := span.cursors.get(self) if span else self._root):
            return self.cursor(span).place(None)
        cursor.room = cursor.group_room = 0  # the span may be sent now, so what comes later needs a new group
        return cursor.own
