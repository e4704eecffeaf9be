"""What the reader adds to the events that it hands on. No line of a log has these fields."""

from typing import TypedDict

from graphlog.format.events import Event


class AboutCacheHits(TypedDict, total=False):
    """These are written into the lines that `logs.cache_hits` makes, so the reader decodes them
    too.
    """

    # On an event that another compile logged, and that stands in for a cache hit.
    borrowed_from_run: str
    hit_served_from_run: str  # on a cache.hit that such events follow
    hit_has_passes: bool  # whether they include the `passes` artifact
    # On a hit in the FX graph cache that is only a step of AOTAutograd's own lookup.
    hit_within_lookup: bool


class ReadEvent(Event, AboutCacheHits, total=False):
    missing_lines: int  # on run.finished: how many of the lines that it counts were not read
