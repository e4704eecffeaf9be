"""The rules about a node's label, module and line after tracing and the copy step."""

from __future__ import annotations

from graphlog.analysis import wording
from graphlog.analysis.check.rules.base import REPAIR, Judgement, Subject, node_rule
from graphlog.format.labels import users_labels
from graphlog.logs.model import Node

_LEFT_SET = {
    "callback_set": "the flag `callback_set`, so the stack trace is not restored after a backward",
    "stack_trace": "the stack trace that marks gradient accumulation",
}


def _mismatch(subject: Subject) -> str:
    if subject.owner is None:
        return "its owner is unknown"
    if not subject.is_misattributed:
        return f"it belongs to {wording.owner(subject.owner)}"
    actual = wording.attribution(subject.traced)
    if subject.module_is_wrong and "module" not in subject.traced:
        actual = f"{actual} and no module" if subject.actual else "no label or module"
    return f"it has {actual} but belongs to {wording.owner(subject.owner)}"


def _made_by(subject: Subject) -> str:
    grad_fn = subject.traced.get("grad_fn", "").rpartition("::")[2]
    return f"{subject.node.name}, made by {grad_fn}," if grad_fn else subject.node.name


def describe_leak(what: str, left_by: str | None) -> str:
    culprit = f"the trace of {left_by}" if left_by else "code outside any recorded trace"
    return f"{culprit} left PyTorch's global tracing state set: {_LEFT_SET.get(what, f'`{what}`')}"


def describe_donor(donor: Node) -> str:
    traced = donor.traced
    if traced.get("op") == "output":
        return f"the `output` node of {donor.graph.id}"
    if traced.get("op") == "placeholder":
        return f"the input {donor.name}"
    return f"the dead node {donor.name}" if traced.get("dead") else donor.name


def _would_be_donors(subject: Subject) -> list[Node] | None:
    """The nodes that a copy by number would pick from, where no copy step ran but the numbers are
    autograd's own.
    """
    root = subject.node.graph.root_graph
    if not root or not subject.is_whole_step or subject.created.get("source") != "grad_fn":
        return None
    if len(root.nodes) < (root.finished or {}).get("node_count", 0):
        return None  # in an excerpt, the forward node may just be missing from the log
    return root.compile.possible_donors(root.id, subject.created["seq_nr"])


@node_rule(
    "leaked-state", "error", "A trace saw tracing state that it did not set",
    """PyTorch keeps labels, stack traces and the running autograd node in globals that all threads
    share. A label that another thread sets lands on this thread's nodes, and a backward that raises
    leaves the state set for every later trace. This is an error if a node was affected, and a
    warning if none was.""",
    """Do not annotate or trace on two threads at once. After a backward has raised during a trace,
    trace in a new process.""",
)  # fmt: skip
def _leaked_state(subject: Subject) -> Judgement:
    if not subject.node.others or not (leak := subject.node.other("state.leaked")):
        return None
    what = (
        f"the label {wording.labels(leak['leaked'])}"
        if "leaked" in leak
        else "its whole tracing context"
    )
    return (
        "error",
        f"{subject.node.name} took {what} from the thread {leak.get('thread', 'unknown')!r}",
    )


@node_rule(
    "lost-in-retrace",
    "warning",
    "A graph was traced again, and its nodes lost their labels",
    """make_fx(gm) runs the Python code that FX generated for the graph, and that code has no
    labels. Only an Interpreter hands each node's metadata on, and only under
    preserve_node_meta.""",
    "Trace `torch.fx.Interpreter(gm).run` in place of `gm`, under "
    "`torch.fx.traceback.preserve_node_meta()`.",
)
def _lost_in_retrace(subject: Subject) -> Judgement:
    had = users_labels(subject.created.get("before", {}).get("custom"))
    lost = {
        key: value
        for key, value in had.items()
        if key not in subject.actual and key in subject.expected
    }
    if not lost:
        return None
    origin = subject.created.get("origin_graph")
    message = f"{subject.node.name} lost {wording.labels(lost)} when {origin} was traced again"
    return "warning", f"{message}; trace it through torch.fx.Interpreter, under preserve_node_meta"


@node_rule(
    "foreign-label", "error", "A forward node has a label from a block that it was never in",
    """An annotate block inside a function that Dynamo does not trace (allow_in_graph, a custom op)
    writes into the metadata of the call itself, so when PyTorch runs the graph again, the whole
    call has that label. And a view without labels that functionalization has to make again gets
    those of the code that uses it.""",
    f"""{REPAIR}. Or move the inner annotate block out of the function, or give the code that makes
    the view a label.""",
)  # fmt: skip
def _foreign_label(subject: Subject) -> Judgement:
    if (
        subject.role
        or subject.owner is None
        or "before" in subject.created
        or not subject.labels_are_wrong
    ):
        return None
    how = (
        "a view that was made again where it is used"
        if subject.node.other("meta.copied")
        else "forward code"
    )
    return "error", f"{subject.node.name} is {how}: {_mismatch(subject)}"


