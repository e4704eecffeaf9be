"""Runs the recipes of docs/query.md in a shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, read_log

PAGE = (ROOT / "docs" / "query.md").read_text()
# A command goes on over the indented lines of its quoted SQL, and the rest of the block is its
# output.
RECIPES = re.findall(r'```console\n\$ ((?:[^"\n]|"[^"]*")*)\n(.*?)```', PAGE, re.DOTALL)
RECORDED_WITH = "2.13."


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """A folder in which the demo was recorded."""
    folder = tmp_path_factory.mktemp("demo")
    done = python(folder, ROOT / "examples" / "demo.py", GRAPHLOG="annotation")
    assert done.returncode == 0, done.stderr
    return folder


def test_no_recipe_is_overlooked():
    assert len(RECIPES) == PAGE.count("\n$ ") > 10


@pytest.mark.parametrize(
    ("command", "shown"), RECIPES, ids=[" ".join(command.split())[:70] for command, _ in RECIPES]
)
def test_recipe(demo, command, shown):
    for tool in ("bash", *re.findall(r"\bjq\b", command)):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "LC_ALL": "C",
    }
    done = subprocess.run(
        ["bash", "-c", command], cwd=demo, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    output, expected = done.stdout + done.stderr, shown
    if not read_log(demo)[0]["versions"]["torch"].startswith(RECORDED_WITH):
        # Another torch traces other numbers of nodes, so only the first line's shape is compared.
        output, expected = (
            re.sub(r"\d+", "0", text.splitlines()[0]) for text in (output, expected)
        )
    pattern = (
        re.escape(" ".join(expected.split()))
        .replace(r",\.\.\.", r",[\d.]+")
        .replace(r"\ \.\.\.\ ", r" [\d,]+ ")
    )
    assert re.fullmatch(pattern, " ".join(output.split())), output
