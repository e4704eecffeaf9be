"""The manual is current, and its examples run."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from graphlog.settings import Settings, variable
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text())


def test_the_generated_parts_are_current():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]()
    assert [path.name for path, text in generated.items() if path.read_text() != text] == [], "run `make docs`"


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.__dataclass_fields__ if f"| `{variable(name)}` | `{name}` |" not in page] == []


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], page.name
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", ["getting-started.md", "repair.md", "extending.md"])
def test_the_python_examples_run(page, tmp_path):
    assert blocks(page, "python")
    for index, code in enumerate(blocks(page, "python")):
        (file := tmp_path / f"example_{index}.py").write_text(code)
        runpy.run_path(str(file))


@pytest.mark.parametrize("page", ["getting-started.md", "check.md", "repair.md"])
def test_the_shell_examples_run(page, tmp_path):
    shutil.copy(ROOT / "examples/demo.py", tmp_path / "train.py")
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", "".join(blocks(page, "sh"))], cwd=tmp_path, env=env, capture_output=True)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr.decode()
