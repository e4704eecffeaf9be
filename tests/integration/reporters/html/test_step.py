"""The views of the step and its peak, against what the commands print."""

import json

import pytest
from playwright.sync_api import expect

from support import ROOT, cli, python

LOOPS = ROOT / "tests/integration/probes/steps/loops.py"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eager")
    for name, checkpointed in (("plain", []), ("checkpointed", ["1"])):
        command = (
            "-m",
            "graphlog",
            "run",
            "--profile",
            "--dir",
            name,
            LOOPS,
            "wide",
            *checkpointed,
        )
        assert python(folder, *command).returncode == 0
    return folder / "plain", folder / "checkpointed"


def test_an_eager_run_opens_on_its_step_and_the_keys_walk_the_tree(report, runs):
    page, printed = report(runs[0]), cli("profile", runs[0]).stdout.splitlines()
    expect(page.locator("#costs h1")).to_have_text(printed[0])
    for part in ("forward", "backward", "optimizer"):
        assert page.locator(f'.course [data-part="{part}"]').count()
    total = next(line for line in printed if line.startswith("total"))
    assert page.locator('.tree tr[data-name="total"]').inner_text().split() == total.split()
    expect(page.locator('.tree tr[data-name="optimizer"]')).to_contain_text("updates")

    page.locator('.tree tr[tabindex="0"]').focus()
    rows = page.locator(".tree tbody tr").count()
    page.keyboard.press("ArrowLeft")
    assert page.locator(".tree tbody tr").count() < rows
    for key in ("ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(".tree tr:focus")).to_have_attribute("aria-level", "2")
    page.get_by_role("button", name="backward").first.click()
    expect(page.locator(".tree th[aria-sort]")).to_have_text("backward")


def test_the_chart_leads_to_what_is_alive_and_to_the_lines_to_copy(report, runs):
    page = report(runs[0], "--against", runs[1])
    page.locator("#to-memory").click()
    printed = cli("memory", runs[0], "--against", runs[1]).stdout.splitlines()
    assert printed[0].startswith("The peak rose")
    expect(page.locator("#costs h1")).to_have_text(printed[0])
    peak = json.loads(cli("memory", runs[0], "--json").stdout)["peak"]
    expect(page.locator("#alive h2")).to_contain_text(f"the peak: {peak['bytes'] / 2**20:.2f} MiB")
    expect(page.locator("#alive tbody tr").first).to_contain_text("loops.py:")
    page.locator("#stacking").select_option("module")
    page.locator("#moment").press("End")
    expect(page.locator("#alive h2")).not_to_contain_text("the peak")
    page.locator(".trade-off summary").first.click()
    expect(page.locator(".trade-off pre").first).to_contain_text("checkpoint_wrapper(model")


def test_a_saved_tensor_leads_to_its_readers_and_back_returns_to_it(report, demo, log):
    page = report(demo)
    page.locator("#to-memory").click()
    page.locator(".leaves .nodes a").first.click()
    name = page.locator("#details h2").inner_text()
    tensors = json.loads(cli("memory", log, "--json").stdout)["tensors"]
    (reader, *_) = readers = next(each["readers"] for each in tensors if each["node"] == name)
    expect(page.locator("#details")).to_contain_text(f"read by {reader}")
    assert {row.get_attribute("data-node") for row in page.locator(".row.lit").all()} <= set(
        readers
    )
    page.locator(f'.row.lit[data-node="{reader}"]').click()
    expect(page.locator("#details h2")).to_have_text(reader)
    page.go_back()
    expect(page.locator("#details h2")).to_have_text(name)
    page.locator("#search").fill("%mm_2")
    page.keyboard.press("Enter")
    expect(page.locator("#details h2")).to_have_text("mm_2")


def test_a_link_to_a_list_of_modules_selects_them(report, demo, log):
    page = report(demo)
    page.evaluate("location.hash = 'view=memory&module=layers'")
    expect(page.locator(".submodules tbody tr")).to_have_count(4)
