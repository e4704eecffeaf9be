"""Every patch that graphlog makes, grouped by what turns it on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphlog.probes import fresh
from graphlog.probes.passes import edits, kernels, merges, runs, stages, users
from graphlog.probes.patching.guard import call_guarded
from graphlog.probes.patching.patch_set import PatchSet
from graphlog.probes.repair import cache_keys
from graphlog.probes.sites import (
    caches,
    compiled_autograd,
    compiles,
    copy_step,
    grad_fn,
    nodes,
    rereads,
    torch_logs,
    traces,
)
from graphlog.probes.sites.memory import inductor, partition, whole_step
from graphlog.probes.steps import loop
from graphlog.registry import TORCH_PREFIX

# For `annotation`, and for repair.
_TRACING = PatchSet([*traces.PATCHES, *nodes.PATCHES, *copy_step.PATCHES])
_MEMORY = (*partition.PATCHES, *inductor.PATCHES, *whole_step.PATCHES)
_ANNOTATION = PatchSet([*compiles.PATCHES, *caches.PATCHES, *compiled_autograd.PATCHES, *_MEMORY])
_GRAD_FN = PatchSet(grad_fn.PATCHES)
_PASSES = PatchSet([*edits.PATCHES, *stages.PATCHES, *merges.PATCHES, *kernels.PATCHES])
_STEPS = PatchSet(loop.PATCHES)

ALL: dict[str, PatchSet] = {
    "tracing": _TRACING,
    "labels": traces.while_compiling,
    "ownership": traces.while_tracing,
    "views": traces.without_functionalization,
    "annotation": _ANNOTATION,
    "grad_fn": _GRAD_FN,
    "passes": _PASSES,
    "run --profile": _STEPS,
    "torch:NAME": torch_logs.PATCHES,
    "repair": cache_keys.PATCHES,
}


def sync(wanted: set[str]) -> None:
    # `passes` wraps some of the same functions as `annotation`, so it is applied last and undone
    # first.
    if "passes" not in wanted or _ANNOTATION.is_applied != ("annotation" in wanted):
        _PASSES.undo()
        runs.under_way.stack.clear()
    if not wanted & {"annotation", "repair"}:
        _TRACING.undo()
        rereads.forget_all()
        traces.while_compiling.undo()
    elif not _TRACING.is_applied:
        _TRACING.apply()
        # Until the first trace ends, so that we know who set the labels that it finds.
        traces.while_compiling.apply()
    _ANNOTATION.set_applied("annotation" in wanted)
    _GRAD_FN.set_applied("grad_fn" in wanted)
    _PASSES.set_applied("passes" in wanted)
    is_profiling = "passes" in wanted and loop.is_asked_for()
    if is_profiling != _STEPS.is_applied:
        _STEPS.set_applied(is_profiling)
        loop.set_wanted(is_profiling)
    cache_keys.set_repairing("repair" in wanted)
    fresh.bypass_caches("bypass caches" in wanted)
    torch_logs.turn_on(
        {name.removeprefix(TORCH_PREFIX) for name in wanted if name.startswith(TORCH_PREFIX)}
    )


def read_graphs_again() -> None:
    """Logs, and under repair corrects, what has changed in the traced graphs since they were last
    read.
    """
    rereads.read_all()


def start_users_pass(name: str, arguments: Sequence[object]) -> Callable[..., object] | None:
    """Returns the function to call when the pass ends, with its result and its error."""
    run = call_guarded("watch_pass", users.start, name, arguments) if _PASSES.is_applied else None
    return functools.partial(call_guarded, "watch_pass", _end_users_pass, run) if run else None


def _end_users_pass(run: runs.PassRun, result: object, error: BaseException | None) -> None:
    given, traced = run.roots, [graph for graph, purpose in run.traces if purpose == "make_fx"]
    users.end(run, result, error)
    if not error:
        whole_step.list_after_pass(run.name, given, traced, list(runs.graphs_in(result)))
