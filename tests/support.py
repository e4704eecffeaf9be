"""What the tests share: running programs and commands, and reading or writing logs."""

import contextlib
import io
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from graphlog.cli import main

ROOT = Path(__file__).resolve().parent.parent
FORWARD = "Model.forward"


def with_startup(python_path):
    return os.pathsep.join(filter(None, [python_path, str(ROOT / "tests/startup")]))


def python(folder, *args, timeout=300, **env):
    """Runs Python in `folder`. Keyword arguments are environment variables."""
    env = {
        **os.environ,
        "PYTHONWARNINGS": "ignore",
        **{name: str(value) for name, value in env.items()},
    }
    env["PYTHONPATH"] = with_startup(env.get("PYTHONPATH"))
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, cwd=folder, env=env, capture_output=True, text=True, timeout=timeout, check=False
    )


def script(folder, source, *args, **env):
    """Writes `source` to train.py in `folder` and runs it."""
    Path(folder, "train.py").write_text(textwrap.dedent(source))
    return python(folder, "train.py", *args, **env)


def cli(*args):
    """Runs a command in this process, which is quick.

    The result reads like a finished subprocess.
    """
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as exit:
            status = exit.code
    return subprocess.CompletedProcess(args, status, out.getvalue(), err.getvalue())


def log_files(folder):
    return sorted(Path(folder, "graphlog-runs", "latest").glob("*.jsonl"))


def read_log(folder):
    """Every event of the newest run that was recorded in `folder`."""
    return [
        json.loads(line) for file in log_files(folder) for line in file.read_bytes().splitlines()
    ]


def write_log(path, events):
    Path(path).write_text(
        "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
    )
    return path


def named(events, name, **fields):
    """The events called `name` whose fields have the given values."""
    return [
        e
        for e in events
        if e["event"] == name and all(e.get(key) == value for key, value in fields.items())
    ]


def warnings_in(stderr):
    return [line for line in stderr.splitlines() if line.startswith("graphlog: warning:")]
