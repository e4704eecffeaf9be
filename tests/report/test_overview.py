import json
import re

import pytest

from graphlog.analysis.model import units
from graphlog.analysis.stages import label_coverage
from support import FORWARD, cli, named, write_log

expect = pytest.importorskip("playwright.sync_api").expect


def test_it_opens_on_the_run_and_what_check_found(report, demo, log):
    page = report(demo)
    conclusion = cli("check", log).stdout.splitlines()[-1]
    expect(page.locator("h1")).to_have_text(conclusion)
    expect(page.locator(".command")).to_contain_text("train.py")
    expect(page.locator(".facts")).to_contain_text(demo[0]["versions"]["torch"])
    expect(page.locator(".compiles tbody tr")).to_contain_text([FORWARD])

    errors = [f for f in json.loads(cli("check", "--json", log).stdout)["findings"] if f["severity"] == "error"]
    card = page.locator(".finding.error")
    expect(card).to_contain_text(f"orphan-backward · {len(errors)} nodes")
    expect(card.locator(".source .text")).to_have_text("q[..., :8] = q[..., :8] * angle.cos()")
    card.locator(".buttons a").first.click()
    expect(page.locator("#details h2")).to_have_text(errors[0]["node"])


def test_coverage_is_drawn_for_each_stage(report, demo):
    stages = [stage for unit in units(demo) for stage in label_coverage(unit)]
    figures = [f"{s.name}{sum(s.labelled['stage'].values())} of {s.total}" for s in stages]
    assert len(figures) > 2
    expect(report(demo).locator(".coverage .stage")).to_contain_text(figures)


def test_coverage_is_not_drawn_without_passes(report, assorted):
    page = report(assorted)
    expect(page.locator("footer")).to_contain_text("GRAPHLOG=annotation,passes")
    expect(page.locator(".coverage")).to_have_count(0)


def test_a_cache_hit_is_no_clean_bill(report, demo):
    [started], [finished] = named(demo, "compile.started"), named(demo, "compile.finished")
    hit = finished | {"event": "cache.hit", "cache": "aot_autograd"}
    page = report([demo[0], started, hit, finished, demo[-1]])
    expect(page.locator("h1.warning")).to_contain_text("Nothing to check")
    expect(page.locator(".compiles")).to_contain_text("AOTAutograd hit")
    expect(page.locator(".notices")).to_contain_text("--fresh")


def on_ranks(events):
    """Ranks 0 to 2 alike, and rank 3 with another label."""
    other = json.loads(json.dumps(events).replace('"stage": 1', '"stage": 7'))
    return [event | {"rank": rank} for rank in range(4) for event in (other if rank == 3 else events)]


def test_ranks_that_agree_are_drawn_once(report, demo):
    options = report(on_ranks(demo)).locator("#graph-picker option", has_text="joint")
    expect(options).to_contain_text(["ranks 0-2", "rank 3"])
    expect(options).to_have_count(2)


def test_one_rank_can_be_picked(report, demo, log):
    page = report(on_ranks(demo), "--rank", 3)
    expect(page.locator(".glance .keys")).to_contain_text("stage=7")
    expect(page.locator(".notices")).to_contain_text("only the graphs of rank 3")
    done = cli("report", log, "--rank", 9, "-o", log.with_name("other.html"))
    assert done.returncode == 2
    assert "ranks 0-3" in done.stderr


def test_graphs_beyond_the_limit_are_named(report, demo):
    page = report(demo, "--max-nodes", 0)
    expect(page.locator(".notices")).to_contain_text(re.compile(r"not drawn.*joint-\d+ on rank 0"))
    expect(page.locator(".finding.error")).to_have_count(1)


def test_an_excerpt_is_called_one_and_can_be_explored(report, demo):
    orphans = named(demo, "meta.skipped", reason="no_forward_match")
    page = report(orphans)
    expect(page.locator(".notices")).to_contain_text("excerpt")
    page.locator(".finding .buttons a").click()
    expect(page.locator("#details h2")).to_have_text(orphans[0]["node"])
    expect(page.locator("#details .source")).to_contain_text("not in the log")


def test_an_empty_log_says_so(report):
    expect(report([]).locator("h1")).to_contain_text("Nothing to check")


def test_damage_is_told_in_the_page(browser, demo, tmp_path):
    log = write_log(tmp_path / "log.jsonl", demo)
    log.write_bytes(log.read_bytes()[:-30])
    assert "1 torn line" in cli("report", log, "-o", tmp_path / "report.html").stderr
    with browser.new_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator(".notices")).to_contain_text("1 torn line")


def test_the_theme_follows_the_system_and_then_the_reader(report, demo):
    page = report(demo)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", light)
