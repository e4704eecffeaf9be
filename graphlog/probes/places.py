"""Reads a node's module, file and line out of its metadata, or a place out of the Python stack."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import weakref
from collections.abc import Mapping
from functools import lru_cache
from types import BuiltinFunctionType, FrameType
from typing import Any, cast

import torch

import graphlog
from graphlog.events import Event, Place
from graphlog.values import clean_labels, clean_text

TORCH_DIR = os.path.dirname(torch.__file__) + os.sep
OWN_DIR = os.path.dirname(graphlog.__file__) + os.sep
_NN_DIR = TORCH_DIR + "nn" + os.sep
_GENERATED = ("<eval_with_key>", "fx_generated_")
_NOT_USERS = (TORCH_DIR, OWN_DIR, contextlib.__file__, "<frozen ", *_GENERATED)
_ASSIGNED = re.compile(r"\s*(\w+)\s*[:=]")
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SUBSCRIPT = re.compile(r"""(?:\._modules)?\[(?:'([^']*)'|"([^"]*)"|(-?\d+))\]""")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")
# Where Dynamo's path to a module starts, and how it passes through a wrapper that has replaced a forward.
_DETOURS = re.compile(
    r"^(?:L\['(?:self|fn)'\]|L\['args'\]\[0\]|[LG](?=\[))"
    r"|\.forward(?:\.(?:__closure__(?:\[\d+\]|\.\d+)\.cell_contents|__wrapped__|func))*\.__self__"
)
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_targets: dict[int, str] = {}
_named: list[object] = []  # so that their ids stay theirs; these live for ever anyway, unlike a user's function
_nodes_by_name: weakref.WeakKeyDictionary[Any, Mapping[str, Any]] = weakref.WeakKeyDictionary()


@lru_cache(maxsize=4096)
def location(stack_trace: str) -> tuple[str, int] | None:
    """The innermost frame outside PyTorch or, when there is none, the innermost one."""
    chosen, end = None, len(stack_trace)
    while (end := stack_trace.rfind('File "', 0, end)) >= 0:
        if frame := _FRAME.match(stack_trace, end):
            if not frame[1].startswith(_NOT_USERS):
                chosen = frame
                break
            chosen = chosen or frame
    return chosen and (clean_text(chosen[1]), int(chosen[2]))


def source_seen(file: str, line: int) -> Event | None:
    """The event that quotes a source line, if its text can be had."""
    text = clean_text(linecache.getline(file, line).strip(), 300)
    return {"event": "source.seen", "file": file, "line": line, "text": text} if text else None


def module_path(recorded: str) -> str:
    """`L['self'].layers[0].mlp`, as Dynamo records it, is `layers.0.mlp`, as `named_modules` would."""
    path = recorded
    while "getattr(" in path and (shorter := _GETATTR.sub(r"\1.\2", path)) != path:
        path = shorter
    path = _DETOURS.sub("", path)
    if "[" in path:
        path = _SUBSCRIPT.sub(lambda match: "." + (match[1] or match[2] or match[3] or ""), path)
    return clean_text(path.removeprefix("."))


@lru_cache(maxsize=4096)
def module_names(entry: Any) -> tuple[str, str]:
    """The path and the class in an entry of `nn_module_stack`."""
    path, kind = entry if type(entry) is tuple else ("", entry)
    return module_path(path), kind.__name__ if isinstance(kind, type) else str(kind).rpartition(".")[2]


def place_of(meta: Mapping[str, Any]) -> Place:
    place: Place = {}
    if (stack := meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack")) and (
        entry := stack[next(reversed(stack))]
    ):
        path, kind = module_names(entry)
        place = {"module": path, "module_class": kind} if path else {"module_class": kind}
    if (stack_trace := meta.get("stack_trace")) and (found := location(stack_trace)):
        place["file"], place["line"] = found
    if (custom := meta.get("custom")) is not None and (labels := clean_labels(custom)):
        place["custom"] = labels
    return place


def labels_lost(before: object, meta: Mapping[str, Any]) -> dict[str, Any]:
    """The labels among `before` that `meta` lacks, or has with another value."""
    now = place_of(meta).get("custom", {}).items()
    return {key: value for key, value in clean_labels(before).items() if (key, value) not in now}


def lives_for_ever(target: Any) -> bool:
    """Whether `target_name` has found it to be PyTorch's or Python's own, and holds on to it."""
    return id(target) in _targets


def target_name(target: Any) -> str:
    if type(target) is str:
        return target
    if known := _targets.get(id(target)):
        return known
    is_operator = isinstance(target, _OPERATORS)
    name = str(target) if is_operator else getattr(target, "__name__", None)
    module = None if is_operator else getattr(target, "__module__", None)
    if not isinstance(name, str):
        return type(target).__name__
    name = clean_text(f"{module.lstrip('_')}.{name}" if isinstance(module, str) else name)
    if is_operator or (type(target) is BuiltinFunctionType and module):
        _targets[id(target)] = name
        _named.append(target)
    return name


def about(node: Any, name: str, graph: Event) -> Event:
    """The event `name` about `node`, as the node is now. `graph` holds the fields of its graph."""
    event: Event = graph | {"event": name, "node": node.name, "op": node.op, "target": target_name(node.target)}
    if type(number := node.meta.get("seq_nr")) is int:
        event["seq_nr"] = number
    return event | cast(Event, place_of(node.meta))


def caller(boundary: str) -> Any:
    """What is running: a user's `(file, line)`, the node behind a line of FX-generated code, or None.

    The search goes no further out than PyTorch's function `boundary`.
    """
    frame: FrameType | None = sys._getframe(2)
    inner = None
    while frame:
        code = frame.f_code
        if not code.co_filename.startswith(_NOT_USERS):
            if code.co_filename != "<string>" or code.co_name != "<lambda>":  # make_fx's shim for varargs
                return clean_text(code.co_filename), frame.f_lineno
        elif code.co_name == boundary:
            break
        elif code.co_name == "forward":
            if code.co_filename.startswith(_GENERATED):
                return _generated_node(frame)
            if inner is None and code.co_filename.startswith(_NN_DIR):
                inner = code.co_filename, frame.f_lineno
        frame = frame.f_back
    return inner


def _generated_node(frame: FrameType) -> Any:
    """FX writes one statement a node, and names the variable after it."""
    assigned = _ASSIGNED.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno, frame.f_globals))
    graph = getattr(frame.f_locals.get("self"), "graph", None)
    if not assigned or not isinstance(graph, torch.fx.Graph):
        return None
    nodes = _nodes_by_name.get(graph)
    if nodes is None or assigned[1] not in nodes:
        nodes = _nodes_by_name[graph] = weakref.WeakValueDictionary({node.name: node for node in graph.nodes})
    return nodes.get(assigned[1])
