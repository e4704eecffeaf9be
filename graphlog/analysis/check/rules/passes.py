"""The rules about what passes did to a node's label, module and line.

They need the `passes` artifact.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple, cast

from graphlog.analysis import wording
from graphlog.analysis.check.findings import Finding, Severity
from graphlog.analysis.check.rules.base import RULES, Rule, declare
from graphlog.format.attributions import ASPECTS, Located, aspect, missing, sources_of, swapped
from graphlog.format.events import Event, Place
from graphlog.format.labels import expected_labels, users_labels
from graphlog.logs.model import Node

LOST = declare(
    "lost-in-pass", "warning", "A pass left a node without its label, module or line",
    """A new node has no metadata until the pass that made it copies some. Several of PyTorch's
    passes copy part of it or none, as does the write-back of a mutated input, and export runs a
    no_grad or autocast block as plain code. It is a note when one of PyTorch's passes makes a
    constant or a view that lacks only a module or a line.""",
    """In a pass of your own, copy `meta` from the node that you replace. For one of PyTorch's, act
    on labels before it runs, or place the node with the one that it stands for.""",
)  # fmt: skip
SWAPPED = declare(
    "swapped-in-pass",
    "warning",
    "A pass gave a node another label",
    """The pass wrote over the label, or gave a new node a value that none of the nodes it replaced
    had. Inductor does so when a pattern's replacement is a node that was already there. It is a
    note when one of PyTorch's passes does this to a constant or a view.""",
    "If the pass is meant to relabel, ignore this rule. Otherwise copy `meta` from the node that "
    "is replaced.",
)
MERGED = declare(
    "merged-across-labels",
    "warning",
    "One node now does the work of two with different labels or modules",
    """The partitioner merges equal ops on equal inputs, and Inductor's patterns fuse neighbours.
    Neither looks at labels, and the node that is left has one of them. It is a note when only the
    modules differ, and when one of PyTorch's passes merges constants or views.""",
    """Split by label before the partitioner runs. `torch._functorch.config.cse = False` turns its
    merging off, and `torch._inductor.config.pattern_matcher = False` the fusing.""",
)
WRONG_COPY = declare(
    "wrong-copy", "error", "A pass gave a backward node the wrong label or module",
    """A forward-to-backward copy that goes by `seq_nr` repeats PyTorch's mistakes: without
    setup_stacktrace_preservation_hooks the numbers are flat, and with it several nodes can share
    one.""",
    "Trace under graphlog.repairing(), and call graphlog.repair() on the graph instead.",
)  # fmt: skip

# These ops compute nothing from the model's data, so it matters little where they end up.
_CONSTANT_OR_VIEW = re.compile(
    r"(?:aten|prims)\.(?:scalar_tensor|full|zeros|ones|empty|empty_strided|arange|iota|lift_fresh_copy|sym_size"
    r"|view|_unsafe_view|reshape|expand|permute|t|transpose|squeeze|unsqueeze|slice|select|alias|detach)\."
)
_USERS_STAGES = ("user", "backend", "unknown")
_RETRACE = "To retrace a graph, trace `torch.fx.Interpreter(gm).run` under `preserve_node_meta()`."
_IN_OWN_PASS = {
    LOST.id: "copy `meta` from the node that it replaces",
    SWAPPED.id: "copy `meta` from the node that it replaces, unless it is meant to relabel",
    MERGED.id: "merge only nodes whose labels are equal",
}


class PassProblem(NamedTuple):
    rule: Rule
    severity: Severity
    message: str
    pass_name: str
    owner: Place | None
    event: Event


def describe_pass(event: Event) -> str:
    """`remove_noop_ops (joint_passes)`, or `post_grad_custom_post_pass (running Swap)`."""
    name, stage = event["pass"], event["compile_stage"]
    if name == "unknown":
        return "code outside any watched pass"
    details = [] if stage == "user" or name.startswith(stage) else [stage]
    details += [f"running {event['pass_function']}"] if "pass_function" in event else []
    return f"{name} ({', '.join(details)})" if details else name


def describe_relative(other: Located) -> str:
    return f"{other.get('node', '?')} = {other.get('target', '?')} ({wording.place(other)})"


def describe_replaced(event: Event, limit: int = 3) -> str:
    others = event["replaced"][:limit]
    more = event.get("replaced_count", len(event["replaced"])) - len(others)
    return ", ".join(map(describe_relative, others)) + (f" and {more:,} more" if more > 0 else "")


def describe_aspects(names: Sequence[str], conjunction: str = "or") -> str:
    *first, last = [ASPECTS.get(name, name) for name in names] or ["metadata"]
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def advice(found: Finding) -> str:
    """The rule's remedy, cut down to what applies to the pass that ran."""
    rule, name = found["rule"], found.get("pass")
    if name is None or rule not in _IN_OWN_PASS:
        return RULES[rule].remedy_for(found["graph"])
    if name in ("unknown", "backend"):
        return (
            f"Make the code that changes the graph {_IN_OWN_PASS[rule]}. "
            f"{_RETRACE if rule == LOST.id else ''}"
        ).strip()
    if name == "partitioner.fx_graph_cse":
        return (
            "Split by label before the partitioner runs, or set "
            "`torch._functorch.config.cse = False`."
        )
    if name.endswith("_patterns") and name.startswith(("joint", "post_grad")):
        return (
            "Act on labels before Inductor's patterns run, or set "
            "`torch._inductor.config.pattern_matcher = False`."
        )
    return (
        f"Act on labels before {name} runs. If that pass is your own, make it {_IN_OWN_PASS[rule]}."
    )


