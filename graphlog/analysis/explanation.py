"""The story of one node, as `why` prints it and the report shows it."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import pass_history, wording
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.rules.attribution import describe_donor, describe_leak
from graphlog.analysis.check.rules.base import is_size_arithmetic
from graphlog.analysis.check.rules.passes import describe_replaced
from graphlog.analysis.pass_history import Line
from graphlog.format.attributions import ASPECTS, COMPUTING
from graphlog.format.events import Event, Place, verdict_of
from graphlog.format.labels import users_labels
from graphlog.logs import lineage
from graphlog.logs.model import Node
from graphlog.logs.owners import place_in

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


def explanation_of(node: Node) -> list[Line]:
    """It opens with the answer, and goes on to how that came about."""
    if not node.graph.compile.has_passes:
        return [*_answer(node), *_tracing(node), *_copy_step(node), *_afterwards(node)]
    past = list(pass_history.past(node))
    tracing = (
        [*_tracing(node), *_copy_step(node)]
        if node.created or node.verdict or node.other("node.renamed")
        else []
    )
    tracing = [line for line in tracing if not (past and line[0] == "traced from")]
    return [
        *_answer(node),
        *tracing,
        *_afterwards(node),
        *pass_history.changes(node),
        *past,
        *pass_history.future(node),
    ]


def _tracing(node: Node) -> Iterator[Line]:
    created, traced = node.created or {}, node.traced
    if renamed := node.other("node.renamed"):
        use = f"reuse {renamed['reuse']}" if renamed["reuse"] else "first use"
        yield "renamed", f"it was {renamed['old_name']} in AOT backward {renamed['aot_id']} ({use})"
    elif node.other("node.inserted"):
        return
    elif "seq_nr" in traced:
        source = _SOURCES.get(created.get("source", ""), "from a source that is unknown")
        yield "seq_nr", f"{traced['seq_nr']}, {source}"
    else:
        yield "seq_nr", "none: it was traced outside preserve_node_meta"
    if grad_fn := traced.get("grad_fn") or created.get("grad_fn"):
        number = traced.get("grad_fn_seq_nr", created.get("grad_fn_seq_nr"))
        name = grad_fn if number is None else f"{grad_fn} (number {number})"
        yield "autograd", f"{name} {_ROLES.get(traced.get('role', ''), 'was running')}"
    if "origin_node" in created:
        yield "traced from", f"{created['origin_node']} in {created.get('origin_graph')}"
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
            new = wording.labels(
                {key: value for key, value in copy.get("custom", {}).items() if key in old}
            )
            if lost := wording.labels(old):
                yield "overwritten", f"{lost} became {new or 'nothing'}"
        else:
            yield "overwritten", f"{field} would have been {old}"


def _candidate(other: Node, node: Node) -> str:
    graph = f" in {other.graph.path or other.graph.id}" if other.graph is not node.graph else ""
    dead = ", dead" if other.traced.get("dead") else ""
    return f"{other.name}{graph} ({wording.place(other.created or other.traced)}{dead})"


def _copy_step(node: Node) -> Iterator[Line]:
    compile, copy = node.graph.compile, node.verdict
    if copy is None:
        if "role" in node.traced and node.graph.root:
            yield "copy step", "PyTorch ran none on this graph"
        return
    verdict, other = verdict_of(copy), compile.from_node(copy)
    if verdict == "copied":
        donor = other and f"{describe_donor(other)} ({wording.place(other.traced)})"
        yield "donor", donor or copy.get("from_node", "unknown")
        yield "copied", ", ".join(copy["fields"])
        yield from _overwritten(copy)
    elif verdict == "indexed":
        copy_targets = [target.name for target in compile.copy_targets.get(node, ())]
        yield (
            "copy step",
            f"the donor for its number; copied to {wording.some(copy_targets) or 'no node'}",
        )
    elif verdict == "duplicate_seq_nr":
        winner = describe_donor(other) if other else copy.get("from_node")
        yield (
            "copy step",
            f"treated as a forward node; {winner} came first with this number, and is the donor",
        )
    else:
        yield (
            "copy step",
            _SKIPS.get(verdict or "", "nothing was copied, for a reason that is unknown"),
        )
    if verdict in ("copied", "indexed") and "seq_nr" in copy and node.graph.root:
        others = [
            n
            for n in compile.possible_donors(node.graph.root, copy["seq_nr"])
            if n not in (other, node)
        ]
        for candidate in others[:8]:
            yield "same seq_nr", _candidate(candidate, node)
        if others[8:]:
            yield "same seq_nr", f"and {len(others) - 8:,} more"


def _afterwards(node: Node) -> Iterator[Line]:
    """What repair did, and what was found when the graph was read again.

    A watched pass tells its own part.
    """
    watched = {event["event"] for event in node.changes}
    for event in node.others:
        name = event["event"]
        if name == "meta.repaired":
            yield (
                "repaired",
                f"{', '.join(event['fields'])}; it had {wording.attribution(event['before'])}",
            )
        elif name == "node.inserted" and watched.isdisjoint(("node.added", "node.copied")):
            replaced = f", in place of {describe_replaced(event)}" if "replaced" in event else ""
            yield "made", f"by code that edited the graph directly{replaced}"
        elif name == "node.removed" and watched.isdisjoint(("node.erased", "node.merged")):
            yield "erased", "after it was traced"
        elif name == "node.updated" and "meta.changed" not in watched:
            if "old_name" in event:
                yield "renamed", f"from {event['old_name']} to {event['node']}"
            if not ASPECTS.keys().isdisjoint(event["fields"]):
                yield (
                    "changed",
                    f"after the trace, from {wording.place(event['before'])} to "
                    f"{wording.place(event)}",
                )


def _answer(node: Node) -> Iterator[Line]:
    traced, check, source = node.traced, Check(), node.unchanged_source
    found = check.of_node(node) or (check.of_node(source) if source is not node else None)
    # A forward node that still has its own attribution needs no line about its owner.
    is_its_own = node.sources == [node] and not {"role", "owner"} & traced.keys()
    is_its_own &= node.owner == place_in(node.created or traced)
    owner = None if is_its_own else node.owner
    yield from _true_owner(node, owner)
    if found:
        yield found["severity"], f"[{found['rule']}] {found['message']}"
    has = node.has
    lacks = ", and no source line" if "line" in node.final.get("inferred_fields", ()) else ""
    yield "has", wording.place(has) + lacks + (", and is dead" if node.is_dead else "")
    if "written" in traced:
        yield "written", f"{wording.labels(traced['written'])} in the backward code"
    differs = "owner" in traced and users_labels(has.get("custom")) != users_labels(
        traced["owner"].get("custom")
    )
    if differs and (not found or found["severity"] == "note"):
        yield "allowed", _why_allowed(node)
    places = [owner or traced, *(each.traced for each in lineage.ancestors(node) if node.changes)]
    where = next(
        (place for place in places if place.get("file") and not place["file"].startswith("<")),
        places[0],
    )
    if text := node.graph.compile.sources.get((where.get("file", ""), where.get("line", 0))):
        yield "code", text


def _true_owner(node: Node, owner: Place | None) -> Iterator[Line]:
    traced, created = node.traced, node.created or {}
    if owner is not None:
        is_repeated = "role" in traced and node.other("meta.copied")
        yield (
            "true owner",
            wording.place(owner)
            + (", by PyTorch's record of the original view" if is_repeated else ""),
        )
    elif "role" in traced:
        yield "true owner", "none, by design" if traced["role"] == "accumulation" else "unknown"
    elif "inferred_fields" in created:
        yield "traced in", f"{wording.place(created)}, as graphlog saw it"
    elif node.is_tagged_backward and traced.get("op") in COMPUTING:
        yield "true owner", "unknown"


def _why_allowed(node: Node) -> str:
    """The rule by which `check` accepts labels that differ from the owner's."""
    traced = node.traced
    if node.is_dead:
        return "a dead node is not judged, because it never runs"
    if not node.graph.root or node.graph.is_pattern:
        return "this graph is not judged, because PyTorch discarded it or traced it again"
    if traced.get("op") in ("placeholder", "output"):
        return "a graph's inputs and output are not judged"
    if not node.verdict and is_size_arithmetic(traced):
        return (
            "arithmetic on sizes is not judged, because make_fx traces it wherever it is "
            "first needed"
        )
    if (node.verdict or {}).get("in_function"):
        return "an autograd.Function may label its backward through the first op of its forward()"
    if "written" in traced:
        return "a label that the backward code sets itself goes on top of the owner's"
    return (
        "a node may also have labels that were set around the backward call, or by a pass under "
        "keys of its own"
    )
