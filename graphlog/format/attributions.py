"""Comparing and counting attributions.

The probes and the analysis both ask here, so they cannot disagree.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from graphlog.format.events import Event
from graphlog.format.labels import expected_labels, is_users, users_labels

Located = Mapping[str, Any]  # a Place, or an event with its fields
# As the log names them, and as people do.
ASPECTS = {"custom": "label", "module": "module", "line": "line"}
# The FX opcodes that do work.
COMPUTING = frozenset({"call_function", "call_method", "call_module"})
# The file names under which FX runs a graph's code.
GENERATED_FILES = ("<eval_with_key>", "fx_generated_")


def is_generated_file(file: str) -> bool:
    return any(mark in file for mark in GENERATED_FILES)


def is_compiled_autograds_file(file: str) -> bool:
    """Compiled autograd gives its nodes its own lines, which say nothing about the forward code
    behind them.
    """
    return file.endswith(("_dynamo/compiled_autograd.py", "_dynamo\\compiled_autograd.py"))


def within_module(module: str, pattern: str) -> bool:
    """Whether `module` is the one that the glob `pattern` names, or lies inside it."""
    return fnmatchcase(module, pattern) or fnmatchcase(module, pattern + ".*")


def value_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def count_labels(customs: Iterable[Mapping[str, Any] | None]) -> dict[str, dict[str, int]]:
    """Nodes by the user's label key and by the JSON text of its value."""
    counts: dict[str, dict[str, int]] = {}
    for custom in customs:
        for key, value in users_labels(custom).items():
            values, text = (
                counts.setdefault(key, {}),
                str(value) if type(value) is int else value_text(value),
            )
            values[text] = values.get(text, 0) + 1
    return counts


def aspect(place: Located, name: str) -> Any:
    """One of `ASPECTS`, falsy where the place has none."""
    if name == "custom":
        return users_labels(place.get("custom"))
    if name == "module":
        return place.get("module") or place.get("module_class")
    return (place.get("file"), place["line"]) if "line" in place else None


def changed_aspects(before: Located, now: Located) -> list[str]:
    return [
        name for name in ASPECTS if (aspect(now, name) or None) != (aspect(before, name) or None)
    ]


def sources_of(event: Event) -> Sequence[Located]:
    """What a pass's work on a node is to be measured against."""
    return [event["before"]] if "before" in event else event.get("replaced", ())


def missing(place: Located, sources: Sequence[Located]) -> list[str]:
    """The aspects that one of `sources` has and `place` lacks."""
    labels = place.get("custom", ())
    lost = (
        ["custom"]
        if any(k not in labels and is_users(k) for s in sources for k in s.get("custom", ()))
        else []
    )
    return lost + [
        n for n in ("module", "line") if not aspect(place, n) and any(aspect(s, n) for s in sources)
    ]


def swapped(place: Located, sources: Sequence[Located]) -> list[str]:
    """The label keys that `sources` have, and for which `place` has a value that none of
    them has.
    """
    theirs = [source.get("custom", {}) for source in sources]
    return [
        key
        for key, value in users_labels(place.get("custom")).items()
        if (values := [labels[key] for labels in theirs if key in labels]) and value not in values
    ]


def module_family(module: str) -> str:
    """`layers.*.mlp` for `layers.3.mlp`."""
    return ".".join("*" if part.isdecimal() else part for part in module.split("."))


def wrong_in_copy(copy: Event) -> list[str]:
    """What a node has after the copy step that its true owner has not. Empty if that is unknown."""
    if (owner := copy.get("owner")) is None or copy.get("dead"):
        return []
    labels, in_function = copy.get("custom"), copy.get("in_function")
    wrong = []
    if labels != owner.get("custom") or "written" in copy:
        kept = [*copy.get("kept", ()), *(labels or () if in_function else ())]
        expected = expected_labels(labels, owner.get("custom"), copy.get("written"), kept)
        wrong += ["custom"] if users_labels(labels) != expected else []
    if in_function or copy.get("role") in (None, "inner_backward"):
        return wrong  # only the labels of such a node are judged
    if "module" in copy and copy["module"] != owner.get("module"):
        wrong.append("module")
    lines = (copy.get("file"), copy.get("line")), (owner.get("file"), owner.get("line"))
    if "line" in copy and "line" in owner and lines[0] != lines[1]:
        wrong.append("line")
    return wrong