def is_users_copy(event: Event) -> bool:
    """Whether a user's pass wrote the label or module of a backward node whose owner is known."""
    wrote = event["event"] == "meta.changed" and not {"custom", "module"}.isdisjoint(
        event["fields"]
    )
    return (
        wrote
        and event["compile_stage"] == "user"
        and event.get("role") == "backward"
        and "owner" in event
    )


def judge(node: Node) -> PassProblem | None:
    """The first problem that lasted.

    One whose node a later pass erased or corrected does not count.
    """
    final = node.final
    if final["event"] in ("node.merged", "node.erased"):
        return _merged(node, final)
    copy = next((event for event in reversed(node.changes) if is_users_copy(event)), None)
    for event in node.changes:
        if problem := (_wrong_copy(event) if event is copy else None) or _lost(event, final):
            return problem
        if copy is None and (problem := _swapped(event, final)):
            return problem
    return None


def _shared(sources: Sequence[Located]) -> Place | None:
    """The labels, module and line that all the sources have in common."""
    first, *rest = sources or [{}]
    place = {
        key: first[key]
        for keys in (("module", "module_class"), ("file", "line"))
        if all(other.get(key) == first.get(key) for other in rest for key in keys)
        for key in keys
        if key in first
    }
    labels = users_labels(first.get("custom")).items()
    if common := {
        key: value
        for key, value in labels
        if all((key, value) in o.get("custom", {}).items() for o in rest)
    }:
        place["custom"] = common
    return cast(Place, place) or None


def _severity(event: Event) -> Severity:
    """No one can act on what PyTorch's own passes do to constants and views."""
    is_users_pass = event["compile_stage"] in _USERS_STAGES or "pass_function" in event
    return "note" if not is_users_pass and _CONSTANT_OR_VIEW.match(event["target"]) else "warning"


def _owner(event: Event) -> Place | None:
    return None if "replaced_count" in event else event.get("owner") or _shared(sources_of(event))


def _lost(event: Event, final: Event) -> PassProblem | None:
    if "lost" not in event:
        return None
    sources = sources_of(event)
    still = missing(final, sources) if sources and "replaced_count" not in event else None
    if not (
        lost := [
            n for n in event["lost"] if (not aspect(final, n) if still is None else n in still)
        ]
    ):
        return None
    name, by, what = event["node"], describe_pass(event), describe_aspects(lost)
    pass_name = next((other["lost_by"] for other in sources if "lost_by" in other), event["pass"])
    if "before" in event:
        message = (
            f"{by} took the {describe_aspects(lost, 'and')} of {name}, which had "
            f"{wording.place(event['before'])}"
        )
    elif not sources:
        message = (
            f"{by} made {name} = {event['target']} with no {what}; what it replaces is unknown"
        )
    else:
        verb = "was traced from" if event["event"] == "meta.lost" else "takes the place of"
        message = (
            f"{by} made {name} = {event['target']} with no {what}; it {verb} "
            f"{describe_replaced(event)}"
        )
    if "custom" in lost and (kept := wording.labels(final.get("custom"))):
        message += f"; it still has {kept}"
    if pass_name != event["pass"]:
        message += f", from which {pass_name} had already taken that"
    if "made_by" in event:
        message += f"; made in {event['made_by']}"
    return PassProblem(
        LOST,
        "warning" if "custom" in lost else _severity(event),
        message,
        pass_name,
        _owner(event),
        event,
    )


def _swapped(event: Event, final: Event) -> PassProblem | None:
    sources = sources_of(event)
    if "replaced_count" in event or not swapped(event, sources) or not swapped(final, sources):
        return None
    if "owner" in event and not swapped(event, [event["owner"]]):
        return None  # the pass corrected it
    had = (
        f"it had {wording.place(event['before'])}"
        if "before" in event
        else f"it replaced {describe_replaced(event)}"
    )
    message = (
        f"{describe_pass(event)} gave {event['node']} {wording.labels(event.get('custom'))}; {had}"
    )
    return PassProblem(SWAPPED, _severity(event), message, event["pass"], _owner(event), event)


def _wrong_copy(event: Event) -> PassProblem | None:
    owner = event["owner"]
    expected = expected_labels(
        event.get("custom"), owner.get("custom"), event.get("written"), event.get("kept", ())
    )
    if users_labels(event.get("custom")) == expected and event.get("module") in (
        None,
        owner.get("module"),
    ):
        return None
    gave = f"{describe_pass(event)} gave {event['node']} {wording.attribution(event)}"
    message = f"{gave}, but it belongs to {wording.place(owner)}"
    return PassProblem(WRONG_COPY, "error", message, event["pass"], owner, event)


def _merged(node: Node, event: Event) -> PassProblem | None:
    into, fused = event.get("into"), event.get("reason") == "fused"
    if into is None or not (fused or event["event"] == "node.merged"):
        return None
    severity = _severity(event)
    if not (swapped(into, [event]) if fused else aspect(into, "custom") != aspect(event, "custom")):
        if fused or not event.get("module") or event.get("module") == into.get("module"):
            return None
        severity = "note"
    own = f"{event['node']} ({wording.place(event)})"
    message = (
        f"{describe_pass(event)} {'fused' if fused else 'merged'} {own} into "
        f"{describe_relative(into)}"
    )
    return PassProblem(
        MERGED,
        severity,
        message,
        event["pass"],
        node.traced.get("owner") or _shared([event]),
        event,
    )
