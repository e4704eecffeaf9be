import json

import pytest

from support import cli, named

expect = pytest.importorskip("playwright.sync_api").expect


def verdicts(events, name, **fields):
    return [e for e in named(events, name, **fields) if "joint" in e and not e.get("dead")]


def joint(events):
    return named(events, "copy.started")[0]["joint"]


def at(event):
    subgraph = f"&subgraph={event['subgraph']}" if event.get("subgraph") else ""
    return f"#graph={event.get('joint', event['graph'])}{subgraph}&node={event['node']}"


def names(page, selector):
    return {row.get_attribute("data-node") for row in page.locator(selector).all()}


def assert_story_is_whys(page, log, event):
    [answer] = json.loads(
        cli("why", event["node"], log, "--graph", event["graph"], "--json").stdout
    )["nodes"]
    details = page.locator("#details")
    for line in answer["story"]:
        expect(details).to_contain_text(line["text"].split("] ", 1)[-1])
    topics = [
        line["topic"]
        for line in answer["story"]
        if line["topic"] not in ("code", "error", "warning", "note")
    ]
    assert sorted(details.locator(".story dt").all_inner_texts()) == sorted(topics)


def test_an_orphan_lights_its_true_owner_and_line(report, demo, log):
    orphan = verdicts(demo, "meta.skipped", reason="no_forward_match")[0]
    page = report(demo, at=at(orphan))
    assert_story_is_whys(page, log, orphan)
    expect(page.locator(".story dt").first).to_have_text("true owner")
    expect(page.locator("#details .callout.error")).to_be_in_viewport(ratio=1)
    module = orphan["owner"]["module"]
    forward = verdicts(demo, "meta.indexed", module=module) + verdicts(
        demo, "meta.skipped", module=module
    )
    assert (
        names(page, "#forward .row.lit.owner")
        >= {event["node"] for event in forward if "role" not in event}
        != set()
    )
    assert names(page, "#forward .row.lit") <= {event["node"] for event in forward}
    expect(page.locator("#forward .row.donor")).to_have_count(0)
    expect(page.locator("#details .line.lit")).to_contain_text(
        "q[..., :8] = q[..., :8] * angle.cos()"
    )
    expect(page.locator("#backward [aria-selected=true] .swatch.hole")).to_be_visible()


def test_a_click_lights_the_donor_and_makes_a_link(report, demo):
    copy = verdicts(demo, "meta.copied", module="layers.0.proj")[0]
    page = report(demo, at=f"#graph={joint(demo)}")
    page.click(f"#backward [data-node={copy['node']}]")
    expect(page.locator("#forward .row.donor .name")).to_have_text(copy["from_node"])
    expect(page.locator("#links .strong.donor")).to_have_count(1)
    assert page.url.endswith(at(copy))

    page.click(".story dt.donor + dd a")
    expect(page.locator("#details h2")).to_have_text(copy["from_node"])
    assert copy["node"] in names(page, "#backward .row.taker")
    page.go_back()
    expect(page.locator("#details h2")).to_have_text(copy["node"])


def test_the_neighbourhood_leads_to_inputs(report, demo):
    [made] = named(demo, "seq_nr.assigned", graph=joint(demo), node="addmm_1")
    page = report(demo, at=at(made))
    page.locator(f".neighbourhood a[href$='node={made['inputs'][-1]}']").click()
    expect(page.locator("#details h2")).to_have_text(made["inputs"][-1])
    expect(page.locator(".neighbourhood a[href$='node=addmm_1']")).to_be_visible()


def test_holes_show_in_the_map_and_the_legend_filters_them(report, demo):
    orphans = verdicts(demo, "meta.skipped", reason="no_forward_match")
    page = report(demo, at=f"#graph={joint(demo)}")
    key = page.locator("#legend .key", has_text="lost its stage")
    expect(key.locator(".soft")).to_have_text(str(len(orphans)))

    # The middle of the map's first red stretch.
    x = page.evaluate("""() => {
        const canvas = document.getElementById("backward-strip");
        const { data } = canvas.getContext("2d").getImageData(0, 6, canvas.width, 1);
        for (let x = 0; x < canvas.width; x++) if (data[4 * x] > 160 && data[4 * x + 1] < 60) return x + 2;
    }""")
    page.click("#backward-strip", position={"x": x, "y": 15})
    expect(page.locator("#details .callout.error")).to_contain_text("orphan-backward")

    page.keyboard.press("Escape")
    key.click()
    expect(page.locator("#backward .count")).to_contain_text(f"{len(orphans)} of")
    assert names(page, ".row") <= {event["node"] for event in orphans}
    page.select_option("#colour", label="4 modules")
    expect(page.locator("#legend")).to_contain_text("lost its module")


