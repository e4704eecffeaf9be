import pytest

expect = pytest.importorskip("playwright.sync_api").expect
NODES = 100_000


def chain(started):
    """The log of one graph in which each node reads the one before, with a thousand nodes to a
    layer.
    """
    graph = {key: started[key] for key in ("v", "ts", "run", "rank", "pid")}
    graph |= {"artifact": "annotation", "graph": "make_fx-0", "purpose": "make_fx"}
    yield started
    yield graph | {"event": "graph.started"}
    for index in range(NODES):
        node = {
            "event": "node.created",
            "node": f"sin_{index}",
            "op": "call_function",
            "target": "aten.sin.default",
        }
        yield (
            graph
            | node
            | {"inputs": [f"sin_{index - 1}"] if index else [], "module": f"layers.{index // 1000}"}
        )
    yield graph | {"event": "graph.finished", "node_count": NODES}


@pytest.mark.release
def test_a_graph_of_100_000_nodes_can_be_browsed(report, demo):
    page = report(chain(demo[0]), at="#graph=make_fx-0")
    expect(page.locator("#forward .count")).to_have_text("100,000 nodes")
    page.keyboard.press("End")
    expect(page.locator("#details h2")).to_have_text("sin_99999")
    expect(page.locator(".row[aria-selected=true]")).to_be_in_viewport()
    expect(page.locator(".neighbourhood text")).to_have_text(
        ["sin_99997", "sin_99998", "sin_99999"]
    )
    assert page.locator(".row").count() < 100  # only those in view exist

    page.fill("#search", "layers.73")
    expect(page.locator("#forward .count")).to_have_text("1,000 of 100,000 nodes")
    page.select_option("#fold", label="100 modules")
    expect(page.locator(".row .name")).to_have_text(["layers.73"])
