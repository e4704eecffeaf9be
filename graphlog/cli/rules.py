"""`graphlog rules`."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap

from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.rules import RULES
from graphlog.cli import common
from graphlog.reporters.text.table import table
from graphlog.runtime.errors import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rule", nargs="?", type=str.lower, metavar="RULE", help="default: list them all"
    )
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    chosen = Check([args.rule] if args.rule else []).rules
    rules = [rule for rule in RULES.values() if rule.id in chosen]
    if args.json:
        common.print_json({"rules": [dataclasses.asdict(rule) for rule in rules]})
    elif args.rule:
        paragraphs = [
            f"{rules[0].severity}[{rules[0].id}]",
            *rules[0].page().replace("**", "").split("\n\n"),
        ]
        print("\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs))
    else:
        print(*table([rule.id, rule.severity, rule.title] for rule in rules), sep="\n")
    return ExitStatus.OK
