"""What `why KERNEL` says about the owners of a kernel's calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.profile.schedules import schedules_of
from graphlog.logs import lineage
from graphlog.logs.model import Node

_MAX_CALLS = 12


def calls_of(nodes: list[Node]) -> list[dict[str, Any]]:
    """Each call of the kernel that holds `nodes`, which are of one graph.

    Empty if the log does not have the calls.
    """
    graph, names = nodes[0].graph, {node.name for node in nodes}
    kernels = set.intersection(*(set(lineage.kernels(node)) for node in nodes))
    calls = []
    for schedule in schedules_of(graph.compile):
        for call in schedule.calls if schedule.is_inductor else ():
            own = [share for share in call.shares if share.graph == graph.id]
            if own and (
                call.name in kernels
                if call.is_generated
                else all(share.node in names for share in own)
            ):
                shares = [
                    {
                        "node": s.node,
                        "op": s.op,
                        "phase": s.phase,
                        "owner": s.owner,
                        "instead": s.row,
                    }
                    for s in call.shares
                ]
                calls.append({"kernel": call.name, "graph": graph.id, "nodes": shares})
    return calls


def describe_calls(calls: list[dict[str, Any]]) -> Iterator[str]:
    """The true owners of each call, with the share of its time that `profile` gives them."""
    yield (
        f"{calls[0]['graph']} calls the kernel {wording.plural(len(calls), 'time')}, for "
        "these owners:"
    )
    for number, call in enumerate(calls[:_MAX_CALLS], 1):
        owners = Counter(
            f"{n['phase']:<9}  {n['instead'] or wording.owner(n['owner'])}" for n in call["nodes"]
        )
        for line, (owner, count) in enumerate(owners.most_common()):
            yield (
                f"  {'' if line else f'call {number}':<7}  "
                f"{count / len(call['nodes']):>4.0%}  {owner}"
            )
    if len(calls) > _MAX_CALLS:
        yield f"  and {wording.plural(len(calls) - _MAX_CALLS, 'more call')}; --json lists them"
