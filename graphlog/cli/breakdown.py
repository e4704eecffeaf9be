"""The options that `profile` and `memory` share.

Each adds its own `--against`, since it names different files.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from graphlog.analysis.breakdown import GROUPINGS, Grouping
from graphlog.reporters.text.breakdown import DEFAULT_LIMIT


def _at_least_one(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def add_options(parser: argparse.ArgumentParser, groupings: Sequence[str] = GROUPINGS) -> None:
    """Adds `--by`, `--depth` and `--limit`."""
    text = f"group by {', '.join(groupings)} or label:KEY (default: module)"
    parser.add_argument("--by", default="module", metavar="WHAT", help=text)
    parser.add_argument(
        "--depth", type=_at_least_one, metavar="N", help="cut module paths to N parts"
    )
    text = f"the most lines to show in one list (default {DEFAULT_LIMIT})"
    parser.add_argument(
        "--limit", type=_at_least_one, default=DEFAULT_LIMIT, metavar="N", help=text
    )


def grouping(args: argparse.Namespace) -> Grouping:
    kind, colon, key = args.by.strip().partition(":")
    return Grouping(kind.lower() + colon + key, args.depth)
