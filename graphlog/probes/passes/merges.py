"""The partitioner's common subexpression elimination, which copies a graph and leaves the
duplicates out.
"""

from __future__ import annotations

from typing import Any

import torch

from graphlog.probes.passes import runs, snapshots
from graphlog.probes.passes.runs import PassRun
from graphlog.probes.patching.patch import Patch


def _start(fx_g: Any, *args: object, **kwargs: object) -> PassRun | None:
    if not runs.under_way.stack:
        return None
    outer = runs.under_way.stack[-1]
    return PassRun(f"{outer.name}.fx_graph_cse", outer.stage).enter([fx_g])


def _arguments(node: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def _report(run: PassRun, result: Any) -> None:
    """A node that has no copy was merged into the node that the copy of its user reads in its
    place.
    """
    graph = run.roots[0]
    before, after = snapshots.of_graph(graph), snapshots.of_graph(result)
    copies = {
        origin.copy_of: node
        for node in result.nodes
        if (origin := after.origin(node)) and origin.copy_of
    }
    became = {
        node: copies[old] for node in graph.nodes if (old := before.of(node)) and old in copies
    }
    became.update(zip(graph.find_nodes(op="output"), result.find_nodes(op="output"), strict=False))
    events = []
    for node in reversed(graph.nodes):
        if node in became or not (old := before.of(node)):
            continue
        user = next((user for user in node.users if user in became), None)
        equal = (
            None
            if user is None
            else dict(zip(_arguments(user), _arguments(became[user]), strict=True))[node]
        )
        if equal is not None and (survivor := snapshots.as_logged(equal)):
            became[node] = equal
            events.append(
                before.event("node.merged", old, run.context) | {"into": survivor.relative()}
            )
        else:
            events.append(before.event("node.erased", old, run.context) | {"reason": "removed"})
    run.emit(events[::-1])


def _end(run: PassRun, result: Any) -> None:
    try:
        _report(run, result)
    finally:
        run.leave()


PATCHES = (
    Patch(
        "torch._functorch.compile_utils", "fx_graph_cse", _start, _end, PassRun.fail, imported=True
    ),
)
