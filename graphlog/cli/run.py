"""`graphlog run`. The program keeps its stdout and its exit status; graphlog prints to stderr."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Callable

from graphlog import settings
from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import grouped
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.memory.answer import memory_of
from graphlog.analysis.profile.diagnosis import CPP_KERNEL_SETTING
from graphlog.analysis.profile.result import profile, traces_of
from graphlog.analysis.summary import summarise
from graphlog.cli import common
from graphlog.format import trace_marks
from graphlog.logs.run import Run
from graphlog.reporters.text import check as check_text
from graphlog.reporters.text import memory as memory_text
from graphlog.reporters.text import profile as profile_text
from graphlog.reporters.text import summary as summary_text
from graphlog.runtime import launchers
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.run_folder import point_latest_at_new_run
from graphlog.runtime.stderr import printable, say

_OPTIONS = {
    "artifacts": "as GRAPHLOG; default: the default set",
    "export": "as GRAPHLOG_EXPORT",
    "dir": "as GRAPHLOG_DIR",
    "ranks": "as GRAPHLOG_RANKS",
    "config": "as GRAPHLOG_CONFIG",
}


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"it must be at least {least}, not {text}")
        return int(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "graphlog run [options] (script.py | -m module) [arguments ...]"
    for name, text in _OPTIONS.items():
        parser.add_argument(f"--{name}", *(["-a"] if name == "artifacts" else []), help=text)
    parser.add_argument("--repair", action="store_true", help="as GRAPHLOG_REPAIR=1")
    parser.add_argument(
        "--fresh", action="store_true", help="trace afresh, leaving PyTorch's caches as they are"
    )
    parser.add_argument(
        "--profile", action="store_true", help="profile a few steps, and print the time by module"
    )
    for option, least, default, text in (
        ("--first-step", 2, trace_marks.FIRST_STEP, "the first turn of the loop to time"),
        ("--steps", 1, trace_marks.STEP_COUNT, "how many turns to time"),
    ):
        text = f"with --profile, {text} (default {default})"
        parser.add_argument(option, type=_at_least(least), default=default, metavar="N", help=text)
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does"
    )
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _environment(args: argparse.Namespace) -> tuple[dict[str, str], settings.Settings]:
    env = dict(os.environ)
    env |= {
        settings.variable(name): value
        for name in _OPTIONS
        if (value := getattr(args, name)) is not None
    }
    if args.repair:
        env["GRAPHLOG_REPAIR"] = "1"
    if args.fresh or args.profile:  # the log of the compile that filled a cache may be gone
        env["GRAPHLOG_FRESH"] = "1"
    loaded = settings.load({}, env)[0]  # the program itself warns of bad settings
    if not loaded.artifacts and args.artifacts is None:
        env["GRAPHLOG"] = "1"
    env["GRAPHLOG_RUN"] = loaded.run or launchers.launched_run_id() or launchers.new_run_id()
    env["GRAPHLOG_DIR"] = os.path.abspath(loaded.dir)
    if args.profile:
        env |= _for_profiling(env, settings.load({}, env)[0], args)
    return env, settings.load({}, env)[0]


def _for_profiling(
    env: dict[str, str], loaded: settings.Settings, args: argparse.Namespace
) -> dict[str, str]:
    """Adds what the join needs to what the user has asked for."""
    artifacts = [name for name in loaded.artifacts if name not in ("-annotation", "-passes")]
    return {
        "GRAPHLOG": ",".join(dict.fromkeys([*artifacts, "annotation", "passes"])),
        "GRAPHLOG_EXPORT": ",".join(dict.fromkeys([*loaded.export, "json"])),
        CPP_KERNEL_SETTING: "1",
        trace_marks.FOLDER_VARIABLE: os.path.join(env["GRAPHLOG_DIR"], env["GRAPHLOG_RUN"]),
        trace_marks.STEPS_VARIABLE: f"{args.first_step},{args.steps}",
    }


def run(args: argparse.Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] and args.module is None else args.script
    program = ["-m", *args.module, *script] if args.module else script
    if not program:
        raise GraphlogError("name a script, or a module with -m")
    if not args.module and not os.path.exists(program[0]):
        raise GraphlogError(f"cannot run {program[0]}: no such file")
    env, loaded = _environment(args)
    if env.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        program = ["-m", "graphlog.cli.bootstrap", *program]
    folder = os.path.join(loaded.dir, loaded.run)
    if "json" in loaded.export:
        point_latest_at_new_run(folder)
    with subprocess.Popen([sys.executable, *program], env=env) as child:
        # The terminal sends it to the child too.
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
        terminate = signal.signal(signal.SIGTERM, lambda number, frame: child.send_signal(number))
        status = child.wait()
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
    first_rank = min((first for first, _ in loaded.ranks), default=0)
    try:
        if launchers.launcher_rank() is None or launchers.rank() == first_rank:
            recorded = common.Reading().open([folder]) if os.path.isdir(folder) else None
            _print_results(recorded, loaded, args.profile)
            if args.profile:
                _print_profile(recorded, loaded)
    except (GraphlogError, OSError) as error:
        say(f"warning: {error}")
    return status if status >= 0 else 128 - status


def _print_results(recorded: Run | None, loaded: settings.Settings, is_profiled: bool) -> None:
    if recorded is None:
        if "json" in loaded.export:
            say("nothing to check: nothing was traced or logged, so no log was written")
        return
    check = Check()
    if (
        not any(compile.compile_id or compile.graphs for compile in recorded.outlines())
        and is_profiled
    ):
        return  # an eager program
    overview = summary_text.render(summarise(recorded))
    groups = grouped(check.findings(recorded))
    findings = check_text.render(groups, check, Coverage(recorded), common.painter(sys.stderr))
    print(f"\n{overview}\n\n{findings}", file=sys.stderr)


def _print_profile(recorded: Run | None, loaded: settings.Settings) -> None:
    if recorded is None or not recorded.kept_traces(trace_marks.TIME_FOLDER):
        raise GraphlogError(
            "nothing was profiled: the program must call its model at least twice after its last "
            "compile"
        )
    result = profile(traces_of(recorded), recorded)
    print(f"\n{profile_text.render(result, Grouping())}\n", file=sys.stderr)
    if recorded.kept_traces(trace_marks.MEMORY_FOLDER):
        lines = memory_text.headline(memory_of(recorded))
        print(*map(printable, lines), sep="\n", end="\n\n", file=sys.stderr)
    for gap in result.gaps:
        say(f"incomplete: {gap}")
    say("`graphlog profile`, `graphlog memory` and `graphlog report` show more")
    if "otel" in loaded.export:
        from graphlog.cli.replay import replay

        replay(recorded, loaded.otel_level, only_steps=True)
