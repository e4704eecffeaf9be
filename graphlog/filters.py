"""The `events` and `modules` settings, as a test on an event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from graphlog.events import Event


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


def event_filter(events: Sequence[str], modules: Sequence[str]) -> Callable[[Event], bool] | None:
    """None when everything passes."""
    if not events and not modules:
        return None
    name_passes, module_passes = _matcher(events), _matcher(modules)

    def passes(event: Event) -> bool:
        if not name_passes(event["event"]):
            return False
        # The owner comes first: a node that lost its module is the very one that the user is looking for.
        return "node" not in event or module_passes(event.get("owner", {}).get("module") or event.get("module", ""))

    return passes
