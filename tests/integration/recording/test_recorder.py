"""The log stays whole when threads, forks, limits and other recordings come into the middle of a
trace.
"""

import collections
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.traceback import preserve_node_meta

import graphlog
import programs
from graphlog.format.span_ids import MAX_EVENTS
from support import log_files, named, read_log, script, warnings_in


def unique(pairs):
    assert len(pairs) == len(dict(pairs)), pairs
    return dict(pairs)


def test_each_line_names_a_field_once_and_the_last_line_counts_them_all(tmp_path):
    graphlog.enable("annotation", dir=tmp_path / "graphlog-runs")
    try:
        with graphlog.capture() as run:
            programs.slice_assignment(3)
    finally:
        graphlog.disable()
    lines = log_files(tmp_path)[0].read_bytes().splitlines()
    *events, last = [json.loads(line, object_pairs_hook=unique) for line in lines]
    assert last["counts"] == collections.Counter(e["event"] for e in events)
    assert [without_ids(e) for e in events[1:]] == [without_ids(e) for e in run.events[1:-1]]


def without_ids(event):
    return {
        name: value
        for name, value in event.items()
        if name not in ("ts", "run") and not name.endswith("_id")
    }


def test_threads_that_trace_and_log_at_once_lose_and_tear_nothing(tmp_path):
    source = """
        import sys, threading, graphlog, torch
        sys.setswitchinterval(1e-5)
        graphlog.register_artifact("mine", "Steps")
        log = graphlog.get_artifact_logger(__name__, "mine")

        def work():
            tracer = torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph())
            for index in range(500):
                tracer.create_node("call_function", torch.sin, (), {})
                log.info("step", index=index)

        threads = [threading.Thread(target=work) for _ in range(4)]
        with torch.fx.traceback.preserve_node_meta():
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
    """
    assert script(tmp_path, source, GRAPHLOG="annotation,mine").returncode == 0
    *events, last = read_log(tmp_path)
    assert last["counts"] == collections.Counter(e["event"] for e in events)
    assert (last["counts"]["seq_nr.assigned"], last["counts"]["step"], last["dropped"]) == (
        2000,
        2000,
        0,
    )
    assert max(collections.Counter(e["span_id"] for e in events).values()) <= MAX_EVENTS


def test_no_line_follows_the_last_when_recording_ends_under_a_tracing_thread(tmp_path):
    source = """
        import sys, threading, time, graphlog, torch
        sys.setswitchinterval(1e-5)

        def work():
            while True:
                tracer = torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph())
                for _ in range(50):
                    tracer.create_node("call_function", torch.sin, (), {})

        with torch.fx.traceback.preserve_node_meta():
            threading.Thread(target=work, daemon=True).start()
            for index in range(30):
                graphlog.enable("annotation", dir=f"runs-{index}")
                time.sleep(0.03)
                graphlog.disable()
    """
    assert warnings_in(script(tmp_path, source).stderr) == []
    logs = [
        [*map(json.loads, file.read_bytes().splitlines())]
        for file in tmp_path.glob("runs-*/latest/*.jsonl")
    ]
    assert sum(len(named(log, "seq_nr.assigned")) for log in logs) > 100
    for *events, last in logs:
        assert last["counts"] == collections.Counter(e["event"] for e in events)


@pytest.mark.release
def test_a_filter_by_name_counts_what_it_leaves_out(tmp_path):
    source = """
        import torch
        torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
    """
    script(tmp_path, source, GRAPHLOG="annotation")
    whole = read_log(tmp_path)[-1]["counts"]
    script(tmp_path, source, GRAPHLOG="annotation", GRAPHLOG_EVENTS="-seq_nr.*")
    *events, last = read_log(tmp_path)
    assert last["filtered"] == whole.pop("seq_nr.assigned") > 5
    assert last["counts"] == collections.Counter(e["event"] for e in events) == whole


CHAIN = """
    import contextlib, os, resource, graphlog, torch
    from torch.fx.experimental.proxy_tensor import make_fx

    def chain(x):
        for index in range(200):
            if index == 50:
                MIDWAY
            x = x.sin()
        return x

    stack = contextlib.ExitStack()
    with torch.fx.traceback.preserve_node_meta():
        make_fx(chain)(torch.ones(1))
"""


