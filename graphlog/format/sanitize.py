"""Turns any Python value into bounded JSON data, without running code that the value brings along.

No `repr`, `str`, iterator or property of a user's class is called: any of them could raise, run
tensor code or add a guard on a symbolic int.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import math
import pathlib
import sys
import types
import uuid
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Any

from graphlog.runtime import signals

MAX_TEXT = 1000
MAX_ITEMS = 100
MAX_DEPTH = 6
MAX_VALUES = 1000
CUT = "[cut]"

_SEQUENCES: tuple[Any, ...] = (list, tuple, deque, set, frozenset)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType)
_PRINTABLE = frozenset(
    {
        complex,
        range,
        decimal.Decimal,
        uuid.UUID,
        pathlib.PosixPath,
        pathlib.WindowsPath,
        datetime.date,
        datetime.timedelta,
    }
)


def sanitize_text(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) > limit:
        text = f"{text[:limit]}{CUT} {len(text) - limit} more characters"
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def sanitize(value: object) -> Any:
    return _Sanitizer().sanitize(value, 0)


def sanitize_labels(labels: object) -> dict[str, Any]:
    """A snapshot of a `custom` dict, which PyTorch shares between nodes and changes later."""
    if type(labels) is dict and len(labels) <= MAX_ITEMS:
        for key, value in labels.items():
            if not (
                _is_short_text(key)
                and ((type(value) is int and -1 <= value < 2**53) or _is_short_text(value))
            ):
                break
        else:
            return labels.copy()  # most labels are short texts and small integers
    sanitized = sanitize(labels)
    return sanitized if isinstance(sanitized, dict) else {"": sanitized}


def _is_short_text(value: object) -> bool:
    return type(value) is str and len(value) <= MAX_TEXT and value.isascii()


class _Sanitizer:
    def __init__(self) -> None:
        self._left = MAX_VALUES
        self._open: set[int] = set()

    def sanitize(self, value: Any, depth: int) -> Any:
        self._left -= 1
        try:
            return self._convert(value, type(value), depth)
        except Exception as error:  # such as a container that another thread is changing
            signals.reraise_if_interrupt(error)
            return f"<{_name(type(value))}>"

    def _convert(self, value: Any, kind: type, depth: int) -> Any:
        if value is None or kind is bool:
            return value
        if issubclass(kind, enum.Enum):
            return sanitize_text(f"{_name(kind)}.{value._name_}")
        if issubclass(kind, str):
            return sanitize_text(str.__str__(value))
        if issubclass(kind, int):
            number = int.__int__(value)
            bits = number.bit_length()
            return (
                number
                if bits < 64
                else str(number)
                if bits < 3000
                else f"{CUT} an integer of {bits} bits"
            )
        if issubclass(kind, float):
            real = float.__float__(value)
            return real if math.isfinite(real) else str(real)
        if kind is bytes or kind is bytearray:
            return sanitize_text(repr(value[: MAX_TEXT + 1]))
        if issubclass(kind, _NAMED):
            return f"<{_name(value)}>"
        if type(kind) is type and kind in _PRINTABLE:
            return sanitize_text(str(value))
        if (known := _library_value(value, kind)) is not None:
            return known
        if id(value) in self._open:
            return f"{CUT} a cycle"
        if depth >= MAX_DEPTH:
            return f"{CUT} deeper than {MAX_DEPTH} levels"
        self._open.add(id(value))
        try:
            return self._container(value, kind, depth + 1)
        finally:
            self._open.discard(id(value))

    def _container(self, value: Any, kind: type, depth: int) -> Any:
        if issubclass(kind, dict):
            return self._mapping(dict.items(value), dict.__len__(value), depth)
        for base in _SEQUENCES:
            if issubclass(kind, base):
                items = [
                    self.sanitize(x, depth)
                    for x in islice(base.__iter__(value), MAX_ITEMS)
                    if self._left > 0
                ]
                if base in (set, frozenset):
                    items.sort(key=repr)
                more = base.__len__(value) - len(items)
                return [*items, f"{CUT} {more} more items"] if more > 0 else items
        state = _stored_attributes(value, kind)
        return (
            {"": f"<{_name(kind)}>", **self._mapping(state, len(state), depth)}
            if state
            else f"<{_name(kind)}>"
        )

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], size: int, depth: int) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, item in islice(pairs, MAX_ITEMS):
            if self._left <= 0 and depth > 1:  # one huge label must not push out its neighbours
                break
            name = self.sanitize(key, depth)
            name = name if isinstance(name, str) else sanitize_text(repr(name))
            while name in result:  # 1 and "1" are different keys
                name += "'"
            result[name] = self.sanitize(item, depth)
        if size > len(result):
            result[CUT] = f"{size - len(result)} more items"
        return result


def _name(named: Any) -> str:
    is_class = issubclass(type(named), type)
    return sanitize_text(
        type.__dict__["__qualname__"].__get__(named) if is_class else named.__qualname__
    )


def _stored_attributes(value: object, kind: type) -> list[tuple[str, object]]:
    """The public attributes that an object stores, read through the interpreter's own descriptors
    only.
    """
    state: list[tuple[str, object]] = []
    if issubclass(kind, types.ModuleType):
        return state
    for base in type.__dict__["__mro__"].__get__(kind):
        for name, slot in type.__dict__["__dict__"].__get__(base).items():
            if name == "__dict__" and type(slot) in (
                types.GetSetDescriptorType,
                types.MemberDescriptorType,
            ):
                state += islice(dict.items(slot.__get__(value)), 2 * MAX_ITEMS)
            elif type(slot) is types.MemberDescriptorType:
                try:
                    state.append((name, slot.__get__(value)))
                except AttributeError:
                    continue
    return [(name, item) for name, item in state if type(name) is str and not name.startswith("_")]


def _library_value(value: Any, kind: type) -> Any:
    """A short description of a torch or NumPy value; None for anything else."""
    if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.number | numpy.bool_):
        item = numpy.generic.item(value)
        return sanitize(item) if type(item) in (bool, int, float, complex) else f"<{_name(kind)}>"
    if not (torch := sys.modules.get("torch")):
        return None
    if kind is torch.Tensor or kind is torch.nn.Parameter:
        with torch._C.DisableTorchFunction():  # a tracer's mode would count these reads as calls
            return f"<{_name(kind)} {value.dtype} {list(value.shape)}>"
    if issubclass(
        kind,
        (
            torch.Tensor,
            torch.SymInt,
            torch.SymFloat,
            torch.SymBool,
            torch.nn.Module,
            torch.fx.Proxy,
        ),
    ):
        return f"<{_name(kind)}>"
    if kind is torch.fx.Node:
        return sanitize_text(value.name)
    if issubclass(
        kind, (torch.dtype, torch.device, torch.layout, torch.memory_format, torch._ops.OpOverload)
    ):
        return str(value)
    return None
