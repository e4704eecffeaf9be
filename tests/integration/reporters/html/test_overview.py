import json
import re
from collections import Counter

import pytest

from graphlog.analysis.stages import label_coverage
from graphlog.logs.run import Run
from support import FORWARD, cli, named, write_log

expect = pytest.importorskip("playwright.sync_api").expect


def test_it_opens_on_the_run_and_what_check_found(report, demo, log):
    page = report(demo)
    page.set_viewport_size({"width": 1400, "height": 1100})  # room for all the rows
    counts = cli("check", log).stdout.splitlines()[-1].partition(" in ")[0]
    expect(page.locator("h1")).to_contain_text(counts)
    expect(page.locator(".run summary")).to_contain_text(
        re.compile(rf"{demo[0]['run']} .* 20\d\d-.*train.py")
    )
    expect(page.locator(".facts")).to_contain_text(demo[0]["versions"]["torch"])
    expect(page.locator(".compiles tbody tr")).to_contain_text([FORWARD])

    errors = [
        f
        for f in json.loads(cli("check", "--json", log).stdout)["findings"]
        if f["severity"] == "error"
    ]
    card = page.locator(".finding.error")
    expect(card).to_contain_text(f"orphan-backward · {len(errors)} nodes")
    expect(card.locator(".source .text")).to_have_text("q[..., :8] = q[..., :8] * angle.cos()")
    card.locator(".buttons a").first.click()
    expect(page.locator("#details .callout")).to_contain_text("orphan-backward")
    expect(page.locator("#backward .count")).to_contain_text(f"{len(errors)} of")
    assert sorted(page.locator("#backward .row .name").all_inner_texts()) == sorted(
        error["node"] for error in errors
    )
    page.click("#clear")
    expect(page.locator("#backward .count")).not_to_contain_text(" of ")


@pytest.mark.parametrize("width", [1280, 800])
def test_the_answer_is_on_the_first_screen(report, demo, width):
    """Also with a long command, and with the warning that a run which never finished gets."""
    page = report([demo[0] | {"command": ["python", *["--an-option=its-value"] * 40]}, *demo[1:-1]])
    page.set_viewport_size({"width": width, "height": 720})
    for part in ("h1", ".run", ".unseen", ".finding .source", ".finding .fix", ".finding .buttons"):
        expect(page.locator(part).first).to_be_in_viewport(ratio=1)
    assert page.locator("#overview").evaluate("page => page.scrollWidth <= page.clientWidth")
    assert page.locator(".compiles").evaluate("card => card.scrollWidth <= card.clientWidth")
    assert page.locator(".compiles .function").bounding_box()["width"] >= 180

    page.keyboard.press("End")
    expect(page.locator("#overview footer")).to_be_in_viewport()


def test_coverage_is_drawn_for_each_stage(report, demo):
    stages = [stage for each in Run.of_events(demo).compiles() for stage in label_coverage(each)]
    assert len(stages) > 2
    page = report(demo)
    expect(page.locator(".stage .nodes")).to_contain_text([str(stage.total) for stage in stages])
    expect(page.locator(".stage .labelled")).to_have_text(
        [str(sum(s.labelled["stage"].values())) for s in stages]
    )
    orphans = [
        event
        for event in named(demo, "meta.skipped", reason="no_forward_match")
        if not event.get("dead")
    ]
    lost = {
        stage.name: text
        for stage, text in zip(stages, page.locator(".stage .lost").all_inner_texts(), strict=True)
    }
    assert (lost["dynamo"], lost["joint"], lost["partition (forward)"]) == (
        "0",
        str(len(orphans)),
        "0",
    )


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
    expect(page.locator(".unseen")).to_contain_text(re.compile("cache hit.*GRAPHLOG_FRESH=1"))


def test_a_cache_hit_shows_the_graphs_of_the_run_that_compiled_them(report, demo, tmp_path):
    start, end = (
        demo.index(named(demo, name, phase="aot_autograd")[0])
        for name in ("phase.started", "phase.finished")
    )
    lookup = {key: value for key, value in demo[start].items() if key != "phase"}
    lookup |= {"cache": "aot_autograd", "cache_key": "abc"}
    runs = {
        "20260101-000000-first": [
            *demo[:start],
            lookup | {"event": "cache.missed", "reason": "miss"},
            *demo[start:],
        ],
        "20260101-000100-second": [
            *demo[:start],
            lookup | {"event": "cache.hit"},
            *demo[end + 1 :],
        ],
    }
    for minutes, (run, events) in enumerate(runs.items()):
        events[-1] = events[-1] | {"counts": Counter(event["event"] for event in events[:-1])}
        (tmp_path / run).mkdir()
        write_log(
            tmp_path / run / "rank0.jsonl",
            [e | {"run": run, "ts": e["ts"] + minutes * 60_000_000} for e in events],
        )

    page = report(tmp_path / "20260101-000100-second")
    expect(page.locator(".run summary")).to_contain_text("second")
    expect(page.locator(".remarks")).to_contain_text(re.compile("cache hit.*20260101-000000-first"))
    expect(page.locator(".unseen")).to_have_count(0)
    expect(page.locator(".compiles")).to_contain_text(re.compile("AOTAutograd hit.*joint-1"))
    page.locator(".finding.error .buttons a").click()
    expect(page.locator("#details .source")).to_contain_text("angle.cos()")


