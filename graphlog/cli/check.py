"""`graphlog check`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Iterator

from graphlog.analysis import baseline, wording
from graphlog.analysis.check import Check
from graphlog.analysis.check_text import render
from graphlog.analysis.findings import Finding, grouped
from graphlog.cli import common
from graphlog.notices import say


def _rules(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    for option, text in (("--select", "report only these rules"), ("--ignore", "leave these rules out")):
        parser.add_argument(option, type=_rules, action="extend", default=[], metavar="RULES", help=text)
    parser.add_argument("--baseline", metavar="FILE", help="leave out the findings known in this file")
    parser.add_argument("--write-baseline", metavar="FILE", help="keep today's findings in this file, and exit 0")
    parser.add_argument("--notes", action="store_true", help="show notes in full")
    common.add_json(parser)


class _Tally:
    """Leaves out the known findings, and counts as the rest go by."""

    def __init__(self, known: set[baseline.Key]) -> None:
        self._known = known
        self.errors = self.baselined = 0

    def new(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for found in findings:
            if self._known and baseline.key_of(found) in self._known:
                self.baselined += 1
            else:
                self.errors += found["severity"] == "error"
                yield found


def run(args: argparse.Namespace) -> int:
    check = Check(args.select, args.ignore)
    tally = _Tally(baseline.read(args.baseline) if args.baseline and not args.write_baseline else set())
    with common.opened(args.logs) as log:
        findings = tally.new(check.findings(log.events()))
        if args.write_baseline:
            return _write_baseline(args.write_baseline, check, list(findings))
        if args.json:
            _print_findings(findings)
        else:
            groups = grouped(findings)
    coverage = check.coverage
    nothing = None if tally.errors else coverage.why_nothing()
    if args.json:
        hits = [{"compile_id": c, "cache": cache, "ranks": sorted(r)} for (c, cache), r in coverage.cache_hits.items()]
        rest = {"graphs": coverage.graphs, "nodes": coverage.nodes, "baselined": tally.baselined, "cache_hits": hits}
        rest |= {"caveats": coverage.caveats(), "unreadable": log.problems(), "nothing_to_check": nothing}
        print("\n], " + json.dumps(rest)[1:])
        if nothing:
            say(f"nothing to check: {nothing}")
    else:
        if tally.baselined:
            print(f"left out: {wording.plural(tally.baselined, 'node')} known in the baseline")
        print(render(groups, coverage, common.painter(sys.stdout), notes=args.notes or bool(args.select)))
    return 1 if tally.errors else 3 if nothing else 0


def _print_findings(findings: Iterator[Finding]) -> None:
    """One a line, as they come: there can be more than fit in memory."""
    first = next(findings, None)  # a file that is no log fails here, before anything is printed
    print('{"findings": [' + (f"\n{json.dumps(first)}" if first else ""), end="")
    for found in findings:
        sys.stdout.write(",\n" + json.dumps(found))


def _write_baseline(path: str, check: Check, findings: list[Finding]) -> int:
    if reason := check.coverage.why_nothing():
        say(f"nothing to check, so {path} is left as it is: {reason}")
        return 3
    say(f"wrote {wording.plural(baseline.write(path, findings), 'known finding')} to {path}")
    return 0
