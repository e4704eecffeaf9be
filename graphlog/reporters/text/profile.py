"""The table that `profile` prints."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.profile.result import Profile
from graphlog.reporters.text import breakdown
from graphlog.reporters.text.breakdown import DEFAULT_LIMIT, duration
from graphlog.reporters.text.table import table
from graphlog.runtime.stderr import printable

_MAX_RANKS = 8


def render(
    profile: Profile, grouping: Grouping, against: Profile | None = None, limit: int = DEFAULT_LIMIT
) -> str:
    before = against.per_step(grouping) if against else None
    blocks = [
        [_heading(profile) + (f", against {_extent(against)}" if against else "")],
        breakdown.render(profile.per_step(grouping), duration, before, limit),
        list(_ranks(profile)),
        [
            *profile.notes,
            *(f"In the run before: {note}" for note in (against.notes if against else ())),
        ],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def _heading(profile: Profile) -> str:
    return (
        f"{'GPU' if profile.device == 'cuda' else 'CPU'} time per step, the mean of "
        f"{_extent(profile)}"
    )


def _extent(profile: Profile) -> str:
    steps = wording.plural(max(profile.steps.values()), "step")
    return f"{steps} on {wording.ranks(profile.steps)}" if set(profile.steps) != {0} else steps


def _ranks(profile: Profile) -> Iterator[str]:
    if len(ranks := profile.ranks()) < 2:
        return
    times = {
        rank["rank"]: (
            (rank["total"] - rank["communication"]) / rank["steps"],
            rank["communication"] / rank["steps"],
        )
        for rank in ranks
    }
    slowest_first = sorted(times, key=lambda rank: -times[rank][0])
    rows = [[str(rank), *map(duration, times[rank])] for rank in slowest_first[:_MAX_RANKS]]
    yield from table([["rank", "compute", "communication"], *rows], right_aligned=range(3))
    slowest, fastest = profile.slowest_rank(), slowest_first[-1]
    lead = duration(times[slowest][0] - times[fastest][0])
    yield (
        f"The slowest is rank {slowest}: it computes for {lead} a step longer than rank "
        f"{fastest}, the fastest."
    )