@node_rule(
    "label-around-compile", "error", "A label set around compiled code reached only its backward",
    """Dynamo records only the annotate blocks inside the code that it compiles. A block around the
    call is still open while AOTAutograd traces the backward, so the backward nodes get its label
    and the forward nodes do not. The graph is then reused for later calls, whatever label is around
    those.""",
    """Move the annotate block inside the compiled function. GRAPHLOG_REPAIR=1 only takes the label
    off the backward again.""",
)  # fmt: skip
def _label_around_compile(subject: Subject) -> Judgement:
    keys = subject.traced.get("foreign_labels", ())
    made_with = subject.created.get("custom", {})
    around = {
        key: value
        for key, value in subject.actual.items()
        if key in keys and made_with.get(key, ...) == value
    }
    if not around or subject.node.was_relabelled or "foreign_labels" not in subject.created:
        return None
    message = (
        f"{subject.node.name} has {wording.labels(around)}, which was set around the compiled call"
    )
    return (
        "error",
        f"{message}: the forward lacks it, and later calls reuse this graph under any label",
    )


@node_rule(
    "labelled-accumulation", "error", "Gradient accumulation has the label of unrelated code",
    """The sum of a tensor's gradients has no number of its own, and gets that of the last forward
    op. A copy step that does not skip `is_gradient_acc` nodes therefore gives it the label of that
    op, usually the loss. It may have no label, a label set around the backward, or that of the code
    which made or used the tensor.""",
    f"{REPAIR}, or skip the nodes that have `is_gradient_acc` in your copy step.",
)  # fmt: skip
def _labelled_accumulation(subject: Subject) -> Judgement:
    if subject.role != "accumulation" or not subject.labels_are_wrong:
        return None
    foreign = wording.labels(
        {key: value for key, value in subject.actual.items() if key not in subject.expected}
    )
    return (
        "error",
        f"{subject.node.name} adds up gradients, and has {foreign} from code that has no "
        "part in that sum",
    )


@node_rule(
    "inner-backward", "error", "A gradient that the forward computes lacks its owner's labels",
    """When the forward itself calls autograd.grad, as a chunked loss or torch.func.grad does,
    AOTAutograd treats the gradient's nodes as forward nodes. The copy step passes them over, so
    they have only the labels around that call. Their module and line, which are those of the call,
    are not judged.""",
    f"{REPAIR}, or put the same annotate block around the call that computes the gradient.",
)  # fmt: skip
def _inner_backward(subject: Subject) -> Judgement:
    if subject.role != "inner_backward" or not subject.labels_are_wrong:
        return None
    return (
        "error",
        f"{_made_by(subject)} is part of a backward that runs inside the forward: "
        f"{_mismatch(subject)}",
    )


@node_rule(
    "false-accumulation",
    "error",
    "PyTorch marked a node as gradient accumulation by mistake, so it got no label",
    """PyTorch marks whatever is traced between two autograd nodes as accumulation. Tensor hooks run
    there too, as do views that functionalization rebuilds, and after a leak so does the code that
    follows the backward.""",
    f"{REPAIR}, or move the hook's work into an autograd.Function.",
)
def _false_accumulation(subject: Subject) -> Judgement:
    tagged = subject.verdict == "gradient_accumulation" or subject.node.other("gradient_acc.tagged")
    if (
        not tagged
        or subject.repaired
        or subject.ends_up_right
        or subject.role in ("accumulation", "inner_backward")
    ):
        return None
    if subject.role:
        grad_fn = subject.traced.get("grad_fn")
        message = f"{subject.node.name} runs for {grad_fn}, and is tagged as gradient accumulation"
        return subject.severity_of_a_missed_copy, f"{message}: {_mismatch(subject)}"
    leaks = subject.node.graph.leaks
    if not leaks and subject.traced.get("target", "").startswith("aten.add"):
        return None  # no evidence either way
    cause = f": {describe_leak(leaks[0]['what'], leaks[0].get('left_by'))}" if leaks else ""
    return (
        "error",
        f"{subject.node.name} was made outside any backward, and is tagged as gradient "
        f"accumulation{cause}",
    )


