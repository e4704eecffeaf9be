"""Makes a graph small enough to embed: repeated values are kept once, and the rest is
compressed.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Hashable
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T", bound=Hashable)


class Table(Generic[T]):
    """Numbers distinct values in the order met. 0 is `empty`."""

    def __init__(self, empty: T) -> None:
        self._numbers = {empty: 0}

    def number(self, value: T) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def values(self) -> list[T]:
        return list(self._numbers)


class Blobs:
    """Pieces of data that the page unpacks only when it needs them."""

    def __init__(self) -> None:
        self.packed: list[str] = []

    def add(self, data: object) -> int:
        self.packed.append(base64.b64encode(zlib.compress(msgspec.json.encode(data))).decode())
        return len(self.packed) - 1
