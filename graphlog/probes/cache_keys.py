"""Keeps repaired and unrepaired compiles apart in PyTorch's caches, whose keys know nothing of repair."""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import torch

from graphlog.probes.patching import Patch, PatchSet

_repairing = False
# A backward is compiled at its first use, under its compile's TracingContext, and maybe after repair has ended.
_repaired: weakref.WeakSet[Any] = weakref.WeakSet()


def note_repaired_compile() -> None:
    if context := torch._guards.TracingContext.try_get():
        _repaired.add(context)


def _salted(result: tuple[str, Any], call: object) -> tuple[str, Any]:
    context = torch._guards.TracingContext.try_get()
    if not (_repairing or (context is not None and context in _repaired)):
        return result
    key, details = result
    return key[0] + hashlib.sha256(f"{key} repaired by graphlog".encode()).hexdigest()[: len(key) - 1], details


PATCHES = PatchSet((
    Patch("torch._functorch._aot_autograd.autograd_cache", "autograd_cache_key", adjust=_salted),
    Patch("torch._inductor.codecache", "compiled_fx_graph_hash", adjust=_salted),
))  # fmt: skip


def follow(repairing: bool) -> None:
    global _repairing
    _repairing = repairing
    if repairing:
        PATCHES.apply()
    elif not _repaired:
        PATCHES.undo()
