"""Works out the owner and the phase of a node in any graph. Ask the `Node` for them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING, cast

from graphlog.format.attributions import COMPUTING, Located, is_generated_file
from graphlog.format.events import Owner, Place
from graphlog.logs import lineage

if TYPE_CHECKING:
    from graphlog.logs.model import Graph, Node

FORWARD, BACKWARD, RECOMPUTE = "forward", "backward", "recompute"
_EXPORT_ROOT = "_export_root"  # export wraps the model in this, and takes it off afterwards


def sources_of(node: Node) -> list[Node]:
    sources, seen, queue = [], {node}, [node]
    for each in queue:
        earlier = _made_from(each)
        if earlier is None:
            sources.append(each)
            continue
        if not earlier or None in earlier:
            return []
        for other in filter(None, earlier):
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return sources


def _made_from(node: Node) -> list[Node | None] | None:
    """The nodes whose work this one took over, with None for one that the log lacks.

    None if the node is itself as it was traced.
    """
    compile = node.graph.compile
    if node.graph.is_pattern:
        return []
    if "role" in node.traced:
        return None
    # A regenerated view has the module of the op that happens to use it.
    if replay := node.other("meta.copied"):
        return [compile.from_node(replay)]
    lost = (event for event in node.changes if event["event"] == "meta.lost")
    made = lineage.creation_by_pass(node) or next(lost, None) or node.other("node.inserted") or {}
    if "replaced_count" in made:
        return []
    if "replaced" in made:
        return [compile.node(other.get("graph"), other.get("node")) for other in made["replaced"]]
    if "from_node" in made:
        return [compile.from_node(made)]
    # When a make_fx graph is compiled it is traced again, and only the first trace saw the backward
    # run. A node that a backend inserted has an owner only through the node that it replaced.
    created = node.created or {}
    origin = compile.node(created.get("origin_graph"), created.get("origin_node"))
    if origin and (origin.graph.is_whole_step or not origin.created):
        return [origin]
    if not origin and node.graph.purpose == "inference" and (part := _in_joint_graph(node)):
        return [part]
    return None if node.was_traced else []


def _in_joint_graph(node: Node) -> Node | None:
    """Regional Inductor copies a part of the forward or backward graph, and traces that again. The
    copies keep the names that their nodes had in the joint graph.
    """
    created = node.created or {}
    for graph in reversed(node.graph.compile.graphs.values()):
        found = graph.node(created.get("origin_node", "")) if graph.purpose == "joint" else None
        if found and found.traced.get("line") == created.get("line"):
            return found
    return None


def common_owner(sources: Iterable[Node]) -> Owner | None:
    """What the owners of some traced nodes have in common. None if one of the owners is unknown."""
    owners = [_owner_as_traced(n) for n in sources if n.traced.get("role") != "accumulation"]
    if not owners or None in owners:
        return None
    return cast(Owner, in_common(cast(list[Place], owners))) or None


def _owner_as_traced(node: Node) -> Owner | None:
    traced, compile = node.traced, node.graph.compile
    if "role" in traced or "owner" in traced:
        place = traced.get("owner")
    elif node.is_tagged_backward or compile.is_compiled_autograd:
        return None  # backward code that has only PyTorch's own attribution
    else:
        place = place_in(node.created or traced)
    if not place and traced.get("role") == "backward" and (made := _forward_by_a_pass(node)):
        return common_owner(source for forward in made for source in forward.sources)
    if place is None:
        return None
    owner = cast(Owner, place | _seen_in(node, place))
    if owner.get("module") == _EXPORT_ROOT:
        del owner["module"]
    elif "module" in owner:
        owner["module"] = owner["module"].removeprefix(f"{_EXPORT_ROOT}.")
    # PyTorch gives no module to the operators in the forward of the module that it compiles.
    if compile.module and "module" not in owner and traced.get("op") in COMPUTING:
        owner["module"] = compile.module
    if modules := _in_each_caller(node.graph, owner.get("module", "")):
        shared = in_common([Place(module=module) for module in modules])
        rest = {key: value for key, value in owner.items() if key != "module"}
        return cast(Owner, {**rest, **shared, "modules": modules})
    for paths in compile.module_aliases if "module" in owner else []:
        if modules := _under_each(paths, owner["module"]):
            return owner | {"modules": modules}
    return owner


def _forward_nodes(node: Node) -> list[Node]:
    """Those that have the number of the autograd node in which a backward node was traced."""
    number = node.traced.get("grad_fn_seq_nr", -1)
    return node.graph.compile.possible_donors(node.graph.root or "", number)


def _forward_by_a_pass(node: Node) -> list[Node]:
    """A node that a pass made without metadata has an owner only through what it replaced, which
    was not known when its gradient was traced.
    """
    forward = [each for each in _forward_nodes(node) if each.traced.get("op") in COMPUTING]
    return forward if all(each.sources not in ([], [each]) for each in forward) else []


def _seen_in(node: Node, owner: Place) -> Place:
    """What graphlog saw of the forward op's place, beyond PyTorch's record."""
    compile, forward = node.graph.compile, [node]
    if not compile.has_seen_places:
        return {}
    if "role" in node.traced:
        forward = [
            each for each in _forward_nodes(node) if each.traced.get("line") == owner.get("line")
        ][:1]
    events = (
        each.created or {} for first in forward for each in (first, *lineage.ancestors(first))
    )
    return next((event["seen_in"] for event in events if "seen_in" in event), Place())


def _in_each_caller(graph: Graph, module: str) -> list[str]:
    """One traced body can serve several modules, and has the paths of the first."""
    callers = [(node.owner or {}).get("module", "") for node in graph.callers]
    return _under_each(list(dict.fromkeys(callers)), module)


def _under_each(parents: list[str], module: str) -> list[str]:
    """If `module` lies within one of several `parents`, its path within each of them."""
    inside = [parent for parent in parents if f"{module}.".startswith(f"{parent}.")]
    if len(parents) < 2 or not inside:
        return []
    rest = module.removeprefix(max(inside, key=len))
    return list(dict.fromkeys([module, *((parent + rest).lstrip(".") for parent in parents)]))


def phase_of(node: Node) -> str:
    """What a forward graph runs is forward, even a piece of the backward that the partitioner has
    moved there.
    """
    sources = node.sources
    if node.graph.purpose == "forward":
        return FORWARD
    if sources and all(source.traced.get("role") == "recompute" for source in sources):
        return RECOMPUTE
    if any(source.is_backward for source in sources) or node.graph.compile.is_compiled_autograd:
        return BACKWARD
    if node.graph.purpose == "backward":
        return RECOMPUTE if sources else BACKWARD
    return FORWARD


def place_in(event: Located) -> Place | None:
    """The labels, module and line that an event has.

    A line of the code that FX generates is nobody's.
    """
    is_generated = is_generated_file(event.get("file", ""))
    keys = [key for key in Place.__annotations__ if not (is_generated and key in ("file", "line"))]
    return cast(Place, {key: event[key] for key in keys if key in event}) or None


def in_common(owners: list[Place]) -> Place:
    first, common = owners[0], Place()
    if all(owner == first for owner in owners):
        return first
    levels = zip(*(owner.get("module", "").split(".") for owner in owners), strict=False)
    if module := ".".join(
        names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)
    ):
        common["module"] = module
    if kind := next((o.get("module_class") for o in owners if o.get("module", "") == module), None):
        common["module_class"] = kind
    if "line" in first and all(
        (o.get("file"), o.get("line")) == (first["file"], first["line"]) for o in owners
    ):
        common["file"], common["line"] = first["file"], first["line"]
    labels = first.get("custom", {}).items()
    if shared := {
        k: v
        for k, v in labels
        if all((k, v) in owner.get("custom", {}).items() for owner in owners)
    }:
        common["custom"] = shared
    return common
