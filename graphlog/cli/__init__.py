"""The `graphlog` command.

Each subcommand is a module with `add_arguments` and `run`, loaded only when named.
"""

from __future__ import annotations

import argparse
import codecs
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.stderr import did_you_mean, say
from graphlog.version import __version__

COMMANDS = {
    "run": "Record a program, then summarise and check it",
    "doctor": "Will it record here? Which probes attach on this torch?",
    "summary": "What was compiled, and what was decided?",
    "why": "Where did this node's number, label, module and line come from?",
    "check": "Is any of it wrong?",
    "rules": "What does a rule of `check` mean?",
    "label": "Where was this label set, inherited, overwritten and dropped?",
    "diff": "What changed between two runs, ranks or torch versions?",
    "memory": "Which code holds the memory between forward and backward?",
    "profile": "Which code does the step's time go to?",
    "report": "Write one HTML file to look at",
    "query": "Run SQL over the table `events` or `nodes`",
    "export": "Send the log to OpenTelemetry, or write it as Parquet or for Perfetto",
    "schema": "Print the JSON Schema of a log line",
}


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """Where a terminal lacks a character, our own symbols get plain ones, and others escapes."""
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(
        str.maketrans("█▉▊▋▌▍▎▏µ…", "#####|||u~")
    )
    return text.encode("ascii", "backslashreplace").decode(), error.end


def main(argv: Sequence[str] | None = None) -> int:
    """Errors become messages and exit statuses here, and nowhere else."""
    codecs.register_error("graphlog", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="graphlog")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except GraphlogError as error:
        say(str(error) if error.status == ExitStatus.NO_ANSWER else f"error: {error}")
        return int(error.status)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        say(f"error: {error}")
        return int(ExitStatus.BAD_INPUT)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _dispatch(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="graphlog", description="See how PyTorch attributes FX nodes, and check it."
    )
    parser.add_argument("--version", action="version", version=f"graphlog {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(name, help=text, description=text)
        for name, text in COMMANDS.items()
    }
    if not argv or argv[0].startswith("-"):
        parser.parse_args(argv or ["--help"])
    if argv[0] not in COMMANDS:
        raise GraphlogError(
            f"unknown command {argv[0]!r}.{did_you_mean(argv[0], COMMANDS)} `graphlog "
            "--help` lists them."
        )
    module = import_module(f"graphlog.cli.{argv[0]}")
    module.add_arguments(parsers[argv[0]])
    # Options may stand between the positional arguments, except in `run`, where the rest is the
    # program's.
    parse = (
        parsers[argv[0]].parse_args if argv[0] == "run" else parsers[argv[0]].parse_intermixed_args
    )
    return int(module.run(parse(argv[1:])))
