"""Writes sizes and tensor types for people, and reads a size that a person wrote."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

from graphlog.analysis import wording
from graphlog.runtime.errors import GraphlogError

COPIES = {
    "weight_cast": "a cast copy of a weight",
    "weight_copy": "Inductor's copy of a weight",
    "input_copy": "Inductor's copy of an input",
}
_SIZE = re.compile(r"([0-9]{1,24}(?:\.[0-9]{1,24})?(?:e[0-9]{1,2})?) *(?:([kmgt])(i?))?b?")


def size(count: float) -> str:
    """Bytes, in the binary units of PyTorch's out-of-memory message."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count:.0f} B"


def exact_size(count: int | None, expression: str | None = None) -> str:
    """Such as `1.50 KiB (1,536 bytes)`."""
    if count is None:
        return f"{expression} bytes, which depends on the data" if expression else "of unknown size"
    if expression:
        return f"{size(count)} as traced ({expression} bytes)"
    return f"{size(count)} ({count:,} bytes)" if count >= 1024 else wording.plural(count, "byte")


def tensor_type(dtype: str, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def parse_size(text: str) -> int:
    """Bytes. `GB` and `G` are powers of 1000, and `GiB` and `Gi` are powers of 1024."""
    if not (
        match := _SIZE.fullmatch(re.sub(r"_|,(?=[0-9]{3}(?![0-9]))", "", text.strip().lower()))
    ):
        raise GraphlogError(f"{text!r} is not a size, such as 786432, 500MB or 1.5GiB")
    number, prefix, is_binary = match.groups()
    return int(
        Decimal(number)
        * (1024 if is_binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
    )
