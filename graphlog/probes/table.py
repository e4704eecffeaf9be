"""Every patch that graphlog makes, by what turns it on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphlog.probes import (
    cache_keys,
    compiled_autograd,
    compiles,
    copy_step,
    grad_fn,
    nodes,
    passes,
    repair,
    torch_logs,
    traces,
)
from graphlog.probes.passes import scopes, users
from graphlog.probes.patching import PatchSet, shielded
from graphlog.registry import TORCH_PREFIX

_TRACING = PatchSet([*traces.PATCHES, *nodes.PATCHES, *copy_step.PATCHES])
_BY_ARTIFACT = {
    "annotation": PatchSet([*compiles.PATCHES, *compiled_autograd.PATCHES]),
    "grad_fn": PatchSet(grad_fn.PATCHES),
}
_PASSES = PatchSet(passes.PATCHES)

ALL = {
    "tracing": _TRACING,
    "labels": traces.while_compiling.patches,
    "ownership": traces.while_tracing.patches,
    **_BY_ARTIFACT,
    "passes": _PASSES,
    "torch:NAME": torch_logs.PATCHES,
    "repair": cache_keys.PATCHES,
}


def sync(wanted: set[str]) -> None:
    # Some of these wrap the same functions as `annotation`, so they go on last and come off first.
    if "passes" not in wanted or _BY_ARTIFACT["annotation"].applied != ("annotation" in wanted):
        _PASSES.undo()
        scopes.thread.open.clear()
    if not wanted & {"annotation", "repair"}:
        _TRACING.undo()
        traces.while_compiling.patches.undo()
    elif not _TRACING.applied:
        _TRACING.apply()
        traces.while_compiling.patches.apply()  # until the first trace ends, to know who set the labels it finds
    for artifact, patches in _BY_ARTIFACT.items():
        if artifact in wanted:
            patches.apply()
        else:
            patches.undo()
    if "passes" in wanted:
        _PASSES.apply()
    copy_step.afterwards = repair.repair_joint if "repair" in wanted else None
    cache_keys.follow("repair" in wanted)
    torch_logs.follow({name.removeprefix(TORCH_PREFIX) for name in wanted if name.startswith(TORCH_PREFIX)})


def start_users_pass(name: str, arguments: Sequence[object]) -> Callable[..., object] | None:
    """Returns what to call at its end, with its result and its error."""
    scope = shielded("watch_pass", users.start, name, arguments) if _PASSES.applied else None
    return functools.partial(shielded, "watch_pass", users.end, scope) if isinstance(scope, scopes.Scope) else None
