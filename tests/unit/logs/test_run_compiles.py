from collections import Counter

from graphlog.logs.run import Run


def sizes(compile):
    return {graph.purpose: len(graph.nodes) for graph in compile.graphs.values()}


def test_a_backward_that_is_compiled_later_joins_its_compile(events):
    first, *body, last = events
    nodes = {
        (event["purpose"], event["node"])
        for event in events
        if "node" in event and "old_name" not in event
    }
    expected = Counter(purpose for purpose, _ in nodes)
    backward = [event for event in body if event.get("purpose") == "backward"]
    other = [event | {"compile_id": "1/0"} for event in body]
    run = Run.of_events(
        [
            first,
            *(event for event in body if event.get("purpose") != "backward"),
            *other,
            *backward,
            last,
        ]
    )

    found = {compile.compile_id: sizes(compile) for compile in run.compiles() if compile.graphs}
    assert found == {"0/0": expected, "1/0": expected}
