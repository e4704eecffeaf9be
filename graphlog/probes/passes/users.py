"""A pass that a user marks with `watch_pass`."""

from __future__ import annotations

from collections.abc import Sequence

from graphlog.probes.passes import scopes
from graphlog.probes.passes.scopes import Scope, graphs_in


def start(name: str, arguments: Sequence[object]) -> Scope:
    return Scope(name, "user").enter(graphs_in(arguments))


def end(scope: Scope, result: object, error: BaseException | None) -> None:
    """Looks at the graphs that the pass was given and those that it returned or, failing that, traced."""
    made = list(graphs_in(result)) or [graph for graph, why in scope.traces if why in ("make_fx", "symbolic_trace")]
    given = scope.holders
    scope.leave([(holder, "rebuilt") for holder in (*given, *made)], error)
    for holder in () if error else made or given:
        scopes.reach("user", holder, scope.name)
