"""`graphlog rules`."""

from __future__ import annotations

import argparse
import dataclasses
import textwrap

from graphlog.analysis.check import Check
from graphlog.analysis.rules import RULES
from graphlog.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", type=str.lower, metavar="RULE", help="default: list them all")
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    chosen = Check([args.rule] if args.rule else []).rules
    rules = [rule for rule in RULES.values() if rule.id in chosen]
    if args.json:
        common.print_json({"rules": [dataclasses.asdict(rule) for rule in rules]})
    elif args.rule:
        paragraphs = [f"{rules[0].severity}[{rules[0].id}]", *rules[0].page().replace("**", "").split("\n\n")]
        print("\n\n".join(textwrap.fill(paragraph, 100) for paragraph in paragraphs))
    else:
        for rule in rules:
            print(f"{rule.id:22} {rule.severity:8} {rule.title}")
    return 0
