"""Turns a node's metadata into the fields of an event: its target, module, source line
and labels.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from types import BuiltinFunctionType
from typing import Any

import torch

from graphlog import version
from graphlog.format.attributions import GENERATED_FILES
from graphlog.format.events import Event, Place
from graphlog.format.sanitize import sanitize_labels, sanitize_text
from graphlog.probes.torch_api import MODULE_PATH_PREFIXES, TORCH_DIR

OWN_DIR = os.path.dirname(version.__file__) + os.sep
NOT_USERS_FILES = (TORCH_DIR, OWN_DIR, contextlib.__file__, "<frozen ", *GENERATED_FILES)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_SUBSCRIPT = re.compile(r"""(?:\._modules)?\[(?:'([^']*)'|"([^"]*)"|(-?\d+))\]""")
_GETATTR = re.compile(r"getattr\(([^()]*), '([^']*)'\)")
_IMPORT = re.compile(r"\b__import_(\w+)")  # Dynamo's name for a Python module
_NO_NAME = re.compile(r"\.__closure__\.\d+\.cell_contents|(?:^|\.)_orig_mod\b")
_MAX_PATHS = 100_000
# Dynamo's key for a module is its id, so one recorded path can stand for different modules in
# different compiles.
_paths_in_model: dict[tuple[str, str], str | None] = {}
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# A cache by id, which holds each target so that its id stays its own. A user's function must not be
# kept alive so.
_builtin_names: dict[int, tuple[str, object]] = {}


@lru_cache(maxsize=4096)
def line_in(stack_trace: str | None) -> Place:
    """The innermost frame outside PyTorch or, if there is none, the innermost frame.

    Do not change the result.
    """
    text = stack_trace or ""
    chosen, end = None, len(text)
    while (end := text.rfind('File "', 0, end)) >= 0:
        if frame := _FRAME.match(text, end):
            if not frame[1].startswith(NOT_USERS_FILES):
                chosen = frame
                break
            chosen = chosen or frame
    return {"file": sanitize_text(chosen[1]), "line": int(chosen[2])} if chosen else {}


def module_in(stack: Any) -> Place:
    """The innermost module of an `nn_module_stack`. Do not change the result."""
    for key in reversed(stack or ()):
        if (fields := _module_fields(key, stack[key])) is not None:
            return fields
    return {}


@lru_cache(maxsize=4096)
def _module_fields(key: object, entry: Any) -> Place | None:
    if not entry:
        return {}
    recorded, kind = entry if type(entry) is tuple else ("", entry)
    name = kind.__name__ if isinstance(kind, type) else str(kind).rpartition(".")[2]
    reached_by = module_path(recorded)
    # @ numbers further calls.
    path = _paths_in_model.get((str(key).partition("@")[0], reached_by), reached_by)
    if path is None:
        return None
    return {"module": path, "module_class": name} if path else {"module_class": name}


def set_path_in_model(key: str, reached_by: str, path: str | None) -> None:
    """From now on, the entry `key` of a module stack whose `module_path` is `reached_by` stands for
    `path`.

    With None the entry is passed over, so that its nodes belong to the module that called it.
    """
    if _paths_in_model.get((key, reached_by), reached_by) != path:
        _paths_in_model[key, reached_by] = path
        if len(_paths_in_model) > _MAX_PATHS:
            del _paths_in_model[next(iter(_paths_in_model))]
        _module_fields.cache_clear()


@lru_cache(maxsize=4096)
def module_path(recorded: str) -> str:
    """Turns Dynamo's `L['self'].layers[0].mlp` into `layers.0.mlp`, which is what `named_modules`
    calls it.
    """
    path = recorded
    while "getattr(" in path and (shorter := _GETATTR.sub(r"\1.\2", path)) != path:
        path = shorter
    path = MODULE_PATH_PREFIXES.sub("", path)
    if "[" in path:
        path = _SUBSCRIPT.sub(lambda match: "." + (match[1] or match[2] or match[3] or ""), path)
    path = _IMPORT.sub(lambda match: match[1].replace("_dot_", "."), _NO_NAME.sub("", path))
    return sanitize_text(path.removeprefix("."))


def labels_of(custom: object) -> Place:
    return {"custom": labels} if custom is not None and (labels := sanitize_labels(custom)) else {}


def place_of(meta: Mapping[str, Any]) -> Place:
    place: Place = {}
    _add_place(place, meta)
    return place


def _add_place(fields: Any, meta: Mapping[str, Any]) -> None:
    if stack := meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack"):
        fields |= module_in(stack)
    if stack_trace := meta.get("stack_trace"):
        fields |= line_in(stack_trace)
    if (custom := meta.get("custom")) is not None and (labels := sanitize_labels(custom)):
        fields["custom"] = labels


def labels_lost(before: object, meta: Mapping[str, Any]) -> dict[str, Any]:
    """The labels among `before` that `meta` lacks, or has with another value."""
    now = labels_of(meta.get("custom")).get("custom", {}).items()
    return {key: value for key, value in sanitize_labels(before).items() if (key, value) not in now}


def target_name(target: Any) -> str:
    if type(target) is str:
        return target if target.isascii() else sanitize_text(target)
    if known := _builtin_names.get(id(target)):
        return known[0]
    name = _name_of(target)
    if isinstance(target, _OPERATORS) or (
        type(target) is BuiltinFunctionType and target.__module__
    ):
        _builtin_names[id(target)] = name, target
    return name


def _name_of(target: Any) -> str:
    if isinstance(target, _OPERATORS):
        return sanitize_text(str(target))
    name, module = getattr(target, "__name__", None), getattr(target, "__module__", None)
    if not isinstance(name, str):
        return type(target).__name__
    return sanitize_text(f"{module.lstrip('_')}.{name}" if isinstance(module, str) else name)


def node_fields(node: Any, graph_fields: Event) -> Event:
    """The fields that every event about a node has, as the node is now."""
    meta = node.meta
    fields = graph_fields.copy()
    fields["node"], fields["op"], fields["target"] = node.name, node.op, target_name(node.target)
    if type(number := meta.get("seq_nr")) is int:
        fields["seq_nr"] = number
    _add_place(fields, meta)
    return fields


def input_names(node: Any) -> list[str]:
    return [each.name for each in node._input_nodes]


def source_seen(file: str, line: int) -> Event | None:
    """The event that quotes a source line, or None if its text cannot be read."""
    text = sanitize_text(linecache.getline(file, line).strip(), 300)
    return {"event": "source.seen", "file": file, "line": line, "text": text} if text else None
