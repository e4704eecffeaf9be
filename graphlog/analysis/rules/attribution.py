"""The rules about a node's label, module and line after tracing and the copy step."""

from __future__ import annotations

from graphlog.analysis import wording
from graphlog.analysis.model import Node
from graphlog.analysis.rules.base import REPAIR, Judgement, Subject, node_rule

_LEFT_SET = {
    "callback_set": "the flag `callback_set`, so the stack trace is not restored after a backward",
    "stack_trace": "the stack trace that marks gradient accumulation",
}


def _contrast(subject: Subject) -> str:
    if subject.owner is None:
        return "its owner is unknown"
    if not subject.is_misattributed:
        return f"it belongs to {wording.owner(subject.owner)}"
    has = wording.attribution(subject.now)
    if subject.module_is_wrong and "module" not in subject.now:
        has = f"{has} and no module" if subject.has else "no label or module"
    return f"it has {has} but belongs to {wording.owner(subject.owner)}"


def _made_by(subject: Subject) -> str:
    grad_fn = subject.now.get("grad_fn", "").rpartition("::")[2]
    return f"{subject.node.name}, made by {grad_fn}," if grad_fn else subject.node.name


def describe_leak(what: str, left_by: str | None) -> str:
    culprit = f"the trace of {left_by}" if left_by else "code outside any recorded trace"
    return f"{culprit} left PyTorch's global tracing state set: {_LEFT_SET.get(what, f'`{what}`')}"


def describe_donor(donor: Node) -> str:
    now = donor.now
    if now.get("op") == "output":
        return f"the `output` node of {donor.graph.id}"
    if now.get("op") == "placeholder":
        return f"the input {donor.name}"
    return f"the dead node {donor.name}" if now.get("dead") else donor.name


def _would_be_donors(subject: Subject) -> list[Node] | None:
    """Where no copy step ran but the numbers are autograd's own, whom a copy by number would pick from."""
    graph = subject.node.graph
    if not subject.is_whole_step or subject.made.get("source") != "grad_fn" or not graph.root:
        return None
    finished = subject.unit.graphs[graph.root].finished or {}
    if len(subject.unit.graphs[graph.root].nodes) < finished.get("node_count", 0):
        return None  # an excerpt: the forward node may only be missing from the log
    return subject.unit.with_number(graph.root, subject.made["seq_nr"])


@node_rule(
    "leaked-state", "error", "A trace saw tracing state that it did not set",
    """PyTorch keeps labels, stack traces and the running autograd node in globals that all threads share. A label
    that another thread sets lands on this thread's nodes, and a backward that raises leaves the state set for every
    later trace. It is an error when a node was affected, and a warning otherwise.""",
    """Do not annotate or trace on two threads at once. After a backward has raised during a trace, trace in a new
    process.""",
)  # fmt: skip
def _leaked_state(subject: Subject) -> Judgement:
    if not subject.node.others or not (leak := subject.node.other("state.leaked")):
        return None
    what = f"the label {wording.labels(leak['leaked'])}" if "leaked" in leak else "its whole tracing context"
    return "error", f"{subject.node.name} took {what} from the thread {leak.get('thread', 'unknown')!r}"


@node_rule(
    "false-accumulation", "error", "A node is taken for gradient accumulation, so the copy step skips it",
    """PyTorch marks whatever is traced between two autograd nodes as accumulation. Tensor hooks run there too, as
    do views that functionalization rebuilds, and after a leak so does the code that follows the backward.""",
    f"{REPAIR}, or move the hook's work into an autograd.Function.",
)  # fmt: skip
def _false_accumulation(subject: Subject) -> Judgement:
    tagged = subject.verdict == "gradient_accumulation" or subject.node.other("gradient_acc.tagged")
    if not tagged or subject.repaired or subject.role in ("accumulation", "inner_backward"):
        return None
    if subject.role:
        message = f"{subject.node.name} runs for {subject.now.get('grad_fn')}, and is tagged as gradient accumulation"
        return subject.severity_of_a_missed_copy, f"{message}: {_contrast(subject)}"
    leaks = subject.node.graph.leaks
    if not leaks and subject.now.get("target", "").startswith("aten.add"):
        return None  # no evidence either way
    cause = f": {describe_leak(leaks[0]['what'], leaks[0].get('left_by'))}" if leaks else ""
    return "error", f"{subject.node.name} was made outside any backward, and is tagged as gradient accumulation{cause}"


