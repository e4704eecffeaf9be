"""A node's way through the compile: back to the user's line, and on to its kernel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.model import Node, Unit
from graphlog.analysis.rules.passes import describe_aspects, describe_pass, describe_relative, describe_replaced
from graphlog.attributions import ASPECTS, module_family
from graphlog.events import Event

Line = tuple[str, str]  # a topic, and what there is to say about it
_MAX_STEPS = 12


def _named(node: Node) -> str:
    return f"{node.last.get('node', node.name)} in {node.graph.id}"


def _birth(node: Node) -> Event | None:
    return next((event for event in node.changes if event["event"] in ("node.added", "node.copied")), None)


def _how(node: Node) -> str:
    if birth := _birth(node):
        return f"{'copied' if birth['event'] == 'node.copied' else 'made'} by {describe_pass(birth)}"
    grad_fn = node.now.get("grad_fn") if "role" in node.now else None
    return f"traced for {grad_fn}" if grad_fn else "traced"


def ancestors(unit: Unit, node: Node) -> list[Node]:
    """Nearest first, along the first parent of each."""
    chain = [node]
    while len(chain) <= _MAX_STEPS and (parents := unit.parents(chain[-1])) and parents[0] not in chain:
        chain.append(parents[0])
    return chain[1:]


def past(unit: Unit, node: Node) -> Iterator[Line]:
    chain = ancestors(unit, node)
    for each in chain:
        yield "comes from", f"{_named(each)} = {each.now.get('target')}, {_how(each)}: {wording.place(each.now)}"
    is_sure = chain and "owner" not in node.now and all(len(unit.parents(each)) == 1 for each in (node, *chain[:-1]))
    if is_sure and (owner := next((each.now["owner"] for each in chain if "owner" in each.now), None)) is not None:
        yield "true owner", wording.place(owner)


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
            yield "stands for", describe_replaced(event)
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


def descendants(unit: Unit, node: Node, limit: int = 200) -> list[Node]:
    """The nodes that do its work later on, nearest first."""
    found, queue = {node: None}, [node]
    for each in queue:
        heirs = unit.heirs.get(each, [])
        if into := each.last.get("into"):
            heir = unit.node(into.get("graph"), into.get("node"))
            # A no-op's uses go to its input, which does none of its work.
            is_new = heir is not None and (_birth(heir) or {}).get("pass") == each.last["pass"]
            heirs = [*heirs, heir] if heir and (is_new or each.last["event"] == "node.merged") else heirs
        for heir in heirs:
            if heir not in found and len(found) <= limit:
                found[heir] = None
                queue.append(heir)
    return queue[1:]


def kernels(node: Node) -> list[str]:
    return list(dict.fromkeys(event["kernel"] for event in node.changes if event["event"] == "node.lowered"))


def future(unit: Unit, node: Node) -> Iterator[Line]:
    later = [each for each in descendants(unit, node) if each.changes or each.graph.root or each in unit.heirs]
    for each in later[:_MAX_STEPS]:
        last = each.last
        fate = {"node.erased": "erased", "node.merged": "merged"}.get(last["event"])
        then = f"; {fate} by {last['pass']}" if fate else ""
        yield "becomes", f"{_named(each)} = {last.get('target')}, {_how(each)}{then}"
    if later[_MAX_STEPS:]:
        yield "becomes", "and more nodes"
    held = {f"{kernel} ({each.graph.id})": None for each in (node, *later) for kernel in kernels(each)}
    if held:
        yield "kernel", wording.some(list(held))


def describe_kernel(nodes: list[Node]) -> Iterator[str]:
    """Where the nodes of a kernel come from, the largest share first. Layers that share it read as one."""
    places = Counter(wording.place({**n.last, "module": module_family(n.last.get("module", ""))}) for n in nodes)
    yield f"In {nodes[0].graph.id} the kernel holds {wording.plural(len(nodes), 'node')}:"
    yield from (f"  {count:>4}  {place}" for place, count in places.most_common(_MAX_STEPS))
    if len(places) > _MAX_STEPS:
        yield f"  and nodes of {wording.plural(len(places) - _MAX_STEPS, 'more place')}"
