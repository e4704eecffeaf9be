"""The pages of time and memory, whose figures must be those of `profile` and `memory`."""

import json

import pytest

from graphlog.reporters.text.breakdown import duration
from graphlog.runtime.sizes import size
from support import cli, named

expect = pytest.importorskip("playwright.sync_api").expect


def answer(*command):
    return json.loads(cli(*command, "--json").stdout)


def within(rows, module, column):
    return sum(row[column] for row in rows if f"{row['name']}.".startswith(f"{module}."))


def cell(page, column, module):
    return page.locator(f"#costs [data-column={column}] [data-module='{module}']")


def test_time_leads_from_a_module_to_a_kernel_and_its_node(report, demo, trace, log):
    page = report(demo, "--trace", trace)
    profile = answer("profile", trace, log)
    assert profile["steps"] == 2
    page.get_by_role("link", name=f"A step takes {duration(profile['total'] / 2)} of wall").click()
    total = page.locator('.tree tr[data-name="total"]')
    expect(total).to_contain_text(duration(profile["total"] / 2))
    scales = []
    for column in ("forward", "backward"):
        for module in ("layers.0", "layers.3"):
            time = within(profile["rows"], module, column) / 2
            expect(cell(page, column, module)).to_have_text(f"{module} {duration(time)}")
            scales.append(cell(page, column, module).bounding_box()["width"] / time)
    assert scales == pytest.approx([scales[0]] * 4, rel=0.02)

    cell(page, "backward", "layers.2").click()
    page.locator(".submodules").get_by_text("layers.2.rope").click()
    expect(page.locator(".breadcrumbs")).to_contain_text("all \u203a layers.2 \u203a rope")
    expect(cell(page, "backward", "layers.0")).to_have_count(0)
    assert set(page.locator(".leaves .figure .soft").all_inner_texts()) == {"backward"}
    # PyTorch itself gives this node no module.
    row = page.locator(".leaves tr", has_text="aten::slice_scatter")
    expect(row).to_contain_text("q[..., :8] = q[..., :8] * angle.cos()")
    node, time = row.locator(".nodes a").inner_text(), row.locator(".figure strong").inner_text()
    row.locator(".nodes a").click()
    expect(page.locator("#details h2")).to_have_text(node)
    expect(page.locator("#details .line.lit")).to_contain_text("angle.cos()")
    expect(page.locator(".row[aria-selected=true] .figure")).to_have_text(time)

    page.click(".story a[title$='in joint-1']")
    expect(page.locator("#graph-picker")).to_have_value("joint-1")
    expect(page.locator(".row[aria-selected=true] .figure")).to_have_text(time)
    page.click("#details .cost a")
    cell(page, "backward", "layers.2.rope").click()
    expect(page.locator(".breadcrumbs strong")).to_have_text("layers.2")


def test_memory_needs_no_option_and_leads_to_a_tensors_node(report, demo, log):
    page = report(demo)
    memory = answer("memory", log)
    expect(page.locator("#to-time")).to_be_hidden()
    page.click("#to-memory")
    expect(page.locator("#costs h1")).to_contain_text(f"{memory['peak']['bytes']:,} bytes")
    expect(page.locator("#costs")).to_contain_text(f"{memory['total']:,} bytes")
    for module in ("layers.1", "layers.2"):
        expect(cell(page, "saved", module)).to_have_text(
            f"{module} {size(within(memory['rows'], module, 'saved'))}"
        )

    cell(page, "saved", "layers.1").click()
    costly = [t for t in memory["tensors"] if t["kind"] == "activation" and not t["is_recomputed"]]
    own = {t["node"]: t for t in costly if t["owner"]["module"].startswith("layers.1")}
    expect(page.locator(".leaves .nodes a")).to_have_count(len(own))
    assert set(page.locator(".leaves .nodes a").all_inner_texts()) == set(own)
    page.locator("#costs [data-column=saved] .cell.leaf").first.click()
    expect(page.locator("#colour")).to_have_value("cost:memory")
    expect(page.locator("#details .cost")).to_be_visible()
    tensor = own[page.inner_text("#details h2")]
    expect(page.locator("#details .line.lit")).to_contain_text(tensor["code"])
    expect(page.locator(".row[aria-selected=true] .figure")).to_have_text(size(tensor["bytes"]))
    shades = page.locator("#legend .key:not([data-key='(none)']) .soft").all_inner_texts()
    assert sum(map(int, shades)) == len(costly)


def test_the_slowest_rank_is_shown_unless_another_is_asked_for(report, demo, trace, tmp_path):
    (traces := tmp_path / "traces").mkdir()
    for rank in range(2):
        data = json.loads(trace.read_text()) | {"distributedInfo": {"rank": rank}}
        for event in data["traceEvents"]:
            event |= {key: event[key] * (1 + rank) for key in ("ts", "dur") if "dur" in event}
        (traces / f"{rank}.json").write_text(json.dumps(data))
    events = [event | {"rank": rank} for rank in range(2) for event in demo]
    page = report(events, "--trace", traces, at="#view=time")
    expect(page.locator("#costs")).to_contain_text("Kernels by module on rank 1")
    expect(page.locator(".course")).to_have_count(2)
    page.locator(".leaves .nodes a").first.click()
    expect(page.locator(".row[aria-selected=true] .figure")).to_be_visible()
    expect(page.locator("#details .cost").first).to_contain_text("on rank 1")
    page = report(events, "--trace", traces, "--rank", 0)
    expect(page.locator(".card.cost").first).not_to_contain_text("rank 1")


def test_a_log_without_sizes_has_no_memory_page(report, demo):
    assert named(demo, "tensors.listed")
    page = report(
        [event for event in demo if not event["event"].startswith("tensor")], at="#view=memory"
    )
    expect(page.locator("#to-memory")).to_be_hidden()
    expect(page.locator("#failure")).to_have_text("This report has no view of memory.")


def test_a_bad_trace_is_refused_and_a_good_one_is_never_overwritten(
    demo, demo_folder, trace, tmp_path
):
    logs, page = demo_folder / "graphlog-runs", tmp_path / "report.html"
    (torn := tmp_path / "torn.json").write_bytes(trace.read_bytes()[:5000])
    for bad in (torn, tmp_path / "absent.json"):
        done = cli("report", logs, "--trace", bad, "-o", page)
        assert (done.returncode, bad.name in done.stderr, page.exists()) == (2, True, False)
    before = trace.read_bytes()
    assert "is left as it is" in cli("report", logs, "--trace", trace, "-o", trace).stderr
    assert trace.read_bytes() == before
