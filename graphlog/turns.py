"""A biased lock. Nearly always one thread writes line after line, and taking a real lock for each would show."""

from __future__ import annotations

from threading import get_ident
from time import monotonic, sleep
from typing import Generic, TypeVar

_Right = TypeVar("_Right")


class Turn(Generic[_Right]):
    """Lets the thread that made it use `right` without the real lock, until a holder of that lock ends the turn.

    The thread sets `in_use` before it reads `right`, and `end` clears `right` before it reads `in_use`. So at
    least one of them sees the other.
    """

    __slots__ = ("in_use", "right", "thread")

    def __init__(self, right: _Right | None) -> None:
        self.thread, self.right, self.in_use = get_ident(), right, False

    def end(self, seconds: float) -> bool:
        """False if another thread is still using it after `seconds`."""
        self.right = None
        deadline = monotonic() + seconds
        while self.in_use and self.thread != get_ident():
            if monotonic() > deadline:
                return False
            sleep(0.0001)
        return True
