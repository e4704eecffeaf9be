"""Gets inside a `@contextmanager` while its function and its code stay as they are: Dynamo goes by both."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import CellType
from typing import Any

_Manager = contextlib._GeneratorContextManager


def cell_of(manager: Any) -> CellType:
    """Where `manager` keeps the generator function that it calls."""
    while "func" not in manager.__code__.co_freevars or "contextlib" not in manager.__code__.co_filename:
        manager = manager.__wrapped__
    cell: CellType = manager.__closure__[manager.__code__.co_freevars.index("func")]
    return cell


class Unfinished(_Manager[Any]):
    """A manager's class until its constructor has stored the generator function, which this swaps for the real one."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "func":
            object.__setattr__(self, "__class__", _Manager)
            value = value.__wrapped__
        object.__setattr__(self, name, value)


def never_kept(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """A manager that decorates a function calls its generator function anew each time, and Dynamo would trace ours."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if type(manager := sys._getframe(1).f_locals.get("self")) is _Manager:
            manager.__class__ = Unfinished
        return wrapper(*args, **kwargs)

    return call
