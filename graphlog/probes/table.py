"""Every patch that graphlog makes, by what turns it on."""

from __future__ import annotations

from graphlog.probes import (
    cache_keys,
    compiled_autograd,
    compiles,
    copy_step,
    grad_fn,
    nodes,
    repair,
    torch_logs,
    traces,
)
from graphlog.probes.patching import PatchSet
from graphlog.registry import TORCH_PREFIX

_TRACING = PatchSet([*traces.PATCHES, *nodes.PATCHES, *copy_step.PATCHES])
_BY_ARTIFACT = {
    "annotation": PatchSet([*compiles.PATCHES, *compiled_autograd.PATCHES]),
    "grad_fn": PatchSet(grad_fn.PATCHES),
}

ALL = {
    "tracing": _TRACING,
    "labels": traces.while_compiling.patches,
    "ownership": traces.while_tracing.patches,
    **_BY_ARTIFACT,
    "torch:NAME": torch_logs.PATCHES,
    "repair": cache_keys.PATCHES,
}


def sync(wanted: set[str]) -> None:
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
    copy_step.afterwards = repair.repair_joint if "repair" in wanted else None
    cache_keys.follow("repair" in wanted)
    torch_logs.follow({name.removeprefix(TORCH_PREFIX) for name in wanted if name.startswith(TORCH_PREFIX)})
