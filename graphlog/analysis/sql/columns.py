"""The columns of the table `events`: the declared fields, then those of users' own events."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from graphlog.format.schema import field_types

EXTRA = "extra"  # a JSON object of the fields that can have no column
MAX_OWN_COLUMNS = 500
_SCALARS = {bool: "BOOLEAN", int: "BIGINT", float: "DOUBLE", str: "VARCHAR"}


@cache
def declared() -> dict[str, str]:
    return {name: _of_hint(hint) for name, hint in field_types().items()}


def of_rows(row_type: type) -> dict[str, str]:
    """The columns for the keys of a TypedDict."""
    return {name: _of_hint(hint) for name, hint in get_type_hints(row_type).items()}


def _of_hint(hint: Any) -> str:
    if get_origin(hint) is UnionType:  # every column can be NULL
        hint = get_args(hint)[0]
    if get_origin(hint) is list and get_args(hint)[0] in _SCALARS:
        return f"{_SCALARS[get_args(hint)[0]]}[]"
    return _SCALARS.get(hint, "JSON")


def _of_value(value: object) -> str:
    if type(value) is int and not -(2**63) <= value < 2**63:
        return "JSON"
    return _SCALARS.get(type(value), "JSON")


class Columns:
    """Learns users' fields from their events. A field whose values differ in type is JSON."""

    def __init__(self) -> None:
        self.overflow: set[str] = set()
        self._own: dict[str, set[str]] = {}
        self._taken = {*declared(), EXTRA}  # in lower case: SQL cannot tell `Size` from `size`

    def learn(self, events: Iterable[Mapping[str, Any]]) -> None:
        known = declared().keys()
        for event in events:
            for name in sorted(event.keys() - known):
                if name not in self._own and name not in self.overflow:
                    self._add_column(name)
                if name in self._own and event[name] is not None:
                    self._own[name].add(_of_value(event[name]))

    def _add_column(self, name: str) -> None:
        if (
            name
            and name.isprintable()
            and name.lower() not in self._taken
            and len(self._own) < MAX_OWN_COLUMNS
        ):
            self._taken.add(name.lower())
            self._own[name] = set()
        else:
            self.overflow.add(name)

    def types(self) -> dict[str, str]:
        types = dict(declared())
        for name, seen in self._own.items():
            types[name] = (
                min(seen)
                if len(seen) == 1
                else "DOUBLE"
                if seen == {"BIGINT", "DOUBLE"}
                else "JSON"
            )
        return types | ({EXTRA: "JSON"} if self.overflow else {})

    def with_extra(self, event: Mapping[str, Any]) -> dict[str, Any]:
        """The event with its overflow fields moved into `extra`."""
        extra = {name: value for name, value in event.items() if name in self.overflow}
        rest = {name: value for name, value in event.items() if name not in extra}
        return rest | {EXTRA: extra} if extra else rest
