"""The `events` and `modules` settings, as a test on an event."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from graphlog.format.attributions import Located, within_module
from graphlog.format.events import Event


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    wanted = [pattern for pattern in patterns if not pattern.startswith("-")]
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("-")]

    @lru_cache(maxsize=4096)
    def matches(name: str) -> bool:
        if any(within_module(name, pattern) for pattern in unwanted):
            return False
        return not wanted or any(within_module(name, pattern) for pattern in wanted)

    return matches


def _module_of(event: Event) -> str:
    """A node that lost its module counts as part of the module that it should have: the user is
    looking for it.
    """
    places: list[Located] = [
        event.get("owner", {}),
        event,
        event.get("before", {}),
        *event.get("replaced", ()),
    ]
    return next((place["module"] for place in places if "module" in place), "")


def event_filter(events: Sequence[str], modules: Sequence[str]) -> Callable[[Event], bool] | None:
    """Returns None if the settings leave nothing out."""
    if not events and not modules:
        return None
    name_matches, module_matches = _matcher(events), _matcher(modules)

    def is_wanted(event: Event) -> bool:
        return name_matches(event["event"]) and (
            "node" not in event or module_matches(_module_of(event))
        )

    return is_wanted
