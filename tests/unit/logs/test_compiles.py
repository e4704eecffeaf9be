from collections import Counter

from graphlog.logs.compiles import find_compile, stream_compiles, whole_compiles

from graphlog.logs.model import Process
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
    log = Log.of_events(
        [
            first,
            *(event for event in body if event.get("purpose") != "backward"),
            *other,
            *backward,
            last,
        ]
    )

    assert expected not in [
        sizes(compile) for compile in stream_compiles(log.events()) if compile.compile_id == "0/0"
    ]
    whole = {
        compile.compile_id: sizes(compile) for compile in whole_compiles(log) if compile.graphs
    }
    assert whole == {"0/0": expected, "1/0": expected}
    assert sizes(find_compile(log, Process.of(first), "0/0", "joint-1")) == expected
    assert [compile.compile_id for compile in Run(log).compiles[0]] == ["0/0", "1/0"]
