"""A node's name, module, line and labels, as the log gives them."""

import json

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from graphlog.format.sanitize import sanitize, sanitize_labels
from graphlog.probes.tracing import places
from graphlog.probes.tracing.evidence import Owner
from support import named, read_log, script

ODD = 'a"b\\c\n\x00é\u2028{}%s'


def test_a_verdict_shows_the_node_as_the_partitioner_gets_it():
    model, joints = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh()), []

    def keep(joint, *args, **kwargs):
        joints.append([dict(node.meta, name=node.name, op=node.op) for node in joint.graph.nodes])
        return default_partition(joint, *args, **kwargs)

    def step(x):
        with annotate({"stage": 1}):
            return model(x)

    backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=keep)
    with graphlog.capture() as run:
        torch.compile(step, backend=backend)(torch.ones(2, 2))
    verdicts = {e["node"]: e for e in run.events if "joint" in e and "node" in e}
    computing = [meta for meta in joints[0] if meta["op"] == "call_function"]
    assert any("fwd_nn_module_stack" in meta and meta.get("custom") for meta in computing)
    for meta in computing:
        verdict = verdicts[meta["name"]]
        assert (verdict["seq_nr"], verdict.get("custom")) == (meta["seq_nr"], meta.get("custom"))
        if stack := meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack"):
            path, kind = [*stack.values()][-1]
            assert (verdict["module"], verdict["module_class"]) == (
                places.module_path(path),
                kind.__name__,
            )
        if "stack_trace" in meta and not meta.get("is_gradient_acc"):
            assert f'File "{verdict["file"]}", line {verdict["line"]},' in meta["stack_trace"]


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
    assert [(e["target"], e["inputs"], e["module"], e["custom"]) for e in made] == [
        (ODD, [ODD], ODD, {ODD: ODD})
    ] * 2
    assert {(e["module_class"], e["file"]) for e in made} == {("a'\"b", 'a\\\\"b.py')}
    assert (surrogate["target"], surrogate["inputs"]) == ("\\udc80", ["\\udc80"])
    assert (events[-1]["counts"]["seq_nr.assigned"], events[-1]["dropped"]) == (3, 0)


def test_labels_that_only_look_like_the_last_ones_are_told_apart():
    held = [0]
    labels = [
        {"k": 1},
        {"k": True},
        {"k": 1.0},
        {"k": 0.0},
        {"k": -0.0},
        {"j": 1},
        {1: 1},
        {True: 1},
        {"k": held},
    ]

    def program(x):
        for each in [*labels, labels[-1]]:
            held[0] += 1
            with annotate(each):
                x = x.sin()
        return x

    with graphlog.capture() as run, preserve_node_meta():
        make_fx(program)(torch.ones(1))
    said = [
        json.dumps(e["custom"])
        for e in named(run.events, "seq_nr.assigned", target="aten.sin.default")
    ]
    assert said == [
        json.dumps(sanitize_labels(each)) for each in [*labels[:-1], {"k": [9]}, {"k": [10]}]
    ]


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
)


@given(st.dictionaries(st.sampled_from(["a", "b", "stream", "\ud800", 1]), scalars, max_size=3))
def test_a_node_has_all_its_labels_and_an_owner_only_the_users(custom):
    assert places.place_of({"custom": custom}).get("custom", {}) == sanitize(custom)
    owner = Owner.of_meta({"custom": custom})
    custom.pop("stream", None)  # PyTorch's own key
    assert owner.place.get("custom", {}) == sanitize(custom)


def test_what_is_remembered_is_bounded():
    for index in range(20_000):
        assert places.line_in(f'File "a.py", line {index}') == {"file": "a.py", "line": index}
    assert places.line_in.cache_info().currsize < 10_000
