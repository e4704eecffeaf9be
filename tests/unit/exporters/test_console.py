"""The console exporter, on a real terminal and on a real pipe."""

import os
import pty
import re
import subprocess
import sys
import textwrap

import pytest

from logging_scripts import BUSY, LOGGER
from support import read_log


@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_a_closed_pipe(tmp_path, action):
    source = f"import signal; signal.signal(signal.SIGPIPE, signal.{action})" + textwrap.dedent(
        BUSY
    )
    (tmp_path / "train.py").write_text(
        source + "assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])"
    )
    reader, writer = os.pipe()
    os.close(reader)
    env = {**os.environ, "GRAPHLOG": "mine", "GRAPHLOG_EXPORT": "console,json"}
    done = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=env, stderr=writer, stdout=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stdout) == (0, b"done\n")
    events = read_log(tmp_path)
    assert (len(events), events[-1]["dropped_by"]) == (502, {"console": 501})


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_the_console_on_a_terminal(tmp_path, env, coloured):
    source = (
        LOGGER + "    log.info('one', node='a', text='\\x1b[2J\\nfake')\n    "
        "log.info('a.longer.one', node='b')\n"
    )
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    terminal, child_end = pty.openpty()
    base = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    env = {**base, "GRAPHLOG": "mine", "GRAPHLOG_EXPORT": "console", "TERM": "xterm", **env}
    subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, env=env, stderr=child_end, check=True
    )
    shown = os.read(terminal, 65536).decode()
    os.close(terminal), os.close(child_end)
    assert ("\x1b[1m" in shown) == coloured
    rows = re.sub(r"\x1b\[\d+m", "", shown).splitlines()
    assert r"text=\x1b[2J\nfake" in rows[1]
    assert rows[1].index(" a ") == rows[2].index(" b ")
