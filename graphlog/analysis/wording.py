"""Formats places, labels and lists for messages."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

from graphlog.format.attributions import Located
from graphlog.format.events import Owner
from graphlog.format.labels import users_labels

_as_json = json.JSONEncoder(ensure_ascii=False).encode


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ss') else 's'}"


def labels(custom: Mapping[str, Any] | None) -> str:
    pairs = [f"{key}={_as_json(value)}" for key, value in users_labels(custom).items()]
    return (
        "{" + ", ".join(pair if len(pair) <= 120 else pair[:119] + "…" for pair in pairs) + "}"
        if pairs
        else ""
    )


def short_path(file: str) -> str:
    """Relative to the working folder or to site-packages, where the file is in either."""
    return _inside_package(file).removeprefix(os.getcwd() + os.sep)


@lru_cache(maxsize=1024)
def _inside_package(file: str) -> str:
    return re.split(r"(?:site|dist)-packages[/\\]", file)[-1]


def line_of(place: Located) -> str:
    return f"{short_path(place['file'])}:{place.get('line', '?')}" if place.get("file") else ""


def module_of(place: Located) -> str:
    module, kind = place.get("module"), place.get("module_class")
    if modules := cast(Owner, place).get("modules"):
        module = " or ".join(modules) if len(modules) < 4 else f"one of {some(modules, 3)}"
    return f"{module} ({kind})" if module and kind else str(module or kind or "")


def attribution(place: Located) -> str:
    """Labels and module, such as `{stage=1} in layers.0 (Block)`."""
    module = module_of(place)
    return (labels(place.get("custom")) or "no label") + (f" in {module}" if module else "")


def place(where: Located) -> str:
    return attribution(where) + (f" at {line}" if (line := line_of(where)) else "")


def owner(where: Located) -> str:
    """Like `place`, but without the words "no label"."""
    return re.sub(r"^no label (?:in |at )", "", place(where))


def some(names: Sequence[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def ranks(numbers: Iterable[int]) -> str:
    """Such as `ranks 0-3,7`."""
    spans: list[list[int]] = []
    ordered = sorted(set(numbers))
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return f"rank{'s' * (len(ordered) > 1)} " + ",".join(
        str(a) if a == b else f"{a}-{b}" for a, b in spans
    )
