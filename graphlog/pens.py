"""A biased lock. Nearly always one thread writes line after line, and taking a real lock for each would show."""

from __future__ import annotations

from threading import get_ident
from time import monotonic, sleep
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphlog.exporting import LineExporter
    from graphlog.spans import Cursor, Span


class Pen:
    """Lets the thread that made it write to `exporter` without the real lock, until a holder of that lock ends it.

    The thread sets `in_use` before it reads `exporter`, and `end` clears `exporter` before it reads `in_use`. So at
    least one of them sees the other. Only a signal handler or a finalizer can log in the middle of such a write, and
    its lines then go before or after this one.
    """

    __slots__ = ("counts", "cursor", "exporter", "head", "in_use", "span", "thread")
    # Once `span` is set, the thread may also write `seq_nr.assigned` under it by itself, from these:
    cursor: Cursor
    counts: dict[str, int]

    def __init__(self, exporter: LineExporter | None) -> None:
        self.thread, self.exporter, self.in_use = get_ident(), exporter, False
        self.span: Span | None = None
        self.head = ""  # what comes between such a line's time and its own fields

    def end(self, seconds: float) -> bool:
        """False if another thread is still using it after `seconds`."""
        self.exporter = None
        deadline = monotonic() + seconds
        while self.in_use and self.thread != get_ident():
            if monotonic() > deadline:
                return False
            sleep(0.0001)
        return True


NO_PEN = Pen(None)
NO_PEN.thread = 0
