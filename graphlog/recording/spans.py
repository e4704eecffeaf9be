"""Gives each event the id of the span that holds it, so that the log and the OpenTelemetry trace
are one record.

`X.started` opens a span and `X.finished` closes it. Events about nodes go into child spans, called
groups: one for each series of consecutive nodes of a module, and each small enough for any backend
to keep all its events.
"""

from __future__ import annotations

import itertools
import os
import threading

from graphlog.format.events import Event
from graphlog.format.span_ids import MAX_EVENTS


class Span:
    """A probe's handle on a span. Each recording gives it an id of its own."""

    def __init__(self, parent: Span | None) -> None:
        self.parent = parent
        self.opened_in: dict[SpanIds, _OpenedSpan] = {}


class _Current(threading.local):
    span: Span | None = None


current = _Current()


class _OpenedSpan:
    """A span as one recording knows it, with the group that is being filled."""

    def __init__(self, ids: Event) -> None:
        self.ids = ids
        # Keeps room for its start, its end, and a note that the log was capped.
        self.room = MAX_EVENTS - 3
        self.group_ids: Event = {}
        self.group_module: str | None = None
        self.group_room = 0


class SpanIds:
    """Hands out the ids for one recording.

    If it began after a span was opened, that span's parent is used.
    """

    def __init__(self, trace_id: str) -> None:
        self._trace_id = trace_id
        # Sixteen hex digits. They do not come from `random`, whose stream belongs to the user.
        self._numbers = itertools.count(int.from_bytes(os.urandom(8), "big") >> 1 | 1 << 60)
        self._run = _OpenedSpan(self._new_ids())

    def _new_ids(self) -> Event:
        return {"trace_id": self._trace_id, "span_id": f"{next(self._numbers):x}"}

    def _nearest(self, span: Span | None) -> _OpenedSpan:
        while span is not None:
            if opened := span.opened_in.get(self):
                return opened
            span = span.parent
        return self._run

    def within(self, span: Span | None, event: Event) -> Event:
        """The ids of an event that neither opens nor closes `span`."""
        opened = (span and span.opened_in.get(self)) or self._nearest(span)
        if "node" in event:
            module = event.get("module", "")
        elif opened.room:
            opened.room -= 1
            return opened.ids
        else:
            module = opened.group_module or ""
        if module != opened.group_module or not opened.group_room:
            opened.group_module, opened.group_room = module, MAX_EVENTS
            opened.group_ids = self._new_ids() | {"parent_span_id": opened.ids["span_id"]}
        opened.group_room -= 1
        return opened.group_ids

    def open(self, span: Span | None) -> Event:
        if span is None:
            return self._run.ids
        opened = span.opened_in[self] = _OpenedSpan(self._new_ids())
        return opened.ids | {"parent_span_id": self._nearest(span.parent).ids["span_id"]}

    def close(self, span: Span | None) -> Event:
        if not (opened := span.opened_in.get(self) if span else self._run):
            return self.within(span, {})
        # The span may be sent now, so a later event needs a new group.
        opened.room = opened.group_room = 0
        return opened.ids
