"""Keeps repaired and unrepaired compiles apart in PyTorch's caches, whose keys know nothing of
repair.
"""

from __future__ import annotations

import hashlib
import os
import sys
from typing import Any

import torch

from graphlog.probes import torch_api
from graphlog.probes.patching.patch import Patch
from graphlog.probes.patching.patch_set import PatchSet
from graphlog.probes.tracing.state import state

_REPAIRED = "repaired by graphlog"


class _DynamoKeys:
    """Dynamo keeps all the compiles of a function under one key, and they may be of both kinds.

    So a process shares entries only if repair has been on, or off, for all its compiles.
    """

    salt = ""

    def repair_is_switched(self, on: bool) -> None:
        if on and not self.salt and "torch._dynamo" not in sys.modules:
            self.salt = _REPAIRED
        else:
            self.salt = os.urandom(16).hex()

    def salted(self, key: str, call: object) -> str:
        return _salted(key, self.salt)


_dynamo_keys = _DynamoKeys()


def _salted(key: str, salt: str) -> str:
    return key[0] + hashlib.sha256(f"{key} {salt}".encode()).hexdigest()[: len(key) - 1]


def note_repaired_compile() -> None:
    """A backward is compiled at its first use, under its compile's TracingContext, and repair may
    be off by then.
    """
    if context := torch._guards.TracingContext.try_get():
        state.repaired_compiles.add(context)


def _aot_key(result: tuple[str, Any], call: object) -> tuple[str, Any]:
    """The key is computed just before the joint graph is traced, so repair is then as it is now."""
    is_repaired = state.is_repairing or _is_in_a_repaired_compile()
    return (_salted(result[0], _REPAIRED), result[1]) if is_repaired else result


def _fx_graph_key(result: tuple[str, Any], call: tuple[Any, ...]) -> tuple[str, Any]:
    """A backward goes by what happened to its joint graph, whether or not repair is on when it is
    compiled.
    """
    is_backward = call[2].get(torch_api.IS_BACKWARD_OPTION)
    is_repaired = _is_in_a_repaired_compile() or (state.is_repairing and not is_backward)
    return (_salted(result[0], _REPAIRED), result[1]) if is_repaired else result


def _is_in_a_repaired_compile() -> bool:
    context = torch._guards.TracingContext.try_get()
    return context is not None and context in state.repaired_compiles


PATCHES = PatchSet((
    Patch("torch._dynamo.package", "CompilePackage.source_id_from_fn", adjust=_dynamo_keys.salted),
    Patch("torch._functorch._aot_autograd.autograd_cache", "autograd_cache_key", adjust=_aot_key),
    Patch("torch._inductor.codecache", "compiled_fx_graph_hash", adjust=_fx_graph_key),
))  # fmt: skip


def set_repairing(on: bool) -> None:
    """After repair is turned off, the patches stay for as long as repaired code can still be
    stored.
    """
    if on != state.is_repairing:
        state.is_repairing = on
        _dynamo_keys.repair_is_switched(on)
    in_dynamo_cache = bool(_dynamo_keys.salt) and torch_api.dynamo_cache_is_on()
    PATCHES.set_applied(on or in_dynamo_cache or bool(state.repaired_compiles))
