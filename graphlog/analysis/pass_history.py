"""The part of a node's story that the `passes` artifact adds: its origin, its changes and its
kernels.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.check.rules.passes import (
    describe_aspects,
    describe_pass,
    describe_relative,
    describe_replaced,
)
from graphlog.format.attributions import ASPECTS, module_family
from graphlog.format.events import Event
from graphlog.logs import lineage
from graphlog.logs.model import Node

Line = tuple[str, str]  # a topic and its text
_MAX_LINES = 12


def _named(node: Node) -> str:
    return f"{node.final.get('node', node.name)} in {node.graph.id}"


def _how(node: Node) -> str:
    if creation := lineage.creation_by_pass(node):
        return (
            f"{'copied' if creation['event'] == 'node.copied' else 'made'} by "
            f"{describe_pass(creation)}"
        )
    grad_fn = node.traced.get("grad_fn") if "role" in node.traced else None
    return f"traced for {grad_fn}" if grad_fn else "traced"


def past(node: Node) -> Iterator[Line]:
    chain = lineage.ancestors(node)
    for each in chain:
        yield (
            "comes from",
            f"{_named(each)} = {each.traced.get('target')}, {_how(each)}: "
            f"{wording.place(each.traced)}",
        )


def changes(node: Node) -> Iterator[Line]:
    for event in node.changes:
        name = event["event"]
        if name == "node.lowered":
            continue
        by = describe_pass(event)
        if name == "node.added":
            yield "made", f"by {by}" + (f", in {event['made_by']}" if "made_by" in event else "")
        elif name == "node.copied":
            yield "copied", f"by {by}, from {event['from_node']} in {event['from_graph']}"
        elif name == "node.merged":
            yield "merged", f"by {by} into {describe_relative(event['into'])}"
        elif name == "node.erased":
            yield _erased(event, by)
        elif name == "meta.changed":
            yield from _changed(event, by)
        if "replaced" in event:
            yield "replaces", describe_replaced(event)
        if "lost" in event:
            yield "dropped", f"its {describe_aspects(event['lost'], 'and')}, by {by}"


def _erased(event: Event, by: str) -> Line:
    if "into" not in event:
        return "erased", f"by {by}"
    into = event["into"]
    verb = "fused into" if event["reason"] == "fused" else "replaced with"
    return "erased", f"by {by}, and {verb} {into.get('node')} = {into.get('target')}"


def _changed(event: Event, by: str) -> Iterator[Line]:
    if "old_name" in event:
        yield "renamed", f"from {event['old_name']} to {event['node']}, by {by}"
    if "old_target" in event:
        yield "changed", f"from {event['old_target']} to {event['target']}, by {by}"
    if any(field in ASPECTS for field in event["fields"]):
        yield "changed", f"from {wording.place(event['before'])} to {wording.place(event)}, by {by}"


def future(node: Node) -> Iterator[Line]:
    successors = node.graph.compile.successors
    later = [
        each
        for each in lineage.descendants(node)
        if each.changes or each.graph.root or each in successors
    ]
    for each in later[:_MAX_LINES]:
        last = each.final
        outcome = {"node.erased": "erased", "node.merged": "merged"}.get(last["event"])
        then = f"; {outcome} by {last['pass']}" if outcome else ""
        yield "becomes", f"{_named(each)} = {last.get('target')}, {_how(each)}{then}"
    if later[_MAX_LINES:]:
        yield "becomes", "and more nodes"
    if kernels := {
        f"{kernel} ({each.graph.id})": None
        for each in (node, *later)
        for kernel in lineage.kernels(each)
    }:
        yield "kernel", wording.some(list(kernels))


def describe_kernel(nodes: list[Node]) -> Iterator[str]:
    """Where the nodes of a kernel come from, the largest share first.

    Numbered layers are counted together.
    """
    places = Counter(
        wording.place({**n.final, "module": module_family(n.final.get("module", ""))})
        for n in nodes
    )
    yield f"In {nodes[0].graph.id} the kernel holds {wording.plural(len(nodes), 'node')}:"
    yield from (f"  {count:>4}  {place}" for place, count in places.most_common(_MAX_LINES))
    if len(places) > _MAX_LINES:
        yield f"  and nodes of {wording.plural(len(places) - _MAX_LINES, 'more place')}"