def test_a_run_that_was_seen_in_part_never_looks_clean(report, passes):
    page = report(passes[:-1])
    expect(page.locator(".finding.error")).to_have_count(0)
    expect(page.locator("h1.warning")).to_contain_text("Incomplete")
    expect(page.locator(".unseen").first).to_contain_text(
        re.compile("no run.finished line.*What to do")
    )
    expect(page.locator(".good")).to_have_count(0)


def test_a_graph_has_one_node_count(report, demo):
    page = report(demo)
    assert "nodes of" not in page.inner_text("h1")
    entry = page.locator(".graph-link", has_text="joint")
    total = int(entry.locator(".soft").inner_text().split()[0])
    expect(page.locator(".stage", has_text="joint").locator(".nodes")).to_have_text(str(total))
    entry.locator("a").click()
    expect(page.locator("#details")).to_contain_text(f"{total} nodes")
    assert (
        sum(int(text.split()[0]) for text in page.locator(".side .count").all_inner_texts())
        == total
    )


def on_ranks(events):
    """Ranks 0 to 2 alike, and rank 3 with another label."""
    other = json.loads(json.dumps(events).replace('"stage": 1', '"stage": 7'))
    return [
        event | {"rank": rank} for rank in range(4) for event in (other if rank == 3 else events)
    ]


def test_ranks_that_agree_are_drawn_once(report, demo):
    options = report(on_ranks(demo)).locator("#graph-picker option", has_text="joint")
    expect(options).to_contain_text(["ranks 0-2", "rank 3"])
    expect(options).to_have_count(2)


def test_one_rank_can_be_picked(report, demo, log):
    page = report(on_ranks(demo), "--rank", 3)
    expect(page.locator(".glance .keys")).to_contain_text("stage=7")
    expect(page.locator(".run summary")).to_contain_text("rank 3")
    done = cli("report", log, "--rank", 9, "-o", log.with_name("other.html"))
    assert done.returncode == 2
    assert "0, 1, 2, 3" in done.stderr


def test_graphs_beyond_the_limit_are_named(report, demo):
    page = report(demo, "--max-nodes", 0)
    expect(page.locator(".remarks")).to_contain_text(re.compile(r"not drawn.*joint-\d+ on rank 0"))
    expect(page.locator(".finding.error")).to_have_count(1)


def test_an_excerpt_is_called_one_and_can_be_explored(report, demo):
    orphans = named(demo, "meta.skipped", reason="no_forward_match")
    page = report(orphans)
    expect(page.locator(".unseen")).to_contain_text("excerpt")
    page.locator(".finding .buttons a").click()
    expect(page.locator("#details .callout")).to_contain_text("orphan-backward")
    expect(page.locator("#details .source")).to_contain_text("not in the log")


def test_an_empty_log_says_so(report):
    expect(report([]).locator("h1")).to_contain_text("Nothing to check")


def test_damage_is_told_in_the_page(browser, demo, tmp_path):
    log = write_log(tmp_path / "log.jsonl", demo)
    log.write_bytes(log.read_bytes()[:-30])
    assert "1 torn line" in cli("report", log, "-o", tmp_path / "report.html").stderr
    with browser.new_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator(".remarks")).to_contain_text("1 torn line")


def test_a_file_that_is_cut_or_altered_says_so(browser, demo, tmp_path):
    path = tmp_path / "report.html"
    cli("report", write_log(tmp_path / "log.jsonl", demo), "-o", path)
    whole = path.read_text(encoding="utf-8")
    marks = (":root", "<main", "class Graph", '<div id="data"', "octet-stream")
    cuts = [whole.index(mark) + 5 for mark in marks] + [
        whole.rindex("</script>") + extra for extra in (-20, 9)
    ]
    altered = [
        whole.replace("class Graph", "class  Graph"),
        whole[: cuts[-2]] + "!" + whole[cuts[-2] :],
    ]
    with browser.new_page() as page:
        for text in [*(whole[:cut] for cut in cuts), *altered]:
            path.write_text(text, encoding="utf-8")
            page.goto(path.as_uri())
            expect(page.get_by_role("alert")).to_contain_text("damaged")
            expect(page.get_by_role("alert")).to_be_visible()


def test_the_theme_follows_the_system_and_then_the_reader(report, demo):
    page = report(demo)
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.click("#theme")
    expect(page.locator("body")).to_have_css("background-color", light)