def test_search(report, demo):
    page = report(demo, at=f"#graph={joint(demo)}")
    page.keyboard.press("/")
    page.keyboard.type("ADDMM stage=1")
    expect(page.locator(".row .name")).to_have_text(["addmm_2", "addmm_3"])
    page.keyboard.press("Enter")
    expect(page.locator("#details h2")).to_have_text("addmm_2")

    orphan = verdicts(demo, "meta.skipped", reason="no_forward_match")[0]
    page.fill("#search", str(orphan["seq_nr"]))
    assert names(page, ".row") >= {
        e["node"] for e in verdicts(demo, "meta.skipped", seq_nr=orphan["seq_nr"])
    }
    expect(page.locator("#forward .row")).to_have_count(0)
    page.fill("#search", "train.py:1")  # and not line 10
    expect(page.locator(".empty")).to_have_count(2)


def test_folding_keeps_an_orphan_with_its_module(report, demo):
    orphans = [
        e
        for e in verdicts(demo, "meta.skipped", reason="no_forward_match")
        if "2" in e["owner"]["module"]
    ]
    page = report(demo, at=f"#graph={joint(demo)}")
    page.select_option("#fold", label="4 modules")
    for side in ("forward", "backward"):
        expect(page.locator(f"#{side} .row .name")).to_have_text(
            [*(f"layers.{n}" for n in range(4)), "no module"]
        )
    fold = page.locator("#backward .fold", has_text="layers.2")
    expect(fold).to_contain_text(f"{len(orphans)} errors")
    fold.click()
    assert names(page, "#backward .inside") >= {event["node"] for event in orphans}
    page.keyboard.press("Enter")
    expect(page.locator("#backward .inside")).to_have_count(0)


def test_folds_stay_level_with_each_other(report, demo):
    page = report(demo, at=f"#graph={joint(demo)}&fold=2")
    page.set_viewport_size({"width": 1280, "height": 600})

    def headings(side):
        script = (
            "rows => rows.map((row) => [row.title, row.getBoundingClientRect().top, "
            "row.ariaExpanded])"
        )
        return page.locator(f"#{side} .fold").evaluate_all(script)

    page.locator("#backward .fold", has_text="layers.0.rope").click()
    assert headings("forward") == headings("backward")
    assert 0 < page.locator("#forward .inside").count() < page.locator("#backward .inside").count()
    for side, top in (("backward", 200), ("forward", 90)):
        page.locator(f"#{side} .list").evaluate(f"list => list.scrollTop = {top}")
        for each in ("forward", "backward"):
            expect(page.locator(f"#{each} .list")).to_have_js_property("scrollTop", top)
    assert headings("forward") == headings("backward")

    # The keyboard passes over the blank rows that keep the sides level.
    page.locator("#forward .inside").last.click()
    page.keyboard.press("j")
    expect(page.locator("#forward .fold[aria-selected=true]")).to_have_count(1)


