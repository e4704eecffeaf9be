"""`graphlog profile`."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.result import Profile, profile, traces_of
from graphlog.cli import breakdown, common
from graphlog.logs.files import is_log
from graphlog.logs.profiler_trace import find_traces
from graphlog.logs.run import Run
from graphlog.reporters import annotated_trace
from graphlog.reporters.text.profile import render
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.output import ANNOTATED_TRACE, replacing
from graphlog.runtime.stderr import say


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"it must be a positive number, not {text}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "the profiler's trace, or a folder of one per rank; default: those that the run kept"
    parser.add_argument("trace", nargs="?", metavar="TRACE", help=text)
    common.add_logs(parser)
    breakdown.add_options(parser)
    text = "an earlier run to compare with: LOGS that kept their traces, TRACE, or TRACE LOGS"
    parser.add_argument("--against", nargs="+", metavar="PATH", help=text)
    text = "the device's peak in TFLOP/s; default: the 16-bit peak of a well-known GPU"
    parser.add_argument("--peak-tflops", type=_positive, metavar="N", help=text)
    text = "write the trace again with owners, for Perfetto"
    parser.add_argument("-o", "--output", metavar="FILE", help=text)
    common.add_allow_partial(parser)
    common.add_json(parser)


@common.reads_runs
def run(args: argparse.Namespace, reading: common.Reading) -> ExitStatus:
    grouping = breakdown.grouping(args)
    paths = [*filter(None, [args.trace]), *args.logs]
    # `--against TRACE LOGS` may also stand before the two of this run.
    earlier, paths = (args.against or [])[:2], [*(args.against or [])[2:], *paths]
    traces, recorded = _open(paths, reading)
    write = functools.partial(_write, Path(args.output or ""), traces, recorded)
    result = profile(traces, recorded, args.rank, write if args.output else None)
    if args.peak_tflops:
        result.peak_flops = args.peak_tflops * 1e12
    before = _earlier(earlier, args.rank, reading, result) if earlier else None
    gaps_before = [f"in the run before, {gap}" for gap in before.gaps] if before else []
    reading.answered([*result.gaps, *gaps_before])
    if args.json:
        common.print_json(result.data(grouping, before))
    else:
        print(render(result, grouping, before, args.limit))
    return ExitStatus.OK


def _open(paths: list[str], reading: common.Reading) -> tuple[Path, Run]:
    """`paths` are a trace and logs, a trace alone, or logs alone."""
    if not paths or (len(paths) == 1 and _is_run(Path(paths[0]))):
        recorded = reading.open(paths, all_ranks=True)
        return traces_of(recorded), recorded
    return Path(paths[0]), reading.open_if_any(paths[1:])


def _is_run(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.jsonl*")) or any(path.glob("*/*.jsonl*"))
    return path.is_file() and is_log(path)


def _earlier(paths: list[str], rank: int | None, reading: common.Reading, now: Profile) -> Profile:
    try:
        before = profile(*_open(paths, reading), rank)
    except GraphlogError as error:
        raise GraphlogError(f"--against: {error}", error.status) from None
    if before.device != now.device:
        raise GraphlogError("cannot compare GPU time with CPU time: only one trace has kernels")
    return before


def _write(output: Path, folder: Path, run: Run, join: Join) -> None:
    """With several traces, each file's name is the one asked for, with the trace's own name before
    its extension.
    """
    if len(traces := find_traces(folder)) > 1:
        name, dot, extension = output.name.partition(".")
        own = join.trace.path.name.rpartition(".json")[0]
        output = output.with_name(f"{name}.{own}{dot}{extension}")
    with replacing(output, ANNOTATED_TRACE, [*traces, *run.files]) as path:
        annotated_trace.write(join, path, output.suffix.lower() == ".gz")
    say(f"wrote {output}; open it at https://ui.perfetto.dev")
