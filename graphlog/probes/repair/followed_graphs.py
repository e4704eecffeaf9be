"""Reads a followed graph again and logs what has changed.

While repair is on, it then corrects a make_fx graph.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from graphlog.probes.ownership import rereading
from graphlog.probes.repair import corrections
from graphlog.probes.tracing import followed
from graphlog.probes.tracing.state import state
from graphlog.recording import dispatcher, spans


def read_one(key: followed.Key, reason: str) -> None:
    if (module := followed.modules.get(key)) is None:
        return
    if key() is None:
        followed.modules.pop(key, None)
        if events := rereading.read_again(module, "freed"):
            dispatcher.emit(events, spans.current.span)
    elif events := rereading.read_again(module, reason):
        dispatcher.emit(events, spans.current.span)
        if state.is_repairing and module.root.purpose == "make_fx":
            corrections.repair_followed(module)


def read(graphs: Iterable[Any], reason: str) -> None:
    """`graphs` are Graphs or GraphModules."""
    for each in graphs:
        read_one(weakref.ref(getattr(each, "graph", each)), reason)
