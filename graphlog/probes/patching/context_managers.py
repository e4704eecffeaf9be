"""Patches a `@contextmanager` from the inside.

Dynamo recognises one by its function and code, so both must stay.
"""

from __future__ import annotations

import contextlib
import sys
from types import CellType
from typing import Any

from graphlog.probes.patching.guard import Hook, hide_from_dynamo

_Manager = contextlib._GeneratorContextManager


def cell_of(manager: Any) -> CellType:
    """The closure cell in which `manager` keeps the generator function that it calls."""
    while (
        "func" not in manager.__code__.co_freevars
        or "contextlib" not in manager.__code__.co_filename
    ):
        manager = manager.__wrapped__
    cell: CellType = manager.__closure__[manager.__code__.co_freevars.index("func")]
    return cell


class _UnderConstruction(_Manager[Any]):
    """A context manager has this class until its constructor stores the generator function, which
    is unwrapped here.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "func":
            object.__setattr__(self, "__class__", _Manager)
            value = value.__wrapped__
        object.__setattr__(self, name, value)


hide_from_dynamo(_UnderConstruction.__setattr__)


def except_as_decorator(wrapper: Hook) -> Hook:
    """Keeps a context manager from storing `wrapper`.

    One that decorates a function calls the stored generator function at every call, where Dynamo
    would trace our code.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        if type(manager := sys._getframe(1).f_locals.get("self")) is _Manager:
            manager.__class__ = _UnderConstruction
        return wrapper(*args, **kwargs)

    return call
