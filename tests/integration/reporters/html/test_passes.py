"""What the page shows of nodes that passes made, changed, renamed or removed."""

import pytest

from support import named

expect = pytest.importorskip("playwright.sync_api").expect
LAYERS = "layers_of_a_model_whose_attributes_have_very_long_names"


def graph(events, purpose):
    return next(event["graph"] for event in events if event.get("purpose") == purpose)


def lost_nodes(events):
    return [event["node"] for event in named(events, "node.added", **{"pass": "swap_sines"})]


def test_the_stage_chart_tells_lost_labels_from_fewer_nodes(report, passes):
    page = report(passes)
    chart = page.locator(".coverage", has_text="label stage")
    dropped, swapped = (
        chart.locator(".stage", has_text=name) for name in ("drop_clones", "swap_sines")
    )
    expect(dropped.locator(".nodes")).to_contain_text("(12 fewer)")
    expect(dropped.locator(".lost")).to_have_text("0")
    expect(swapped.locator(".nodes")).not_to_contain_text("fewer")
    expect(swapped.locator(".lost")).to_have_text("2")
    swapped.locator(".lost a").click()
    expect(page.locator(".row .name")).to_have_text(lost_nodes(passes))


def test_a_node_that_lost_its_module_is_folded_and_found_with_it(report, passes):
    first, second = lost_nodes(passes)
    page = report(passes)
    where = page.locator(".finding", has_text="swap_sines").locator(".source .path").text_content()
    page.goto(f"{page.url}#graph={graph(passes, 'forward')}&fold=1&node={second}")
    expect(page.locator(".fold[aria-expanded=true]")).to_have_attribute("title", f"{LAYERS}.1")
    expect(page.locator(".fold", has_text="no module")).to_have_count(0)
    page.select_option("#fold", "0")
    for query, found in (
        (where, [first, second]),
        (f"{LAYERS}.0", [first]),
        (f"{LAYERS}.*", [first, second]),
    ):
        page.fill("#search", f"sinh {query}")
        expect(page.locator(".row .name")).to_have_text(found)


def test_search_takes_what_graphlog_prints(report, passes):
    [copied] = named(passes, "node.copied", graph=graph(passes, "forward"), node="tanh_3")
    lowered = copied | {"event": "node.lowered", "kernel": "cpp_fused_tanh_7"}
    page = report([*passes[:-1], lowered, passes[-1]], at=f"#graph={graph(passes, 'joint')}")
    line = named(passes, "meta.indexed", node="sin_1")[0]["line"]
    searches = {
        "cpp_fused_tanh_7": ["tanh_3"],
        "swap_sines": ["sin", "sin_1"],
        "SinBackward0 cos {stage=11}": ["cos"],
        "aten.sin {stage=1}": ["sin_1"],
        f'{{stage=1, kind="a b"}} in {LAYERS}.1 (Layer) at train.py:{line} aten.sin': ["sin_1"],
        "( [ \\ {": [],
    }
    for query, found in searches.items():
        page.fill("#search", query)
        expect(page.locator(".row .name")).to_have_text(found)


def test_a_node_is_shown_as_it_ends_up(report, passes):
    page = report(passes, at=f"#graph={graph(passes, 'forward')}&colour=label:stage&key=stage=99")
    expect(page.locator(".row .name")).to_have_text(["tanh_11"])


def test_dynamos_nodes_have_their_edges_and_both_names(report, demo):
    page = report(demo, at="#graph=dynamo-0&node=relu")
    page.click(".neighbourhood a[href$='node=q']")
    expect(page.locator("#details h2")).to_have_text("q")
    for name in ("q_1", "linear_1"):
        page.fill("#search", name)
        page.keyboard.press("Enter")
        expect(page.locator("#details h2")).to_have_text("q_1")


def test_the_nodes_that_a_story_names_are_links(report, passes):
    forward, joint = graph(passes, "forward"), graph(passes, "joint")
    page = report(passes, at=f"#graph={forward}&node={lost_nodes(passes)[0]}")
    expect(page.locator(".callout a")).to_have_text(["sin"])
    targets = page.locator(".story a[title]").evaluate_all(
        "links => links.map((link) => [link.title, link.href])"
    )
    assert {title for title, _ in targets} == {
        f"sin in {forward}",
        f"sin in {joint}",
        "to in dynamo-0",
    }
    # Elsewhere it is the English word.
    assert [title for title, _ in targets].count("to in dynamo-0") == 1
    for title, address in dict(targets).items():
        page.goto(address)
        name, _, graph_id = title.split()
        expect(page.locator("#graph-picker")).to_have_value(graph_id)
        expect(page.locator("#details h2")).to_have_text(name)


def test_what_is_cut_can_be_read(report, passes):
    page = report(passes, at=f"#graph={graph(passes, 'joint')}&colour=label:stage&fold=1&node=sin")
    expect(page.locator("#details h2")).to_have_text("sin")
    cut = page.evaluate("""() => [...document.querySelectorAll("#stage span")]
        .filter((span) => !span.firstElementChild?.matches("span"))
        .filter((span) => span.textContent.startsWith("…") || span.scrollWidth > span.clientWidth)
        .map((span) => [span.textContent.replace("…", ""), span.closest("[title]")?.title ?? ""])""")
    assert cut
    assert [text for text, title in cut if text not in title] == []

    expect(page.locator("#legend")).not_to_contain_text("stage=11")
    page.locator("#legend").get_by_text("Show 2 more").click()
    page.locator("#legend .key", has_text="stage=11").click()
    expect(page.locator("#legend [aria-pressed=true]")).to_contain_text("stage=11")