def traced_chain(folder, midway="pass", then="", **env):
    done = script(folder, CHAIN.replace("MIDWAY", midway) + then, GRAPHLOG="annotation", **env)
    assert done.returncode == 0, done.stderr
    return done, read_log(folder)


def test_a_disk_that_fills_in_the_middle_of_a_line_leaves_whole_lines_and_a_count(tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))"
    done, events = traced_chain(tmp_path, limit, PYTHONDONTWRITEBYTECODE=1)
    (warning,) = warnings_in(done.stderr)
    assert "cannot write" in warning
    assert 50 < len(named(events, "seq_nr.assigned")) < 200
    dropped = int(re.search(r"(\d+) dropped by json", done.stderr)[1])
    assert len(events) + dropped == len(traced_chain(tmp_path)[1])


def test_the_size_cap_holds_in_the_middle_of_a_trace(tmp_path):
    *kept, capped, last = traced_chain(tmp_path, GRAPHLOG_MAX_SIZE=60_000)[1]
    lines = log_files(tmp_path)[0].read_bytes().splitlines(keepends=True)
    assert capped["event"] == "log.capped"
    assert 59_000 < sum(map(len, lines[:-2])) <= 60_000
    assert len(kept) + last["dropped"] == sum(last["counts"].values())


def test_a_child_forked_in_the_middle_of_a_trace_writes_to_its_own_file(tmp_path):
    traced_chain(tmp_path, "os.fork() and os.wait()")
    logs = [[*map(json.loads, file.read_bytes().splitlines())] for file in log_files(tmp_path)]
    assert sorted(
        len(named(log, "seq_nr.assigned", target="aten.sin.default")) for log in logs
    ) == [150, 200]
    assert [len({e["pid"] for e in log}) for log in logs] == [1, 1]


def test_a_recording_that_begins_in_the_middle_of_a_trace_misses_nothing_from_then_on(tmp_path):
    then = "    print(sum(e.get('target') == 'aten.sin.default' for e in run.events))"
    done, events = traced_chain(
        tmp_path, "global run; run = stack.enter_context(graphlog.capture())", then
    )
    assert (int(done.stdout), len(named(events, "seq_nr.assigned", target="aten.sin.default"))) == (
        150,
        200,
    )


def test_a_recording_that_another_thread_begins_and_ends_has_the_nodes_in_between():
    tracer, capture = torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph()), graphlog.capture()

    def trace(op):
        for _ in range(100):
            tracer.create_node("call_function", op, (), {})

    with graphlog.capture() as whole, preserve_node_meta(), ThreadPoolExecutor(1) as other:
        trace(torch.sin)
        part = other.submit(capture.__enter__).result()
        trace(torch.cos)
        other.submit(capture.__exit__, None, None, None).result()
        trace(torch.tan)
    assert [e["target"] for e in part.events if "node" in e] == ["torch.cos"] * 100
    assert len(named(whole.events, "seq_nr.assigned")) == 300


def test_a_line_that_was_under_way_when_the_log_closed_stays_out_of_the_jobs_own_file(tmp_path):
    source = """
        import sys, graphlog, torch
        tracer, files = torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph()), []

        def as_a_signal_handler_might(frame, what, function):
            if what == "c_return" and function.__name__ == "time_ns":
                sys.setprofile(None)
                graphlog.disable()
                files.extend(open(f"checkpoint-{index}", "w") for index in range(20))

        with torch.fx.traceback.preserve_node_meta():
            for index in range(10):
                sys.setprofile(as_a_signal_handler_might if index == 5 else None)
                tracer.create_node("call_function", torch.sin, (), {})
    """
    assert warnings_in(script(tmp_path, source, GRAPHLOG="annotation").stderr) == []
    assert [file.read_text() for file in tmp_path.glob("checkpoint-*")] == [""] * 20
    assert read_log(tmp_path)[-1]["event"] == "run.finished"
