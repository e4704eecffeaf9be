"""Lines are put together from JSON text, by short ways where those apply. They must read as if encoded whole."""

import collections
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from graphlog import encoding, spans
from graphlog.probes import parts, places
from graphlog.values import clean_labels
from support import ROOT, log_files, named, read_log, script, warnings_in

ODD = 'a"b\\c\n\x00é\u2028{}%s'
PROGRAMS = """
    import sys, programs, regions, torch
    from graphlog.probes import context, nodes, timeline

    if sys.argv[1:]:
        context.Source = lambda node, part, outer, _, *rest: timeline.Source(node, part, outer, False, *rest)
        nodes.get_ident = lambda: -1
    for program in programs.ALL:
        torch.compiler.reset()
        program()
    regions.Compiled(regions.RIGHT + regions.WRONG)
"""


def unique(pairs):
    assert len(pairs) == len(dict(pairs)), pairs
    return dict(pairs)


def comparable(folder):
    """The lines but for their time and process, with span ids numbered as they come."""
    ids = collections.defaultdict(lambda: len(ids))
    lines = log_files(folder)[0].read_bytes().splitlines()[1:]
    for event in (json.loads(line, object_pairs_hook=unique) for line in lines):
        event |= {field: ids[event[field]] for field in ("span_id", "parent_span_id") if field in event}
        yield {field: value for field, value in event.items() if field not in ("ts", "run", "pid", "trace_id")}


@pytest.mark.slow
def test_the_short_ways_write_what_the_long_ways_do(tmp_path):
    env = {"GRAPHLOG": "annotation", "PYTHONPATH": ROOT / "tests", "PYTHONHASHSEED": 0}
    assert script(tmp_path, PROGRAMS, **env).returncode == 0
    short = list(comparable(tmp_path))
    assert script(tmp_path, PROGRAMS, "long", GRAPHLOG_MODULES="*", **env).returncode == 0
    assert len(named(short, "seq_nr.assigned", role="backward")) > 100
    assert short[-1]["counts"] == collections.Counter(["run.started", *(e["event"] for e in short[:-1])])
    assert short == list(comparable(tmp_path))


def test_both_ways_of_describing_a_node_agree():
    model, joints = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), []

    def keep(joint, *args, **kwargs):
        joints.append([places.about(node, "", {}) for node in joint.graph.nodes])
        return default_partition(joint, *args, **kwargs)

    def step(x):
        with annotate({"stage": 1}):
            return model(x)

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=keep)
    with graphlog.capture() as run:
        torch.compile(step, backend=backend)(torch.ones(2, 2))
    verdicts = {e["node"]: e for e in run.events if "joint" in e and "node" in e}
    assert any({"module", "line", "custom"} <= whole.keys() for whole in joints[0])
    for whole in (whole for whole in joints[0] if whole["op"] == "call_function"):
        fields = ("op", "target", "seq_nr", "module", "module_class", "file", "line", "custom")
        assert [verdicts[whole["node"]].get(field) for field in fields] == [whole.get(field) for field in fields]


def test_odd_text_in_every_name_stays_text(tmp_path):
    source = f"""
        import torch
        from torch.fx.traceback import annotate, preserve_node_meta
        odd = {ODD!r}
        graph = torch.fx.Graph()
        first = graph.placeholder("x")
        first.name = odd
        first.meta = {{"nn_module_stack": {{"key": (odd, type("a'\\"b", (), {{}}))}}, "custom": {{odd: odd}}}}
        first.meta["stack_trace"] = '  File "a\\\\\\\\"b.py", line 3, in f'
        tracer = torch.fx.proxy.GraphAppendingTracer(graph)
        with preserve_node_meta(), torch.fx.traceback.set_current_meta(first):
            for name in (odd, odd, "\\udc80"):
                first.name = name
                tracer.create_node("call_method", name, (first,), {{}})
    """
    assert script(tmp_path, source, GRAPHLOG="annotation").returncode == 0
    events = read_log(tmp_path)
    *made, surrogate = named(events, "seq_nr.assigned")
    assert [(e["target"], e["inputs"], e["module"], e["custom"]) for e in made] == [(ODD, [ODD], ODD, {ODD: ODD})] * 2
    assert {(e["module_class"], e["file"]) for e in made} == {("a'\"b", 'a\\\\"b.py')}
    assert (surrogate["target"], surrogate["inputs"]) == ("\\udc80", ["?"])
    assert (events[-1]["counts"]["seq_nr.assigned"], events[-1]["dropped"]) == (3, 0)


