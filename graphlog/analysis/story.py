"""The story of one node, as `why` prints it and the report shows it."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import lineage, wording
from graphlog.analysis.check import Check
from graphlog.analysis.lineage import Line
from graphlog.analysis.model import Node, Unit
from graphlog.analysis.rules.attribution import describe_donor, describe_leak
from graphlog.events import Event, verdict_of

_SOURCES = {
    "counter": "from autograd's counter: the number of the last autograd node made",
    "grad_fn": "from the autograd node that PyTorch's hooks had entered",
    "preserved": "preserved from the node that was being retraced",
    "replay_node": "from the replay node",
}
_SKIPS = {
    "no_seq_nr": "skipped: it has no seq_nr",
    "gradient_accumulation": "skipped: it is tagged as gradient accumulation",
    "no_forward_match": "skipped (no_forward_match): no forward node has this seq_nr",
}
_ROLES = {
    "accumulation": "had finished: this is the engine adding up gradients",
    "recompute": "was running, and had forward code run again",
    "inner_backward": "was running, in a gradient that the forward itself asks for",
}


def heading(node: Node) -> str:
    graph = node.graph
    where = [f"graph {graph.id}", graph.path and f"subgraph {graph.path}"]
    where.append(f"compile {graph.compile_id}" if graph.compile_id else "")
    return f"{node.name} = {node.now.get('target', '?')}  ({', '.join(filter(None, where))})"


def story(unit: Unit, node: Node) -> list[Line]:
    if not unit.follows_passes:
        return [*_making(unit, node), *_copying(unit, node), *_outcome(unit, node)]
    past = list(lineage.past(unit, node))
    traced = [*_making(unit, node), *_copying(unit, node)] if node.made or node.verdict or node.others else []
    traced = [line for line in traced if not (past and line[0] == "traced from")]
    return [*traced, *lineage.changes(node), *past, *lineage.future(unit, node), *_outcome(unit, node)]


def _making(unit: Unit, node: Node) -> Iterator[Line]:
    made, now = node.made or {}, node.now
    if renamed := node.other("node.renamed"):
        use = f"reuse {renamed['reuse']}" if renamed["reuse"] else "first use"
        yield "renamed", f"it was {renamed['old_name']} in AOT backward {renamed['aot_id']} ({use})"
    elif "seq_nr" in now:
        yield "seq_nr", f"{now['seq_nr']}, {_SOURCES.get(made.get('source', ''), 'from a source that is unknown')}"
    else:
        yield "seq_nr", "none: it was traced outside preserve_node_meta"
    if grad_fn := now.get("grad_fn") or made.get("grad_fn"):
        number = now.get("grad_fn_seq_nr", made.get("grad_fn_seq_nr"))
        name = grad_fn if number is None else f"{grad_fn} (number {number})"
        yield "autograd", f"{name} {_ROLES.get(now.get('role', ''), 'was running')}"
    if "origin_node" in made:
        yield "traced from", f"{made['origin_node']} in {made.get('origin_graph')}"
    if replay := node.other("meta.copied"):
        taken = ", ".join(replay["fields"]) or "nothing"
        yield "regenerated", f"by functionalization; took {taken} from {replay.get('from_node')}"
        yield from _overwritten(replay)
    if node.other("gradient_acc.tagged"):
        yield "tagged", "as gradient accumulation"
    if leak := node.other("state.leaked"):
        what = wording.labels(leak.get("leaked")) or leak["what"]
        yield "leaked", f"{what} was set by the thread {leak.get('thread')!r}"
    for leak in node.graph.leaks:
        yield "leaked", describe_leak(leak["what"], leak.get("left_by"))


def _overwritten(copy: Event) -> Iterator[Line]:
    for field, old in copy["overwritten"].items():
        if field == "custom" and isinstance(old, dict):
            new = wording.labels({key: value for key, value in copy.get("custom", {}).items() if key in old})
            if lost := wording.labels(old):
                yield "overwritten", f"{lost} became {new or 'nothing'}"
        else:
            yield "overwritten", f"{field} would have been {old}"


def _candidate(other: Node, node: Node) -> str:
    graph = f" in {other.graph.path or other.graph.id}" if other.graph is not node.graph else ""
    dead = ", dead" if other.now.get("dead") else ""
    return f"{other.name}{graph} ({wording.place(other.made or other.now)}{dead})"


def _copying(unit: Unit, node: Node) -> Iterator[Line]:
    copy = node.verdict
    if copy is None:
        if "role" in node.now and node.graph.root:
            yield "copy step", "none ran on this graph"
        return
    verdict, other = verdict_of(copy), unit.from_node(copy)
    if verdict == "copied":
        donor = f"{describe_donor(other)} ({wording.place(other.now)})" if other else copy.get("from_node", "unknown")
        yield "donor", donor
        yield "copied", ", ".join(copy["fields"])
        yield from _overwritten(copy)
    elif verdict == "indexed":
        takers = [taker.name for taker in unit.takers.get(node, ())]
        yield "copy step", f"the donor for its number; copied to {wording.some(takers) or 'no node'}"
    elif verdict == "duplicate_seq_nr":
        winner = describe_donor(other) if other else copy.get("from_node")
        yield "copy step", f"taken for a forward node; {winner} came first with this number"
    else:
        yield "copy step", _SKIPS.get(verdict or "", "nothing was copied, for a reason that is unknown")
    if verdict in ("copied", "indexed") and "seq_nr" in copy and node.graph.root:
        losers = [n for n in unit.with_number(node.graph.root, copy["seq_nr"]) if n is not other and n is not node]
        for loser in losers[:8]:
            yield "lost", _candidate(loser, node)
        if losers[8:]:
            yield "lost", f"and {len(losers) - 8:,} more"


def _outcome(unit: Unit, node: Node) -> Iterator[Line]:
    now = node.now
    if now["event"] == "meta.repaired":
        yield "repaired", f"{', '.join(now['fields'])}; it had {wording.attribution(now['before'])}"
    last = now if node.last["event"] == "node.erased" else node.last
    yield "has", wording.place(last) + (", and is dead" if (node.verdict or {}).get("dead") else "")
    if "written" in now:
        yield "written", f"{wording.labels(now['written'])} in the backward code"
    owner = now.get("owner")
    if owner is not None:
        yield "true owner", wording.place(owner)
    elif "role" in now:
        yield "true owner", "none, by design" if now["role"] == "accumulation" else "unknown"
    places = [owner or now, *(each.now for each in lineage.ancestors(unit, node) if node.changes)]
    where = next((place for place in places if place.get("file") and not place["file"].startswith("<")), places[0])
    if text := unit.sources.get((where.get("file", ""), where.get("line", 0))):
        yield "code", text
    if found := Check().of_node(unit, node):
        yield found["severity"], f"[{found['rule']}] {found['message']}"
