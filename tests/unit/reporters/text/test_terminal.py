import contextlib
import io
import os

import pytest

from graphlog.cli import main
from graphlog.reporters.text import terminal as terminal_output


@pytest.mark.parametrize(
    ("command", "step"),
    [(["query", "SELECT 1"], "running the query"), (["report"], "drawing joint")],
)
def test_long_work_shows_progress_on_a_terminal_and_wipes_it(
    tmp_path, monkeypatch, demo, command, step
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal_output, "_DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    screen, line = os.openpty()
    with open(line, "w") as terminal, contextlib.redirect_stderr(terminal):
        assert main([*command, str(demo / "graphlog-runs")]) == 0
        print("END", file=terminal, flush=True)
        shown = ""
        while "END" not in shown:
            shown += os.read(screen, 65536).decode()
    os.close(screen)
    assert "reading" in shown
    assert step in shown
    assert step not in shown.rpartition("\x1b[2K")[2]
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h")  # the cursor is visible again


def test_only_a_terminal_gets_colour_and_markup_stays_text(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    text = "[red]:smile:"
    screen, line = os.openpty()
    with open(line, "w") as terminal:
        assert terminal_output.painter(terminal)(text, "error") == f"\x1b[1;31m{text}\x1b[0m"
        assert terminal_output.painter(io.StringIO())(text, "error") == text
        monkeypatch.setenv("NO_COLOR", "1")
        assert terminal_output.painter(terminal)(text, "error") == text
    os.close(screen)
