"""Writes down sizes that may be symbolic.

It reads their expressions and never evaluates one, so it adds no guard.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import torch

from graphlog.format.events import Event, Storage
from graphlog.probes import torch_api


@lru_cache(maxsize=1024)
def _text(expression: Any) -> str:
    """sympy is slow to print, and the layers of a model repeat a few expressions."""
    return str(expression.expand())


def shape_of(tensor: Any) -> list[int | str]:
    return [size if type(size) is int else _symbolic_size(size.node.expr) for size in tensor.shape]


def _symbolic_size(expression: Any) -> int | str:
    return int(expression) if expression.is_Integer else _text(expression)


class Sizes:
    """For one graph. It collects the traced value of each dynamic size that it names."""

    def __init__(self) -> None:
        self._symbols: dict[str, int] = {}

    def fields(self) -> Event:
        return {"symbol_values": self._symbols} if self._symbols else {}

    def storage_of(self, name: str, kind: str, tensor: Any) -> Storage:
        size = tensor.untyped_storage().nbytes()
        if isinstance(size, torch.SymInt):
            return self.storage(name, kind, size.node.expr, size.node.shape_env)
        return {"name": name, "kind": kind, "bytes": size}

    def storage(self, name: str, kind: str, size: Any, shape_env: Any) -> Storage:
        """`size` is an int or a sympy expression. One that depends on data has no traced value."""
        storage: Storage = {"name": name, "kind": kind}
        if symbols := getattr(size, "free_symbols", None):
            traced = torch_api.traced_values(shape_env)
            values = {symbol: traced[symbol] for symbol in symbols if symbol in traced}
            self._symbols.update({symbol.name: int(value) for symbol, value in values.items()})
            storage["expression"] = _text(size)
            if len(values) < len(symbols):
                return storage
            size = size.xreplace(values)
        storage["bytes"] = int(size)
        return storage
