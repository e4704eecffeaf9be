"""The step and its peak for the page, in the lines and sentences that the commands print."""

from __future__ import annotations

from math import inf
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Breakdown, Grouping
from graphlog.analysis.memory.answer import Memory
from graphlog.analysis.memory.peak import KINDS
from graphlog.analysis.profile.result import Profile
from graphlog.analysis.profile.shares import MEANINGS
from graphlog.reporters.html.packing import Blobs
from graphlog.reporters.text import memory as memory_text
from graphlog.reporters.text import profile as profile_text
from graphlog.reporters.text.breakdown import Unit, duration, lines_of
from graphlog.runtime.sizes import size

_MAX_LINES = 200  # under one parent


def step_view(profile: Profile, against: Profile | None) -> dict[str, Any]:
    before = against.per_step(Grouping()) if against else None
    changes = profile_text.change(profile, against) if against else ()
    slowest = [profile_text.slowest_rank(profile)] if profile.ranks[1:] else []
    return {
        "sentences": [*profile_text.heading(profile), *changes, *slowest],
        "interruptions": list(profile_text.interruptions(profile, against, _MAX_LINES)),
        "ranks": [{"rank": rank.rank, "course": rank.course} for rank in profile.ranks],
        "timeline": profile_text.timeline_rows(profile) if profile.timeline.span else [],
        "tree": _tree(profile.per_step(Grouping()), duration, before),
    }


def peak_view(memory: Memory, against: Memory | None, blobs: Blobs) -> dict[str, Any] | None:
    if (peak := memory.peak) is None:
        return None
    before = memory.comparable_peak(against)
    allocations = memory.step.allocations if memory.step else peak.live
    start = min((each.start for each in allocations if each.start != -inf), default=0)
    # Many allocations are alike, so each names its description by number.
    details: dict[tuple[str | None, ...], int] = {}
    rows = []
    for each in allocations:
        place = each.module, wording.line_of(each.owner or {})
        detail = (each.kind, each.description or each.op, *place, each.graph, each.node)
        times = [None if abs(time) == inf else time - start for time in (each.start, each.end)]
        rows.append([*times, each.bytes, details.setdefault(detail, len(details))])
    plans = memory.advice.trade_off if memory.advice else []
    return {
        "sentences": memory_text.headline(memory, before),
        "notes": peak.notes,
        "kinds": KINDS,
        "time": peak.time - start if memory.step else None,
        "blob": blobs.add({"allocations": rows, "details": list(details)}),
        "tree": _tree(
            peak.breakdown(Grouping()), size, before.breakdown(Grouping()) if before else None
        ),
        "tradeOff": [
            {
                "cells": [size(plan.peak), duration(plan.added_time), memory_text.modules_of(plan)],
                "warnings": list(memory_text.warning_for(memory.advice, plan)),
                "code": "\n".join(memory_text.code_for(plan)),
            }
            for plan in plans
            if plan.modules and memory.advice
        ],
    }


def _tree(breakdown: Breakdown, unit: Unit, against: Breakdown | None) -> dict[str, Any]:
    heading, lines = lines_of(breakdown, unit, against, _MAX_LINES)
    return {
        "heading": heading[:-1],
        "lines": [
            line._asdict() | {"cells": line.cells[:-1], "meaning": MEANINGS.get(line.name)}
            for line in lines
        ],
    }
