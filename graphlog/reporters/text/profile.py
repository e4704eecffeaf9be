"""What `profile` prints. The report shows the same sentences."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import fmean

from graphlog.analysis import wording
from graphlog.analysis.breakdown import FLOPS, Grouping, Sums
from graphlog.analysis.profile.result import Profile
from graphlog.reporters.text import breakdown
from graphlog.reporters.text.breakdown import DEFAULT_LIMIT, duration, scaled
from graphlog.reporters.text.table import table
from graphlog.runtime.stderr import printable

_MAX_RANKS, _MAX_CAUSES = 8, 5


def render(
    profile: Profile, grouping: Grouping, against: Profile | None = None, limit: int = DEFAULT_LIMIT
) -> str:
    before = against.per_step(grouping) if against else None
    notes_before = [f"In the run before: {note}" for note in against.notes] if against else []
    blocks = [
        [*heading(profile), *(change(profile, against) if against else ())],
        list(table(timeline_rows(profile), right_aligned=range(1, 3), max_width=72))
        if profile.timeline.span
        else [],
        breakdown.render(profile.per_step(grouping), duration, before, limit),
        list(_ranks(profile)),
        [*interruptions(profile, against, limit), *profile.notes, *notes_before],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def heading(profile: Profile) -> Iterator[str]:
    durations, ranks = profile.durations, [rank.rank for rank in profile.ranks]
    on_ranks = f" on {wording.ranks(ranks)}" if ranks != [0] else ""
    if profile.unit == "trace":
        yield f"The trace shows no loop. All of it takes {duration(fmean(durations))}{on_ranks}."
    else:
        count = max(len(rank.durations) for rank in profile.ranks)
        line = f"A {profile.unit} takes {duration(fmean(durations))} of wall time{on_ranks}"
        if count > 1:
            spread = f"{duration(min(durations))} to {duration(max(durations))}"
            line += f" (the mean of {count:,}, from {spread})"
        yield line + (
            f": {profile.contents}." if profile.contents and profile.unit == "step" else "."
        )
    if profile.device != "cpu":
        yield what_limits(profile)
    time = profile.timeline.span if profile.device != "cpu" else sum(durations)
    flops = sum(row.get(FLOPS, 0) for row in profile.breakdown(Grouping("op")).rows.values())
    if flops and time:
        rate = flops / time * 1e6
        line = f"It computes {scaled(flops / profile.steps, 'FLOP')}, at {scaled(rate, 'FLOP/s')}"
        if peak := profile.peak_flops:
            line += f", which is {rate / peak:.1%} of the device's peak of {scaled(peak, 'FLOP/s')}"
        yield line + "."


def what_limits(profile: Profile) -> str:
    timeline, device = profile.timeline, "XPU" if profile.device == "xpu" else "GPU"
    exposed, span = timeline.exposed_communication, timeline.span or 1
    time, sentence = max(
        (timeline.busy - exposed, "computes for {} of the time, so its kernels set the pace"),
        (timeline.idle, "is idle for {} of the time, so the CPU sets the pace"),
        (exposed, "only communicates for {} of the time, so communication sets the pace"),
    )
    return f"The {device} {sentence.format(f'{time / span:.0%}')}."


def change(profile: Profile, against: Profile) -> Iterator[str]:
    now, before = profile.per_step(Grouping()), against.per_step(Grouping())
    difference = duration(abs(now.total - before.total))
    subject = "It" if profile.device == "cpu" else "The time of its kernels"
    verb = "takes" if profile.device == "cpu" else "is"
    words = f"{difference} {'more' if now.total > before.total else 'less'}"
    line = f"{subject} {verb} {words} than the {duration(before.total)} of the run before"
    is_noise = now.is_noise(now.total, before.total, now.noise_with(before, "total"))
    yield line + (", which is within the noise." if is_noise else ".")
    if profile.contents != against.contents:
        yield f"A {against.unit} of the run before held {against.contents or 'other work'}."


def interruptions(profile: Profile, against: Profile | None, limit: int) -> Iterator[str]:
    before = against.interruptions if against else profile.interruptions
    lines = [f"new: {line}" for line in profile.interruptions if line not in before]
    lines += [f"gone: {line}" for line in before if line not in profile.interruptions]
    lines += [line for line in profile.interruptions if line in before]
    yield from lines[:limit]
    if lines[limit:]:
        yield f"({len(lines) - limit:,} more; see --limit)"


def timeline_rows(profile: Profile) -> list[list[str]]:
    timeline = profile.timeline

    def row(name: str, time: float) -> list[str]:
        return [name, duration(time / profile.steps), f"{time / timeline.span:.1%}"]

    def causes(times: Sums, indent: str) -> list[list[str]]:
        largest = list(times.largest_first().items())[:_MAX_CAUSES]
        return [row(indent + cause, time) for cause, time in largest]

    rows = [["timeline", "time", "share"], row("busy", timeline.busy)]
    if timeline.exposed_communication:
        rows.append(row("  exposed communication", timeline.exposed_communication))
        rows += causes(timeline.exposed_by_cause, "    ")
    rows.append(row("idle, while the CPU is in", timeline.idle))
    rows += causes(timeline.idle_by_cause, "  ")
    return rows


def _ranks(profile: Profile) -> Iterator[str]:
    if len(profile.ranks) < 2:
        return
    slowest_first = sorted(profile.ranks, key=lambda rank: -rank.own_time)
    rows = [
        [
            str(rank.rank),
            duration(rank.own_time),
            duration(rank.communication / len(rank.durations)),
        ]
        for rank in slowest_first[:_MAX_RANKS]
    ]
    yield from table([["rank", "own time", "communication"], *rows], right_aligned=range(3))
    yield slowest_rank(profile)


def slowest_rank(profile: Profile) -> str:
    slowest, fastest = profile.slowest, min(profile.ranks, key=lambda rank: rank.own_time)
    lead = duration(slowest.own_time - fastest.own_time)
    extra = [f"{name} (+{duration(time)})" for name, time in profile.extra_time().items()][:3]
    return (
        f"The others wait for rank {slowest.rank}, whose own time is {lead} longer than that of "
        f"rank {fastest.rank}." + (f" Its extra time is in {', '.join(extra)}." if extra else "")
    )