@node_rule(
    "untagged-backward", "error", "Backward code passes for forward code",
    """Dynamo traces the backward() of an autograd.Function, or a hook, ahead of time. Replaying it replaces the
    tracing context, so its nodes lose the `is_backward` tag and their autograd node's number. The copy step and
    any pass that reads `partitioner_tag` treat them as forward nodes.""",
    """Wrap the call in torch.compiler.allow_in_graph, or make it a torch.library.custom_op. Repair sets the forward
    module but leaves the tag alone.""",
)  # fmt: skip
def _untagged_backward(subject: Subject) -> Judgement:
    copy = subject.node.verdict
    if subject.role != "backward" or not copy or copy.get("tag") == "is_backward":
        return None
    in_joint = copy.get("purpose") == "joint" and not copy.get("subgraph")
    if subject.repaired and not in_joint:
        return None
    message = f"{_made_by(subject)} is not tagged as backward: {_contrast(subject)}"
    return "error" if in_joint or subject.is_misattributed else "warning", message


@node_rule(
    "label-overwritten", "error", "The copy step replaced a label that backward() had set",
    "When a forward node and its backward node have the same key, the forward's value wins.",
    f"{REPAIR}, or use a key in backward() that the forward does not use.",
)  # fmt: skip
def _label_overwritten(subject: Subject) -> Judgement:
    written = subject.now.get("written")
    if not written or subject.verdict != "copied":
        return None
    if not (lost := {key: value for key, value in written.items() if (key, value) not in subject.has.items()}):
        return None
    instead = wording.labels({key: subject.has[key] for key in lost if key in subject.has}) or "nothing"
    donor = (subject.node.verdict or {}).get("from_node", "the donor")
    return "error", f"{subject.node.name} was given {wording.labels(lost)} in backward(); {donor} put {instead} there"


@node_rule(
    "unlabelled-recompute", "error", "Forward code that runs again in the backward lost its labels",
    """The backward of cond, scan or a checkpoint runs the forward code once more, outside the annotate blocks that
    were around it or without its nodes' metadata.""",
    f"{REPAIR}.",
)  # fmt: skip
def _unlabelled_recompute(subject: Subject) -> Judgement:
    if subject.role != "recompute" or not subject.labels_are_wrong:
        return None
    return "error", f"{subject.node.name} is recomputed in the backward: {_contrast(subject)}"


@node_rule(
    "orphan-backward", "error", "A backward node has no donor, so it got no label or module",
    """PyTorch copies by number, and no forward node has this one. An op that makes several autograd nodes (an
    in-place op on a view, a foreach op, an op on a tensor subclass) gives its FX nodes only one of their numbers,
    and an autograd.Function whose forward traces no op gives none.""",
    f"{REPAIR}, or write the line out of place (torch.cat, torch.where, slice_scatter).",
)  # fmt: skip
def _orphan_backward(subject: Subject) -> Judgement:
    if subject.repaired or subject.role not in ("backward", None):
        return None
    if subject.verdict != "no_forward_match" and _would_be_donors(subject) != []:
        return None
    message = f"{_made_by(subject)} has seq_nr {subject.now.get('seq_nr')}, which no forward node has"
    if subject.role:
        return subject.severity_of_a_missed_copy, f"{message}: {_contrast(subject)}"
    return None if subject.node.graph.path else ("warning", f"{message}, and no autograd node made it")


@node_rule(
    "wrong-donor", "error", "A backward node took its label and module from the wrong forward node",
    """The first forward node with a number is its donor, even if it made no autograd node: a graph's `output`, a
    dead or non-differentiable op, or any node of a retraced subgraph. And when a view's base has changed, autograd
    rebuilds the view's gradient within the op that next uses it. It is a warning when only the line is wrong and
    the labels hold.""",
    f"{REPAIR}. For a stale view, take the view again after changing its base.",
)  # fmt: skip
def _wrong_donor(subject: Subject) -> Judgement:
    owner = subject.owner
    if subject.role != "backward" or owner is None or subject.repaired:
        return None
    if candidates := _would_be_donors(subject):
        theirs = candidates[0].now
        if theirs.get("module") == owner.get("module") and all(
            theirs.get("custom", {}).get(key) == value for key, value in subject.now["owner"].get("custom", {}).items()
        ):
            return None
        donor = f"{describe_donor(candidates[0])} ({wording.attribution(theirs)})"
        return "error", f"a copy by number would give {_made_by(subject)} the donor {donor}: {_contrast(subject)}"
    if subject.verdict != "copied" or not (subject.is_misattributed or subject.line_is_wrong):
        return None
    donor = describe_donor(subject.donor) if subject.donor else (subject.node.verdict or {}).get("from_node", "?")
    if subject.is_misattributed:
        return "error", f"{_made_by(subject)} was copied from {donor}: {_contrast(subject)}"
    message = f"{_made_by(subject)} was copied from {donor} and points at {wording.line_of(subject.now)}"
    return "warning" if subject.wants else "error", f"{message}, but {_contrast(subject)}"


