"""Finds out from the Python stack which code is running."""

from __future__ import annotations

import linecache
import re
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from graphlog.format.attributions import GENERATED_FILES
from graphlog.format.sanitize import sanitize_text
from graphlog.probes import torch_api
from graphlog.probes.tracing.places import NOT_USERS_FILES, OWN_DIR

_ASSIGNED = re.compile(r"\s*(\w+)\s*[:=]")
# A cache, by graph.
_nodes_by_name: weakref.WeakKeyDictionary[Any, Mapping[str, Any]] = weakref.WeakKeyDictionary()


def callers() -> Iterator[FrameType]:
    """The frames of this thread, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def calling_code() -> CodeType:
    """The innermost function outside graphlog.

    In a hook, it is the one that called the patched function.
    """
    return next(
        frame.f_code for frame in callers() if not frame.f_code.co_filename.startswith(OWN_DIR)
    )


def running_code(boundary: str) -> Any:
    """The user's line that is running, as a Place; or the node behind a line of FX-generated code;
    or None.

    The search goes no further out than PyTorch's function named `boundary`.
    """
    in_torch_nn = None
    for frame in callers():
        code = frame.f_code
        if not code.co_filename.startswith(NOT_USERS_FILES):
            if not torch_api.is_varargs_shim(code):
                return {"file": sanitize_text(code.co_filename), "line": frame.f_lineno or 0}
        elif code.co_name == boundary:
            break
        elif code.co_name == "forward":
            if code.co_filename.startswith(GENERATED_FILES):
                return _generated_node(frame)
            if in_torch_nn is None and code.co_filename.startswith(torch_api.NN_DIR):
                in_torch_nn = {"file": sanitize_text(code.co_filename), "line": frame.f_lineno or 0}
    return in_torch_nn


def _generated_node(frame: FrameType) -> Any:
    """FX writes one statement for each node, and names the variable after the node."""
    assigned = _ASSIGNED.match(
        linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
    )
    graph = getattr(frame.f_locals.get("self"), "graph", None)
    if not assigned or not isinstance(graph, torch.fx.Graph):
        return None
    nodes = _nodes_by_name.get(graph)
    if nodes is None or assigned[1] not in nodes:
        nodes = _nodes_by_name[graph] = weakref.WeakValueDictionary(
            {node.name: node for node in graph.nodes}
        )
    return nodes.get(assigned[1])