def test_back_reload_and_links_keep_the_settings(report, demo):
    page = report(demo, at=f"#graph={joint(demo)}")
    page.fill("#search", "proj")
    page.select_option("#colour", label="source line")
    page.select_option("#fold", label="4 modules")
    page.check("#dead")
    page.uncheck("#mirror")
    page.locator("#legend .key", has_text="train.py:22").click()
    page.locator("#backward .fold", has_text="layers.1").click()
    page.locator("#backward .inside").first.click()
    page.click("#theme")
    expect(page.locator(".story").first).to_be_visible()

    def state():
        return page.evaluate("""() => [
            [...document.querySelectorAll("#stage :is(input, select)")].map((each) => [each.value, each.checked]),
            document.querySelector("#legend [aria-pressed=true]").title, document.documentElement.dataset.theme,
            document.querySelector("#sides").innerText]""")

    before, node, address = state(), page.inner_text("#details h2"), page.url

    def assert_is_as_before():
        expect(page.locator("#details h2")).to_have_text(node)
        expect(page.locator("#explorer")).to_be_visible()
        assert (state(), page.url) == (before, address)

    page.click(".story dt.donor + dd a")
    expect(page.locator("#details h2")).not_to_have_text(node)
    assert state()[:3] == before[:3]
    page.go_back()
    assert_is_as_before()
    page.select_option("#graph-picker", "dynamo-0")
    expect(page.locator("#details h2")).to_have_text("dynamo-0")
    page.go_back()
    assert_is_as_before()
    page.goto("about:blank")
    page.goto(address)
    assert_is_as_before()

    page.click("#to-overview")
    expect(page.locator("h1")).to_be_visible()
    page.click("#theme")
    page.go_back()
    expect(page.locator("#explorer")).to_be_visible()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_the_story_scrolls_from_the_keyboard_and_starts_at_its_top(report, demo):
    orphan = verdicts(demo, "meta.skipped", reason="no_forward_match")[0]
    page = report(demo, at=at(orphan))
    page.set_viewport_size({"width": 1280, "height": 500})
    panel = page.locator("#details")
    expect(panel.locator("h2")).to_have_text(orphan["node"])
    page.keyboard.press("s")
    page.keyboard.press("End")
    expect(page.locator(".neighbourhood")).to_be_in_viewport(ratio=1)
    expect(panel.locator("h2")).to_have_text(orphan["node"])
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowUp")
    expect(panel.locator("h2")).not_to_have_text(orphan["node"])
    expect(panel.locator("h2")).to_be_in_viewport()


def test_the_keyboard_alone_gets_around(report, demo):
    page = report(demo)
    page.keyboard.press("g")
    expect(page.locator("#details h2")).to_have_text(joint(demo))
    page.keyboard.press("j")
    expect(page.locator("#details h2")).to_have_text("native_layer_norm")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#details h2")).to_contain_text("native_layer_norm_backward")
    page.keyboard.press("d")
    expect(page.locator("#details h2")).to_have_text("native_layer_norm")
    page.select_option("#show", index=2)
    page.keyboard.press("n")
    expect(page.locator("#details .callout")).to_be_visible()
    page.keyboard.press("?")
    expect(page.locator("dialog")).to_be_visible()


def test_a_link_to_nowhere_says_so(report, demo):
    page = report(demo, at=f"#graph={joint(demo)}&node=nothing")
    expect(page.locator("#failure")).to_have_text(
        f"This report has no node nothing in {joint(demo)}."
    )
    page.locator("#forward .row").first.click()
    expect(page.locator("#failure")).to_be_hidden()


def test_every_graph_opens(report, demo):
    page = report(demo)
    slugs = [
        option.get_attribute("value")
        for option in page.locator("#graph-picker option:not([hidden])").all()
    ]
    assert len(slugs) > 1
    for slug in slugs:
        page.select_option("#graph-picker", slug)
        expect(page.locator("#details h2")).to_have_text(slug)
        page.locator("#forward .row").first.click()
        expect(page.locator(".story dt").first).to_be_visible()


def test_a_node_of_a_subgraph_has_a_link_of_its_own(report, assorted, log):
    inner = next(e for e in assorted if e.get("subgraph") and e.get("node") == "sin")
    page = report(assorted, at=at(inner))
    expect(page.locator("#details h2")).to_have_text(f"{inner['subgraph']}/sin")
    assert_story_is_whys(page, log, inner)


def test_a_late_repair_is_in_the_story(report, assorted, log):
    repair = [event for event in named(assorted, "meta.repaired") if "compile_id" not in event][-1]
    page = report(assorted, at=at(repair))
    expect(page.locator(".story").last).to_contain_text("repaired")
    assert_story_is_whys(page, log, repair)


def test_users_text_stays_text(report, assorted):
    page = report([assorted[0] | {"command": ["<b>python</b>"]}, *assorted[1:]])
    expect(page.locator(".command")).to_contain_text("<b>python</b>")
    expect(page.locator(".finding .source", has_text="# </script><marquee>").first).to_be_visible()
    page.goto(page.url + at(named(assorted, "meta.indexed", node="addmm")[0]))
    for text in (
        "<i>key",
        "</script><img src=x onerror=alert(1)>",
        "<u>part</u>",
        '__proto__="${data}"',
    ):
        expect(page.locator(".story").first).to_contain_text(text)
    expect(page.locator("#colour")).to_contain_text("label <i>key")
    expect(page.locator("b, i, u, img, marquee")).to_have_count(0)
    page.click("#to-memory")
    expect(page.locator(".leaves")).to_contain_text("# </script><marquee>")
    expect(page.locator("b, i, u, img, marquee")).to_have_count(0)