@node_rule(
    "no-copy-step", "error", "No copy step ran, so the backward of a whole-step trace has no attribution",
    """make_fx never copies metadata to backward nodes. Without setup_stacktrace_preservation_hooks they also all
    get one flat number, the last forward one, so no copy by number could help. It is a warning when the numbers are
    right, when the owner has no label or module to lose, or when the trace ran outside preserve_node_meta.""",
    "Trace under graphlog.repairing(), and call graphlog.repair() on the graph.",
)  # fmt: skip
def _no_copy_step(subject: Subject) -> Judgement:
    if not subject.is_whole_step or subject.repaired or subject.role != "backward" or not subject.node.made:
        return None
    source = subject.made.get("source")
    if source in (None, "grad_fn", "replay_node"):
        message = f"no copy step ran for {_made_by(subject).rstrip(',')}: {_contrast(subject)}"
        return ("warning", message) if subject.is_misattributed or source is None else None
    message = f"{_made_by(subject)} has the flat seq_nr {subject.made.get('seq_nr')} and no copy step ran"
    return "error" if subject.is_misattributed else "warning", f"{message}: {_contrast(subject)}"


@node_rule(
    "regenerated-view", "warning", "A regenerated view has the label of one place and the module of another",
    """Functionalization rebuilds a view when it is next used after its base has changed. The new node takes its
    label and line from the original, but its module from the op that uses it.""",
    "Go by this node's label and line, not its module. Or take the view again after changing its base.",
)  # fmt: skip
def _regenerated_view(subject: Subject) -> Judgement:
    replay = subject.node.others and not subject.role and subject.node.other("meta.copied")
    if not replay or replay.get("from_module") == replay.get("module"):
        return None
    original = subject.unit.from_node(replay)
    if original and original.made and original.made.get("module") == replay.get("module"):
        return None
    theirs = f"{replay.get('from_node')} in {replay.get('from_module') or 'no module'}"
    taken = wording.labels(replay.get("custom")) or "its line"
    return "warning", f"{subject.node.name} has {taken} from {theirs}, but the module {replay.get('module') or 'none'}"


@node_rule(
    "unexplained-verdict", "warning", "The copy step did something that graphlog cannot account for",
    "The node's metadata before and after fits none of the outcomes known on the supported torch versions.",
    "Run `graphlog doctor`, and check whether something replaces copy_fwd_metadata_to_bw_nodes.",
)  # fmt: skip
def _unexplained(subject: Subject) -> Judgement:
    if subject.verdict != "unknown" or subject.repaired or subject.role not in ("backward", "recompute"):
        return None
    message = f"nothing was copied to {subject.node.name}, for no known reason: {_contrast(subject)}"
    return "warning", message


@node_rule(
    "repaired", "note", "Repair corrected a node",
    "Repair was on, and the evidence showed PyTorch's answer to be wrong.",
    "Nothing. `graphlog why` shows the node before and after.",
)  # fmt: skip
def _repaired(subject: Subject) -> Judgement:
    if not subject.repaired:
        return None
    before, after = (wording.attribution(subject.now[side]) for side in ("before", "after"))
    change = f"from {before} to {after}" if before != after else f"in {', '.join(subject.now['fields'])}"
    return "note", f"{subject.node.name} was repaired {change}"


@node_rule(
    "gradient-accumulation", "note", "Gradient accumulation has no label, by design",
    "A tensor that is used twice gets the sum of two gradients. That sum belongs to neither use.",
    "Nothing. A pass that splits by label must place these nodes itself, for example with their inputs.",
)  # fmt: skip
def _accumulation(subject: Subject) -> Judgement:
    if subject.role != "accumulation":
        return None
    return "note", f"{subject.node.name} is real gradient accumulation, and is rightly left without a label"
