"""The top of the overview: the result, which run it is about, and what was not seen of that run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Group
from graphlog.analysis.coverage import Coverage
from graphlog.reporters.text.conclusion import counts_by_severity, runs_judged


def heading(
    groups: Sequence[Group], check: Check, coverage: Coverage, is_profiled: bool
) -> dict[str, Any]:
    gaps = coverage.gaps() if is_profiled else coverage.gaps_or_no_graph()
    severities = {group.first["severity"] for group in groups}
    is_doubtful = "warning" in severities or gaps or coverage.fallbacks
    return {
        "conclusion": _conclusion(groups, coverage),
        "isIncomplete": bool(gaps),
        "tone": "error" if "error" in severities else "warning" if is_doubtful else "good",
        "run": "; ".join(runs_judged(coverage)) or "an unknown run",
        "gaps": [gap._asdict() for gap in gaps],
        "caveats": [
            caveat for caveat in check.caveats(coverage) if not caveat.startswith("not seen: ")
        ],
    }


def _conclusion(groups: Sequence[Group], coverage: Coverage) -> str:
    """Shorter than the last line of `check`.

    The gaps are listed under it, and each graph gives its own node count.
    """
    counts = counts_by_severity(groups).values()
    if not counts and not coverage.saw_a_graph:
        return "nothing to check"
    on_ranks = f" on {wording.ranks(coverage.ranks)}" if len(coverage.ranks) > 1 else ""
    if coverage.gaps_or_no_graph():
        return (
            f"incomplete: {', '.join(counts) or 'nothing wrong'} in the part that was "
            f"seen{on_ranks}"
        )
    scope = (
        " in the code that was compiled"
        if coverage.fallbacks
        else ""
        if counts
        else " in the whole run"
    )
    return f"{', '.join(counts) or 'no errors'}{scope}{on_ranks}"