@node_rule(
    "untagged-backward", "error", "PyTorch treats backward code as forward code",
    """Dynamo traces the backward() of an autograd.Function, or a hook, ahead of time. Replaying it
    replaces the tracing context, so its nodes lose the `is_backward` tag and their autograd node's
    number. The copy step and any pass that reads `partitioner_tag` treat them as forward nodes.""",
    """Wrap the call in torch.compiler.allow_in_graph, or make it a torch.library.custom_op. Repair
    sets the forward module but leaves the tag alone.""",
)  # fmt: skip
def _untagged_backward(subject: Subject) -> Judgement:
    copy = subject.node.verdict
    if subject.role != "backward" or not copy or subject.node.is_tagged_backward:
        return None
    in_joint = copy.get("purpose") == "joint" and not copy.get("subgraph")
    if (subject.repaired or subject.ends_up_right) and not in_joint:
        return None
    message = f"{_made_by(subject)} is not tagged as backward: {_mismatch(subject)}"
    return "error" if in_joint or subject.is_misattributed else "warning", message


@node_rule(
    "label-overwritten", "error", "The copy step replaced a label that backward() had set",
    "When a forward node and its backward node have the same key, the forward's value wins.",
    f"{REPAIR}, or use a key in backward() that the forward does not use.",
)  # fmt: skip
def _label_overwritten(subject: Subject) -> Judgement:
    written = subject.traced.get("written")
    if not written or subject.verdict != "copied" or subject.role == "inner_backward":
        return None
    if not (
        lost := {
            key: value
            for key, value in written.items()
            if (key, value) not in subject.actual.items()
        }
    ):
        return None
    instead = (
        wording.labels({key: subject.actual[key] for key in lost if key in subject.actual})
        or "nothing"
    )
    donor = (subject.node.verdict or {}).get("from_node", "the donor")
    return (
        "error",
        f"{subject.node.name} was given {wording.labels(lost)} in backward(); {donor} put "
        f"{instead} there",
    )


@node_rule(
    "unlabelled-recompute", "error", "Forward code that runs again in the backward lost its labels",
    """The backward of cond, scan or a checkpoint runs the forward code once more, outside the
    annotate blocks that were around it or without its nodes' metadata.""",
    f"{REPAIR}.",
)  # fmt: skip
def _unlabelled_recompute(subject: Subject) -> Judgement:
    if subject.role != "recompute" or not subject.labels_are_wrong:
        return None
    return "error", f"{subject.node.name} is recomputed in the backward: {_mismatch(subject)}"


@node_rule(
    "orphan-backward", "error", "A backward node has no donor, so it got no label or module",
    """PyTorch copies by number, and no forward node has this one. An op that makes several autograd
    nodes (an in-place op on a view, a foreach op, an op on a tensor subclass) gives its FX nodes
    only one of their numbers, and an autograd.Function whose forward traces no op gives none.""",
    f"{REPAIR}, or write the line out of place (torch.cat, torch.where, slice_scatter).",
)  # fmt: skip
def _orphan_backward(subject: Subject) -> Judgement:
    if subject.repaired or subject.ends_up_right or subject.role not in ("backward", None):
        return None
    if subject.verdict != "no_forward_match" and _would_be_donors(subject) != []:
        return None
    message = (
        f"{_made_by(subject)} has seq_nr {subject.traced.get('seq_nr')}, which no forward node has"
    )
    if subject.role:
        return subject.severity_of_a_missed_copy, f"{message}: {_mismatch(subject)}"
    return (
        None if subject.node.graph.path else ("warning", f"{message}, and no autograd node made it")
    )


@node_rule(
    "wrong-donor", "error", "A backward node took its label and module from the wrong forward node",
    """The first forward node with a number is its donor, even if it made no autograd node: a
    graph's `output`, a dead or non-differentiable op, or any node of a retraced subgraph. And when
    a view's base has changed, autograd rebuilds the view's gradient within the op that next uses
    it. If the node has the right labels and module and only its source line is wrong, this is a
    warning and not an error.""",
    f"{REPAIR}. For a stale view, take the view again after changing its base.",
)  # fmt: skip
def _wrong_donor(subject: Subject) -> Judgement:
    owner = subject.owner
    if subject.role != "backward" or owner is None or subject.repaired or subject.ends_up_right:
        return None
    if candidates := _would_be_donors(subject):
        theirs = candidates[0].traced
        if theirs.get("module") == owner.get("module") and all(
            theirs.get("custom", {}).get(key) == value
            for key, value in subject.traced["owner"].get("custom", {}).items()
        ):
            return None
        donor = f"{describe_donor(candidates[0])} ({wording.attribution(theirs)})"
        message = f"a copy by number would give {_made_by(subject)} the donor {donor}"
        return "error", f"{message}: {_mismatch(subject)}"
    if subject.verdict != "copied" or not (subject.is_misattributed or subject.line_is_wrong):
        return None
    node = subject.node
    donor = describe_donor(node.donor) if node.donor else (node.verdict or {}).get("from_node", "?")
    if subject.is_misattributed:
        return "error", f"{_made_by(subject)} was copied from {donor}: {_mismatch(subject)}"
    message = (
        f"{_made_by(subject)} was copied from {donor} and points at "
        f"{wording.line_of(subject.traced)}"
    )
    return "warning" if subject.expected else "error", f"{message}, but {_mismatch(subject)}"


