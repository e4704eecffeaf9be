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


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    recorded = reading.open(args.logs)
    summary = summarise(recorded)
    if args.json:
        common.print_json(summary | {"unreadable": recorded.problems})
    else:
        print(render(summary))
    return ExitStatus.OK
