"""A pass that a user marks with `watch_pass`."""

from __future__ import annotations

from collections.abc import Sequence

from graphlog.probes.passes import runs
from graphlog.probes.passes.runs import PassRun, graphs_in
from graphlog.probes.repair import followed_graphs


def start(name: str, arguments: Sequence[object]) -> PassRun:
    followed_graphs.read(graphs_in(arguments), "watch_pass")
    return PassRun(name, "user").enter(graphs_in(arguments))


def end(run: PassRun, result: object, error: BaseException | None) -> None:
    """Compares the graphs that the pass was given, and those that it returned.

    If it returned none, those it traced.
    """
    made = list(graphs_in(result)) or [
        graph for graph, kind in run.traces if kind in ("make_fx", "symbolic_trace")
    ]
    given = run.roots
    run.leave([(root, "rebuilt") for root in (*given, *made)], error)
    for root in () if error else made or given:
        runs.report_stage("user", root, run.name)
    followed_graphs.read((*given, *made), "watch_pass")
