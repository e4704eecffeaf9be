"""What the page shows of one node, and the words by which a search finds it."""

from __future__ import annotations

from graphlog.analysis.check.findings import Finding
from graphlog.format.attributions import Located
from graphlog.logs import lineage
from graphlog.logs.model import Node


def names(node: Node) -> list[str]:
    """Every name that it has had. The one that it ends up with comes first."""
    first = [node.created["node"]] if node.created else []
    return list(
        dict.fromkeys([*(event["node"] for event in reversed(node.changes)), node.name, *first])
    )


def is_erased(node: Node) -> bool:
    return bool(node.changes) and node.final["event"] in ("node.erased", "node.merged")


def true_owner(node: Node) -> Located | None:
    """None where it is unknown, and for forward code that has its own attribution."""
    if node.graph.purpose == "joint" and not node.graph.root:
        return None  # the log ends before the copy step, which gives a backward node its labels
    if "role" in node.traced or "owner" in node.traced:
        return node.owner
    if not node.changes:
        return None
    owner = node.owner
    return (
        owner
        if owner and any(node.final.get(key) != value for key, value in owner.items())
        else None
    )


def home(node: Node, owner: Located | None, finding: Finding | None) -> Located:
    """The module and line under which it is folded and found, even if it has lost them.

    A node that replaced several others has no single owner, so it goes with the first of them that
    has a module.
    """
    if finding is None:
        return owner or node.final
    replaced = [
        other for event in (*node.others, *node.changes) for other in event.get("replaced", ())
    ]
    places: list[Located] = [owner or {}, node.final, *replaced]
    with_module = (
        owner
        if owner and not replaced
        else next((place for place in places if "module" in place), {})
    )
    with_line = next((place for place in (finding, *places) if "file" in place), {})
    module = {key: with_module[key] for key in ("module", "module_class") if key in with_module}
    return module | {key: with_line[key] for key in ("file", "line") if key in with_line}


def search_words(node: Node) -> str:
    """Its earlier names, its autograd node, and the passes and kernels that it or its descendants
    went through.
    """
    words = [*names(node)[1:], node.traced.get("grad_fn", "")]
    if node.graph.compile.has_passes:
        for each in (node, *lineage.descendants(node)):
            words += lineage.kernels(each)
            words += [
                word
                for event in each.changes
                for word in (event.get("pass", ""), event.get("pass_function", ""))
            ]
    return " ".join(filter(None, dict.fromkeys(words)))
