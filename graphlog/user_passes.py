"""`watch_pass`, which records a user's own graph pass.

While `passes` is off, it imports no probe.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from graphlog.recording import dispatcher

P = ParamSpec("P")
R = TypeVar("R")


def _start(name: str, arguments: tuple[object, ...]) -> Any:
    table = sys.modules.get("graphlog.probes.table")
    return (
        table.start_users_pass(name, arguments)
        if table and "passes" in dispatcher.enabled
        else None
    )


class Watch:
    def __init__(self, name: str, graphs: tuple[object, ...]) -> None:
        self._name, self._graphs = name, graphs
        self._ends: list[Any] = []

    def __enter__(self) -> None:
        self._ends.append(_start(self._name, self._graphs))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if end := self._ends.pop():
            end(None, error)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def watched(*args: P.args, **kwargs: P.kwargs) -> R:
            if not (end := _start(self._name, (*self._graphs, *args, *kwargs.values()))):
                return function(*args, **kwargs)
            try:
                result = function(*args, **kwargs)
            except BaseException as error:
                end(None, error)
                raise
            end(result, None)
            return result

        return watched


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__qualname__"):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]


def _is_graph(value: object) -> bool:
    """Judged by the class name, since torch may not be imported."""
    return any(
        base.__name__ in ("Graph", "GraphModule", "ExportedProgram") for base in type(value).__mro__
    )


@overload
def watch_pass(name: str, /, *graphs: object) -> Watch: ...
@overload
def watch_pass(function: Callable[P, R], /) -> Callable[P, R]: ...
def watch_pass(name: Any, /, *graphs: object) -> Any:
    """Records what a pass of your own does to FX graphs, while the `passes` artifact is on.

    `with watch_pass("name", gm):` watches the graphs given, and those traced in the block.
    `@watch_pass` or `@watch_pass("name")` watches those among a function's arguments and in its
    result. A graph is a `Graph`, a `GraphModule` or an `ExportedProgram`.
    """
    if callable(name) and not graphs and not _is_graph(name):
        if isinstance(name, type):
            raise TypeError(f"watch_pass decorates a function: put it on {name.__name__}.__call__")
        return Watch(_name_of(name), ())(name)
    if not isinstance(name, str):
        raise TypeError(f"watch_pass takes the name of the pass first, not {type(name).__name__}")
    for graph in graphs:
        if not _is_graph(graph):
            raise TypeError(
                "watch_pass watches a Graph, GraphModule or ExportedProgram, not "
                f"{type(graph).__name__}"
            )
    return Watch(name, graphs)
