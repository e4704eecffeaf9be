"""The partitioner's common subexpression elimination, which copies a graph and leaves the duplicates out."""

from __future__ import annotations

from typing import Any

import torch

from graphlog.probes.passes import scopes, shadows
from graphlog.probes.passes.scopes import Scope
from graphlog.probes.patching import Patch


def _start(fx_g: Any, *args: object, **kwargs: object) -> Scope | None:
    if not scopes.thread.open:
        return None
    outer = scopes.thread.open[-1]
    return Scope(f"{outer.name}.fx_graph_cse", outer.stage).enter([fx_g])


def _arguments(node: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def _finish(scope: Scope, result: Any) -> None:
    """A node without a copy was merged into whatever the copy of its user reads in its place."""
    graph = scope.holders[0]
    old, new = shadows.of_graph(graph), shadows.of_graph(result)
    copies = {birth.copy_of: node for node in result.nodes if (birth := new.birth(node)) and birth.copy_of}
    became = {node: copies[record] for node in graph.nodes if (record := old.record(node)) in copies and record}
    became.update(zip(graph.find_nodes(op="output"), result.find_nodes(op="output"), strict=False))
    events = []
    for node in reversed(graph.nodes):
        if node in became or not (record := old.record(node)):
            continue
        user = next((user for user in node.users if user in became), None)
        heir = None if user is None else dict(zip(_arguments(user), _arguments(became[user]), strict=True))[node]
        if heir is not None and (survivor := shadows.in_log(heir)):
            became[node] = heir
            events.append(old.event("node.merged", record, scope.context) | {"into": survivor.relative()})
        else:
            events.append(old.event("node.erased", record, scope.context) | {"reason": "removed"})
    scope.emit(events[::-1])


def _end(scope: Scope, result: Any) -> None:
    try:
        _finish(scope, result)
    finally:
        scope.leave()


PATCHES = (
    Patch("torch._functorch.compile_utils", "fx_graph_cse", _start, _end, lambda scope, error: scope.leave((), error),
          imported=True),
)  # fmt: skip
