"""Writes a number of bytes for people, and reads one that a person wrote."""

from __future__ import annotations

import re
from decimal import Decimal

from graphlog.runtime.errors import GraphlogError

_SIZE = re.compile(r"([0-9]{1,24}(?:\.[0-9]{1,24})?(?:e[0-9]{1,2})?) *(?:([kmgt])(i?))?b?")
_DIGIT_SEPARATOR = re.compile(r"_|,(?=[0-9]{3}(?![0-9]))")


def size(count: float) -> str:
    """Bytes, in the binary units of PyTorch's out-of-memory message."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count:.0f} B"


def parse_size(text: str) -> int:
    """Bytes. `GB` and `G` are powers of 1000, and `GiB` and `Gi` are powers of 1024."""
    match = _SIZE.fullmatch(_DIGIT_SEPARATOR.sub("", text.strip().lower()))
    if not match:
        raise GraphlogError(f"{text!r} is not a size, such as 786432, 500MB or 1.5GiB")
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if is_binary else 1000) ** power)
