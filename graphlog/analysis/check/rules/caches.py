"""Code that a cache served, although the labels have changed since it was compiled."""

from __future__ import annotations

from graphlog.analysis import wording
from graphlog.analysis.check.rules.base import declare
from graphlog.logs.model import OtherLabels

STALE_CACHE = declare(
    "stale-cache",
    "error",
    "a cache served code that was compiled under other labels",
    "Labels are no part of PyTorch's cache keys. After you edit one, the cache still serves the "
    "code that was compiled before, and no pass that acts on labels sees the change.",
    "Run with GRAPHLOG_FRESH=1, which bypasses the caches, or delete Inductor's cache folder.",
)


def describe_stale_code(stale: OtherLabels, run: str | None) -> str:
    then, today = (
        wording.labels(labels) if labels else "no labels" for labels in (stale.then, stale.today)
    )
    subject = "it has" if stale.node else "the compiled call is made under"
    return f"{subject} {today}, but a cache served the code that run {run} compiled with {then}"
