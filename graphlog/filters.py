"""The `events` and `modules` settings, as a test on an event."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from graphlog.encoding import Draft, fields_in


def within_module(module: str, pattern: str) -> bool:
    """Whether `module` is the one that the glob `pattern` names, or lies inside it."""
    return fnmatchcase(module, pattern) or fnmatchcase(module, pattern + ".*")


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    wanted = [pattern for pattern in patterns if not pattern.startswith("-")]
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("-")]

    @lru_cache(maxsize=4096)
    def matches(name: str) -> bool:
        if any(within_module(name, pattern) for pattern in unwanted):
            return False
        return not wanted or any(within_module(name, pattern) for pattern in wanted)

    return matches


def event_filter(events: Sequence[str], modules: Sequence[str]) -> Callable[[Draft], bool] | None:
    """None when everything passes."""
    if not events and not modules:
        return None
    name_passes, module_passes = _matcher(events), _matcher(modules)

    def passes(draft: Draft) -> bool:
        name, module, fields = draft
        if not name_passes(name):
            return False
        if module is None or not modules:
            return True
        event = fields_in(fields)
        # A node that lost its module is the very one that the user is looking for.
        places: list[Mapping[str, Any]] = [event.get("owner", {}), event, event.get("before", {})]
        places += event.get("replaced", ())
        return module_passes(next((place["module"] for place in places if "module" in place), ""))

    return passes
