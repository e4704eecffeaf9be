"""The manual is current and complete. tests/integration/test_docs.py runs its examples."""

import inspect
import re
import runpy

import pytest

import graphlog
from graphlog.settings import Settings, variable
from support import ROOT

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").glob("*.md"))
API_PAGE = (ROOT / "docs/python-api.md").read_text()


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return [
        re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
        for heading in re.findall(r"(?m)^#+ (.*)", prose)
    ]


def test_the_generated_parts_are_current():
    generated = runpy.run_path(str(ROOT / "docs/generate.py"))["generated"]()
    assert [path.name for path, text in generated.items() if path.read_text() != text] == [], (
        "run `make docs`"
    )


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    assert [
        name
        for name in Settings().for_the_log()
        if f"| `{variable(name)}` | `{name}` |" not in page
    ] == []


@pytest.mark.parametrize("name", graphlog.__all__)
def test_every_public_name_is_on_the_api_page_with_its_arguments(name):
    usage = re.search(rf"(?m)^`graphlog\.{name}\b([^`]*)`", API_PAGE)
    assert usage
    if inspect.isfunction(value := getattr(graphlog, name)):
        assert re.findall(r"[(,] ?\**(\w+)", usage[1]) == list(inspect.signature(value).parameters)


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        assert not anchor or anchor in anchors(linked)


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"(docs/{page.name})" not in README.read_text()] == []
