"""`graphlog run`. The program keeps its stdout and its exit status; what we have to say goes to stderr."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys

from graphlog import launch, settings
from graphlog.analysis import check_text, summary
from graphlog.analysis.check import Check
from graphlog.analysis.files import LogError
from graphlog.analysis.findings import grouped
from graphlog.cli import common
from graphlog.notices import say

_OPTIONS = {
    "artifacts": "as GRAPHLOG; default: the default set",
    "export": "as GRAPHLOG_EXPORT",
    "dir": "as GRAPHLOG_DIR",
    "ranks": "as GRAPHLOG_RANKS",
    "config": "as GRAPHLOG_CONFIG",
}
# Neither read nor written, so the caches stay as they are. Built kernels are still reused.
_CACHES = ("FX_GRAPH_CACHE", "FX_GRAPH_REMOTE_CACHE", "AUTOGRAD_CACHE", "AUTOGRAD_REMOTE_CACHE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "graphlog run [options] (script.py | -m module) [arguments ...]"
    for name, text in _OPTIONS.items():
        parser.add_argument(f"--{name}", *(["-a"] if name == "artifacts" else []), help=text)
    parser.add_argument("--repair", action="store_true", help="as GRAPHLOG_REPAIR=1")
    parser.add_argument("--fresh", action="store_true", help="trace afresh, leaving PyTorch's caches as they are")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _environment(args: argparse.Namespace) -> tuple[dict[str, str], settings.Settings]:
    env = dict(os.environ)
    env |= {settings.variable(name): value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    if args.repair:
        env["GRAPHLOG_REPAIR"] = "1"
    if args.fresh:
        env |= {f"TORCHINDUCTOR_{cache}": "0" for cache in _CACHES}
    loaded = settings.load({}, env)[0]  # the program itself warns of bad settings
    if not loaded.artifacts and args.artifacts is None:
        env["GRAPHLOG"] = "1"
    env["GRAPHLOG_RUN"] = loaded.run or launch.launched_run_id() or launch.new_run_id()
    env["GRAPHLOG_DIR"] = os.path.abspath(loaded.dir)
    return env, settings.load({}, env)[0]


def run(args: argparse.Namespace) -> int:
    script = args.script[1:] if args.script[:1] == ["--"] and args.module is None else args.script
    program = ["-m", *args.module, *script] if args.module else script
    if not program:
        raise LogError("name a script, or a module with -m")
    if not args.module and not os.path.exists(program[0]):
        raise LogError(f"cannot run {program[0]}: no such file")
    env, loaded = _environment(args)
    if env.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        program = ["-m", "graphlog.cli.bootstrap", *program]
    with subprocess.Popen([sys.executable, *program], env=env) as child:
        interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the child too
        terminate = signal.signal(signal.SIGTERM, lambda number, frame: child.send_signal(number))
        status = child.wait()
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, terminate)
    try:
        if launch.rank() == min((first for first, _ in loaded.ranks), default=0) or launch.launcher_rank() is None:
            _conclude(os.path.join(loaded.dir, loaded.run), loaded)
    except (LogError, OSError) as error:
        say(f"warning: {error}")
    return status if status >= 0 else 128 - status


def _conclude(folder: str, loaded: settings.Settings) -> None:
    if not os.path.isdir(folder):
        if "json" in loaded.export:
            say("nothing to check: nothing was traced or logged, so no log was written")
        return
    check = Check()
    with common.opened([folder]) as log:
        overview = summary.render(summary.summarise(log))
        groups = grouped(check.findings(log.events()))
    findings = check_text.render(groups, check.coverage, common.painter(sys.stderr))
    print(f"\n{overview}\n\n{findings}", file=sys.stderr)
