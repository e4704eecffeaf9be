"""`graphlog check`."""

from __future__ import annotations

import argparse
import sys

from graphlog.analysis import wording
from graphlog.analysis.check import baseline
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import grouped
from graphlog.analysis.coverage import Coverage, Gap
from graphlog.cli import common
from graphlog.reporters.text import check as check_text
from graphlog.reporters.text.conclusion import runs_judged
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import say


def _rules(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    for option, text in (
        ("--select", "report only these rules"),
        ("--ignore", "leave these rules out"),
    ):
        parser.add_argument(
            option, type=_rules, action="extend", default=[], metavar="RULES", help=text
        )
    parser.add_argument(
        "--baseline", metavar="FILE", help="leave out the findings known in this file"
    )
    parser.add_argument(
        "--write-baseline", metavar="FILE", help="keep today's findings in this file, and exit 0"
    )
    parser.add_argument("--notes", action="store_true", help="show notes in full")
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    check = Check(args.select, args.ignore)
    if args.write_baseline:
        return _write_baseline(check, args, reading)
    new = baseline.NewFindings(baseline.read(args.baseline) if args.baseline else set())
    coverage = Coverage(reading.open(args.logs))
    findings = new.filter(check.findings(coverage.run))
    if args.json:
        check_text.print_json(findings, lambda: _totals(check, coverage, new))
    else:
        groups = grouped(findings)
    gap = None if new.errors else _deciding_gap(coverage, args.allow_partial)
    reading.answered(coverage.gaps(), printed=True)
    if not args.json:
        if new.baselined:
            print(f"left out: {wording.plural(new.baselined, 'node')} known in the baseline")
        notes = args.notes or bool(args.select)
        print(check_text.render(groups, check, coverage, common.painter(sys.stdout), notes=notes))
    elif gap:
        say(f"{'incomplete' if coverage.saw_a_graph else 'nothing to check'}: {gap}")
    return ExitStatus.FOUND if new.errors else ExitStatus.NO_ANSWER if gap else ExitStatus.OK


def _deciding_gap(coverage: Coverage, allow_partial: bool) -> Gap | None:
    """--allow-partial accepts a part of a run, and never none of it."""
    if allow_partial and coverage.saw_a_graph:
        return None
    return next(iter(coverage.gaps_or_no_graph()), None)


def _totals(check: Check, coverage: Coverage, new: baseline.NewFindings) -> dict[str, object]:
    hits = [
        {"compile_id": c, "cache": cache, "ranks": sorted(r)}
        for (c, cache), r in coverage.cache_hits.items()
    ]
    no_graph = coverage.why_no_graph()
    return {
        "graphs": coverage.graphs,
        "nodes": check.nodes,
        "baselined": new.baselined,
        "cache_hits": hits,
        "caveats": check.caveats(coverage),
        "gaps": [gap._asdict() for gap in coverage.gaps_or_no_graph()],
        "runs": [{"run": run, "recorded_at": time} for run, time in coverage.runs().items()],
        "unreadable": coverage.run.problems,
        "nothing_to_check": no_graph.cause if no_graph and not new.errors else None,
    }


def _write_baseline(check: Check, args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    """Refuses a partial run even with --allow-partial, because the known findings of the other
    parts would be lost.
    """
    path = args.write_baseline
    coverage = Coverage(reading.open(args.logs))
    findings = list(check.findings(coverage.run))
    if gaps := coverage.gaps_or_no_graph():
        problem = "a part of the run was not seen" if coverage.saw_a_graph else "nothing to check"
        raise GraphlogError(
            f"{problem}, so {path} is left as it is: {gaps[0]}", ExitStatus.NO_ANSWER
        )
    count = wording.plural(baseline.write(path, findings), "known finding")
    say("; ".join([f"wrote {count} to {path}", *runs_judged(coverage)]))
    return ExitStatus.OK
