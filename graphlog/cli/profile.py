"""`graphlog profile`."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.result import Profile, profile
from graphlog.cli import breakdown, common
from graphlog.logs.profiler_trace import find_traces
from graphlog.logs.run import Run
from graphlog.reporters import annotated_trace
from graphlog.reporters.text.profile import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.output import ANNOTATED_TRACE, replacing
from graphlog.runtime.stderr import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace",
        metavar="TRACE",
        help="the profiler's .json or .json.gz, or a folder of one per rank",
    )
    common.add_logs(parser)
    breakdown.add_options(parser)
    parser.add_argument(
        "--against", nargs=2, metavar=("TRACE", "LOGS"), help="an earlier run to compare with"
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write the trace again with owners, for Perfetto"
    )
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    grouping = breakdown.grouping(args)
    recorded = reading.open(args.logs, all_ranks=True)
    write = (
        functools.partial(_write, Path(args.output), find_traces(args.trace), recorded)
        if args.output
        else None
    )
    result = profile(args.trace, recorded, args.rank, write)
    before = _earlier(args, reading, result) if args.against else None
    if args.json:
        common.print_json(result.data(grouping, before))
    else:
        print(render(result, grouping, before, args.limit))
    if not result.is_complete or (before and not before.is_complete):
        raise GraphlogError(
            "some compiled code in the trace could not be joined to the log", ExitStatus.NO_ANSWER
        )
    return ExitStatus.OK


def _earlier(args: argparse.Namespace, reading: common.Reading, now: Profile) -> Profile:
    trace, logs = args.against
    try:
        before = profile(trace, reading.open([logs], all_ranks=True), args.rank)
    except GraphlogError as error:
        raise GraphlogError(f"--against: {error}", error.status) from None
    if before.device != now.device:
        raise GraphlogError(
            f"cannot compare GPU time with CPU time: only one of {args.trace} and "
            f"{trace} has kernels"
        )
    return before


def _write(output: Path, traces: list[Path], run: Run, join: Join) -> None:
    """With several traces, each file's name is the one asked for, with the trace's own name before
    its extension.
    """
    if len(traces) > 1:
        name, dot, extension = output.name.partition(".")
        own = join.trace.path.name.removesuffix(".gz").removesuffix(".json")
        output = output.with_name(f"{name}.{own}{dot}{extension}")
    with replacing(output, ANNOTATED_TRACE, [*traces, *run.files]) as path:
        annotated_trace.write(join, path, output.suffix.lower() == ".gz")
    say(f"wrote {output}; open it at https://ui.perfetto.dev")
