"""The last lines of `check`: which run was judged, what was not seen, and the result."""

from __future__ import annotations

from collections.abc import Sequence

from graphlog.analysis import wording
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import SEVERITIES, Group
from graphlog.analysis.coverage import Coverage
from graphlog.reporters.text.terminal import Paint
from graphlog.runtime.stderr import printable


def closing_lines(
    groups: Sequence[Group], check: Check, coverage: Coverage, paint: Paint
) -> list[str]:
    last = conclusion(groups, check, coverage)
    caveats = [
        caveat
        for caveat in check.caveats(coverage)
        if caveat.removeprefix("not seen: ") not in last
    ]
    return [*map(printable, [*runs_judged(coverage), *caveats]), paint(printable(last), "bold")]


def runs_judged(coverage: Coverage) -> list[str]:
    """A capture's id would tell the user nothing."""
    if coverage.run.is_capture:
        return []
    return [f"run {run} was recorded at {time}" for run, time in coverage.runs().items()]


def counts_by_severity(groups: Sequence[Group]) -> dict[str, str]:
    """Such as `1 error (28 nodes)`, for errors and for warnings if there are any."""
    counts: dict[str, str] = {}
    for severity in SEVERITIES[:2]:
        if same := [group for group in groups if group.first["severity"] == severity]:
            nodes = wording.plural(sum(group.count for group in same), "node")
            counts[severity] = f"{wording.plural(len(same), severity)} ({nodes})"
    return counts


def conclusion(groups: Sequence[Group], check: Check, coverage: Coverage) -> str:
    """It says "no errors" only of a run that has no gap.

    Otherwise it ends with a gap's cause and remedy.
    """
    counts = counts_by_severity(groups)
    gaps = [] if "error" in counts else coverage.gaps_or_no_graph()
    fallbacks = coverage.not_compiled()[:1]
    if not counts and not coverage.saw_a_graph:
        return "nothing to check: " + "; ".join([*fallbacks, str(gaps[0])])
    scope = f"{wording.plural(coverage.graphs, 'graph')} ({wording.plural(check.nodes, 'node')})"
    if not coverage.graphs:
        scope = wording.plural(check.nodes, "node")
    on_ranks = f" on {wording.ranks(coverage.ranks)}" if len(coverage.ranks) > 1 else ""
    found = ", ".join(counts.values()) or ("nothing wrong" if gaps else "no errors")
    result = "; ".join([f"{found} in {scope}{on_ranks}", *fallbacks])
    return f"incomplete: {result}, but {gaps[0]}" if gaps else result