@node_rule(
    "no-copy-step",
    "error",
    "No copy step ran, so the backward of a whole-step trace has no attribution",
    """make_fx never copies metadata to backward nodes, and no code of yours did so for this one.
    Without setup_stacktrace_preservation_hooks they also all get one flat number, the last forward
    one, so no copy by number could help. graphlog only warns if the owner is unknown, if the trace
    ran outside preserve_node_meta, or if the log ends before the graph was read again and a copy by
    number could still follow.""",
    f"{REPAIR}.",
)
def _no_copy_step(subject: Subject) -> Judgement:
    if (
        not subject.is_whole_step
        or subject.repaired
        or subject.role != "backward"
        or not subject.node.created
    ):
        return None
    source = subject.created.get("source")
    if subject.ends_up_right and (source or subject.node.was_relabelled):
        return None
    if source in (None, "grad_fn", "replay_node") or subject.node.graph.was_relabelled:
        message = f"no copy step ran for {_made_by(subject).rstrip(',')}: {_mismatch(subject)}"
        if source and subject.is_final_state and subject.is_misattributed:
            return "error", message
        return ("warning", message) if subject.is_misattributed or source is None else None
    message = (
        f"{_made_by(subject)} has the flat seq_nr {subject.created.get('seq_nr')} and no "
        "copy step ran"
    )
    return "error" if subject.is_misattributed else "warning", f"{message}: {_mismatch(subject)}"


@node_rule(
    "regenerated-view",
    "warning",
    "A regenerated view has the label of one place and the module of another",
    """Functionalization rebuilds a view when it is next used after its base has changed. The new
    node takes its label and line from the original, but its module from the op that uses it.""",
    "Go by this node's label and line, not its module. Or take the view again after "
    "changing its base.",
)
def _regenerated_view(subject: Subject) -> Judgement:
    replay = subject.node.others and not subject.role and subject.node.other("meta.copied")
    if not replay or replay.get("from_module") == replay.get("module"):
        return None
    original = subject.node.graph.compile.from_node(replay)
    if original and original.created and original.created.get("module") == replay.get("module"):
        return None
    theirs = f"{replay.get('from_node')} in {replay.get('from_module') or 'no module'}"
    taken = wording.labels(replay.get("custom")) or "its line"
    return (
        "warning",
        f"{subject.node.name} has {taken} from {theirs}, but the module "
        f"{replay.get('module') or 'none'}",
    )


@node_rule(
    "unexplained-verdict",
    "warning",
    "The copy step did something that graphlog cannot account for",
    "The node's metadata before and after fits none of the outcomes known on the supported "
    "torch versions.",
    "Run `graphlog doctor`, and check whether something replaces copy_fwd_metadata_to_bw_nodes.",
)
def _unexplained(subject: Subject) -> Judgement:
    if (
        subject.verdict != "unknown"
        or subject.repaired
        or subject.role not in ("backward", "recompute")
    ):
        return None
    message = (
        f"nothing was copied to {subject.node.name}, for no known reason: {_mismatch(subject)}"
    )
    return "warning", message


@node_rule(
    "repaired", "note", "Repair corrected a node",
    "Repair was on, and the evidence showed PyTorch's answer to be wrong.",
    "Nothing. `graphlog why` shows the node before and after.",
)  # fmt: skip
def _repaired(subject: Subject) -> Judgement:
    if not subject.node.others or not (repair := subject.node.other("meta.repaired")):
        return None
    before, after = (wording.attribution(repair[side]) for side in ("before", "after"))
    change = f"from {before} to {after}" if before != after else f"in {', '.join(repair['fields'])}"
    return "note", f"{subject.node.name} was repaired {change}"


@node_rule(
    "gradient-accumulation",
    "note",
    "Gradient accumulation has no label, by design",
    """A tensor that is used twice gets the sum of two gradients. That sum belongs to neither use.
    It may still have a label that was set around the backward, or that of the code which made or
    used the tensor.""",
    "Nothing. A pass that splits by label must place these nodes itself, for example with "
    "their inputs.",
)
def _accumulation(subject: Subject) -> Judgement:
    if subject.role != "accumulation":
        return None
    has = (
        f"may keep {wording.labels(subject.actual)}"
        if subject.actual
        else "is rightly left without a label"
    )
    return "note", f"{subject.node.name} is real gradient accumulation, and {has}"
