"""Judges a node that was changed after its trace.

These are the rules about passes, for a pass that has no name.
"""

from __future__ import annotations

import re

from graphlog.analysis import wording
from graphlog.analysis.check.findings import Severity
from graphlog.analysis.check.rules.base import Rule, Subject
from graphlog.analysis.check.rules.passes import LOST, SWAPPED, WRONG_COPY
from graphlog.format.attributions import Located, missing, swapped
from graphlog.format.events import Event, Place

# Not such as a call to a part of the graph, which stands for many ops and so rightly has no label.
_ONE_OP = re.compile(
    r"aten\.|prims\.|torch\.(?:nn\.functional\.)?\w+$|_c10d|operator\.(?!getitem)|\w+\.\w+\.default$"
)


def judge(subject: Subject) -> tuple[Rule, Severity, str, Place | None] | None:
    node, now = subject.node, subject.traced
    if now["event"] == "node.inserted":
        return _inserted(now)
    if not node.was_relabelled or subject.repaired:
        return None
    if subject.role:
        if subject.owner is None or not subject.is_misattributed:
            return None
        message = (
            f"code that ran after the trace left {now['node']} with {wording.attribution(now)}"
        )
        return (
            WRONG_COPY,
            "error",
            f"{message}, but it belongs to {wording.owner(subject.owner)}",
            subject.owner,
        )
    if subject.owner is not None:
        return None  # it was wrong as traced, and the rule that says so judges it as it is now
    return _changed(now, node.created or now.get("before", {}), "it had")


def _inserted(now: Event) -> tuple[Rule, Severity, str, Place | None] | None:
    if "replaced" not in now or not _ONE_OP.match(now["target"]):
        return None
    return _changed(
        now,
        now["replaced"][0],
        f"it takes the place of {now['replaced'][0].get('node')}, which had",
    )


def _changed(
    now: Event, earlier: Located, had: str
) -> tuple[Rule, Severity, str, Place | None] | None:
    owner: Place = {key: earlier[key] for key in Place.__annotations__ if key in earlier}  # type: ignore[assignment]
    rule = LOST if "custom" in missing(now, [owner]) else SWAPPED if swapped(now, [owner]) else None
    if rule is None or (rule is SWAPPED and "owner" in now and not swapped(now, [now["owner"]])):
        return None
    message = (
        f"code that ran after the trace left {now['node']} with "
        f"{wording.labels(now.get('custom')) or 'no label'}"
    )
    return rule, "warning", f"{message}; {had} {wording.place(owner)}", now.get("owner") or owner
