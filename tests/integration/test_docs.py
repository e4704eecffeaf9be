"""The manual's examples run, and its commands print what the pages say.

Every `python` and `console` block is run, in a folder that holds the demo as train.py and a
recording of it. In a `console` block, `...` stands for any text, and a command must exit with 0
unless `echo $?` shows another status.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, read_log

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECORDED_WITH = "2.13."


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def pages_with(language, *, but):
    return [
        pytest.param(page, id=page.name)
        for page in PAGES
        if blocks(page, language) and page.name != but
    ]


def commands(page):
    """Each command on the page, with the output and the exit status that the page shows."""
    for block in blocks(page, "console"):
        for example in re.split(r"(?m)^\$ (?!echo \$\?)", block)[1:]:
            command, _, rest = example.partition("\n")
            shown, _, status = rest.partition("$ echo $?\n")
            yield command, shown, int(status or 0)


def matches(shown, output):
    """Spacing is ignored, because the widths of columns depend on what `...` stands for."""
    # The dots in `q[..., :8]` are source code.
    pieces = re.split(r"\.\.\.(?!,)", "".join(shown.split()))
    return re.fullmatch(".*".join(map(re.escape, pieces)), "".join(output.split()))


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recording")
    shutil.copy(ROOT / "examples/demo.py", folder / "train.py")
    done = python(folder, "train.py", GRAPHLOG="annotation")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def folder(recording):
    """The shared recording. Runs that a page records for itself are removed afterwards."""
    latest = recording / "graphlog-runs/latest"
    first = latest.resolve()
    yield recording
    for run in set(first.parent.iterdir()) - {first, latest, first.parent / ".gitignore"}:
        shutil.rmtree(run)
    latest.unlink()
    latest.symlink_to(first.name)


# The architecture page quotes parts of the source, which do not run alone.
@pytest.mark.parametrize("page", pages_with("python", but="architecture.md"))
def test_the_python_examples_run(page, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    for index, code in enumerate(blocks(page, "python")):
        (file := tmp_path / f"example_{index}.py").write_text(code)
        runpy.run_path(str(file))


# cli/test_recipes.py runs the query page.
@pytest.mark.parametrize("page", pages_with("console", but="query.md"))
def test_the_shell_examples_print_what_the_page_says(page, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONWARNINGS": "ignore"}
    same_torch = read_log(folder)[0]["versions"]["torch"].startswith(RECORDED_WITH)
    examples = list(commands(page))
    assert examples
    for command, shown, status in examples:
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, f"$ {command}\n{done.stdout}"
        output = done.stdout
        # Another torch traces other nodes, so only the first line is compared, without numbers.
        if not same_torch:
            first_line = shown.removeprefix("...\n").splitlines()[0]
            shown, output = (
                re.sub(r"\d+([.,]\d+)*", "0", text) for text in (f"...{first_line}...", output)
            )
        assert matches(shown, output), f"$ {command}\n{done.stdout}"
