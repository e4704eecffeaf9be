"""Writes sizes and tensor types for people."""

from __future__ import annotations

from collections.abc import Sequence

from graphlog.analysis import wording
from graphlog.runtime.sizes import size

COPIES = {
    "weight_cast": "a cast copy of a weight",
    "weight_copy": "Inductor's copy of a weight",
    "input_copy": "Inductor's copy of an input",
}


def exact_size(count: int | None, expression: str | None = None) -> str:
    """Such as `1.50 KiB (1,536 bytes)`."""
    if count is None:
        return f"{expression} bytes, which depends on the data" if expression else "of unknown size"
    if expression:
        return f"{size(count)} as traced ({expression} bytes)"
    return f"{size(count)} ({count:,} bytes)" if count >= 1024 else wording.plural(count, "byte")


def tensor_type(dtype: str, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"
