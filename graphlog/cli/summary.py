"""`graphlog summary`."""

from __future__ import annotations

import argparse

from graphlog.analysis.summary import summarise
from graphlog.cli import common
from graphlog.reporters.text.summary import render
from graphlog.runtime.errors import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_logs(parser)
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    with common.opened(args.logs) as log:
        summary = summarise(log)
    if args.json:
        common.print_json(summary | {"unreadable": log.problems()})
    else:
        print(render(summary))
    return ExitStatus.OK
