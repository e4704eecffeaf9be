"""What PyTorch's compile caches answer, and under which key.

A reader finds a hit's graphs by that key.
"""

from __future__ import annotations

import threading
from typing import Any, cast

import torch.fx.traceback as fx_traceback

from graphlog.format.events import Event
from graphlog.probes import torch_api
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing.places import labels_of
from graphlog.recording import dispatcher, spans


class _Lookup(threading.local):
    aot_key: str | None = None  # of the AOTAutograd lookup under way


_lookup = _Lookup()


def _report(cache: str, answer: str, key: str | None) -> None:
    event: Event = {"event": "cache.hit", "cache": cache}
    if answer != "hit":
        event = {"event": "cache.missed", "cache": cache, "reason": answer}
    if key and answer != "bypass":
        event["cache_key"] = key
    if cache == "aot_autograd":  # labels around the compiled call reach none of Dynamo's nodes
        event.update(cast(Event, labels_of(fx_traceback.current_meta.get("custom"))))
    dispatcher.emit([dispatcher.with_compile_id(event)], spans.current.span)


def _dynamo_cache_answered(call: object, entry: object) -> None:
    """This cache is asked when torch.compile wraps a function, and a hit then serves every frame of
    that function.
    """
    if entry is not None:
        _report("dynamo", "hit", None)


def _aot_cache_is_asked(*args: object, **kwargs: object) -> int:
    _lookup.aot_key = None
    return torch_api.aot_cache_bypasses()


def _aot_key_is_looked_up(key: str, *args: object, **kwargs: object) -> None:
    _lookup.aot_key = key


def _aot_cache_answered(bypasses_before: int, result: Any) -> None:
    compiled = result[0] if isinstance(result, tuple) else result  # it is a pair from 2.13 on
    was_bypassed = torch_api.aot_cache_bypasses() != bypasses_before
    _report(
        "aot_autograd",
        "hit" if compiled is not None else "bypass" if was_bypassed else "miss",
        _lookup.aot_key,
    )


def _fx_cache_is_asked(key: str, *args: object, **kwargs: object) -> str:
    return key


def _fx_cache_answered(key: str, result: Any) -> None:
    _report("fx_graph", "miss" if result[0] is None else "hit", key)


_AOT_CACHE = "torch._functorch._aot_autograd.autograd_cache"
PATCHES = (
    Patch("torch._dynamo.package", "DiskDynamoCache.load", after=_dynamo_cache_answered),
    Patch(_AOT_CACHE, "AOTAutogradCache.try_load", _aot_cache_is_asked, _aot_cache_answered),
    Patch(_AOT_CACHE, "AOTAutogradCache._lookup", _aot_key_is_looked_up),
    Patch(
        "torch._inductor.codecache",
        "FxGraphCache.load_with_key",
        _fx_cache_is_asked,
        _fx_cache_answered,
    ),
)
