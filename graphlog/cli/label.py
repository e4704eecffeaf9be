"""`graphlog label`."""

from __future__ import annotations

import argparse

from graphlog.analysis import wording
from graphlog.analysis.files import LogError
from graphlog.analysis.label import History, render
from graphlog.analysis.model import units
from graphlog.cli import common
from graphlog.notices import did_you_mean, printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("label", metavar="KEY[=VALUE]", help="a key given to annotate, and perhaps one of its values")
    common.add_logs(parser)
    parser.add_argument("--rank", type=int, help="default: all ranks, added up")
    parser.add_argument("--limit", type=int, default=20, help="the most places to list under a heading (default 20)")
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    history = History(args.label)
    with common.opened(args.logs) as log:
        history.read(units(event for event in log.events() if args.rank in (None, event["rank"])))
    if args.rank is not None and not history.coverage.ranks:
        raise LogError(f"rank {args.rank} is not in the log")
    if not history.stages and not history.steps:
        say(f"nothing to show: {history.coverage.why_nothing() or 'no graph is in the log whole'}")
        return 3
    if not history.found():
        raise LogError(_not_found(history))
    if args.json:
        common.print_json(history.data())
    else:
        print("\n".join(map(printable, render(history, max(args.limit, 1)))))
        if len(history.coverage.ranks) > 1:
            print(f"These are {wording.ranks(history.coverage.ranks)}, added up; --rank picks one.")
    return 0


def _not_found(history: History) -> str:
    if values := history.known.get(history.key):
        return f"no node has {history.key}={history.value}. Its values: {wording.some(list(values), 10)}"
    if not history.known:
        return "no node in the log has a label; torch.fx.traceback.annotate sets them"
    hint = did_you_mean(history.key, history.known) or f" The keys: {wording.some(list(history.known), 10)}"
    return f"no node has the label {history.key!r}.{hint}"