def test_labels_that_only_look_like_the_last_ones_are_told_apart():
    held = [0]
    labels = [{"k": 1}, {"k": True}, {"k": 1.0}, {"k": 0.0}, {"k": -0.0}, {"j": 1}, {1: 1}, {True: 1}, {"k": held}]

    def program(x):
        for each in [*labels, labels[-1]]:
            held[0] += 1
            with annotate(each):
                x = x.sin()
        return x

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(program)(torch.ones(1))
    said = [json.dumps(e["custom"]) for e in named(run.events, "seq_nr.assigned", target="aten.sin.default")]
    assert said == [json.dumps(clean_labels(each)) for each in [*labels[:-1], {"k": [9]}, {"k": [10]}]]


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)


@given(st.lists(st.dictionaries(st.sampled_from(["a", "b", "stream", "\ud800", 1]), scalars, max_size=3)))
def test_any_run_of_labels_reads_back(customs):
    for custom in [copy for each in customs for copy in (each, dict(each))]:
        labels = parts.labels_of(custom)
        assert encoding.fields_in(labels.part).get("custom", {}) == clean_labels(custom)
        custom.pop("stream", None)  # PyTorch's own key
        assert encoding.fields_in(labels.users_part).get("custom", {}) == clean_labels(custom)


def test_what_is_remembered_is_bounded():
    for index in range(20_000):
        assert parts.line_of(f'File "a.py", line {index}') == f',"file":"a.py","line":{index}'
    assert len(parts.lines) < 10_000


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
    assert (last["counts"]["seq_nr.assigned"], last["counts"]["step"], last["dropped"]) == (2000, 2000, 0)
    assert max(collections.Counter(e["span_id"] for e in events).values()) <= spans.MAX_EVENTS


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
    logs = [[*map(json.loads, file.read_bytes().splitlines())] for file in tmp_path.glob("runs-*/latest/*.jsonl")]
    assert sum(len(named(log, "seq_nr.assigned")) for log in logs) > 100
    for *events, last in logs:
        assert last["counts"] == collections.Counter(e["event"] for e in events)


def test_a_filter_by_name_holds_on_the_short_way(tmp_path):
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
    assert sorted(len(named(log, "seq_nr.assigned", target="aten.sin.default")) for log in logs) == [150, 200]
    assert [len({e["pid"] for e in log}) for log in logs] == [1, 1]


def test_a_recording_that_begins_in_the_middle_of_a_trace_misses_nothing_from_then_on(tmp_path):
    then = "    print(sum(e.get('target') == 'aten.sin.default' for e in run.events))"
    done, events = traced_chain(tmp_path, "global run; run = stack.enter_context(graphlog.capture())", then)
    assert (int(done.stdout), len(named(events, "seq_nr.assigned", target="aten.sin.default"))) == (150, 200)


def test_a_recording_that_another_thread_begins_misses_nothing_however_slow_that_thread_is(tmp_path):
    source = """
        import sys, threading, time, graphlog, torch
        runs, tracer = [], torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph())

        def begin():
            sys.setprofile(lambda frame, *_: frame.f_code.co_name == "select_artifacts" and time.sleep(0.01))
            runs.append(capture.__enter__())

        capture = graphlog.capture()
        with torch.fx.traceback.preserve_node_meta():
            tracer.create_node("call_function", torch.sin, (), {})
            threading.Thread(target=begin).start()
            while not runs:
                tracer.create_node("call_function", torch.sin, (), {})
            for _ in range(100):
                tracer.create_node("call_function", torch.cos, (), {})
        print(sum(e.get("target") == "torch.cos" for e in runs[0].events))
    """
    assert script(tmp_path, source, GRAPHLOG="annotation").stdout == "100\n"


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
