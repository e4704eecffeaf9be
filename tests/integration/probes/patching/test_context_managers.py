"""`annotate` as a decorator, which graphlog must leave as Dynamo knows it, and so cannot watch."""

import contextlib

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

import graphlog
from programs import param
from support import named, script


def decorated(labels, function):
    return annotate(labels)(function)


def in_a_block(labels, function):
    def run(*args):
        with annotate(labels):
            return function(*args)

    return run


def before_any_trace(make):
    return make()


def within_a_trace(make):
    made = []
    make_fx(lambda x: made.append(make()) or x)(torch.ones(1))
    return made[0]


@pytest.mark.parametrize("when", [before_any_trace, within_a_trace])
@pytest.mark.parametrize("on", [graphlog.capture, graphlog.repairing])
def test_a_decorated_function_compiles_as_with_graphlog_off(on, when):
    def graphs_under(switch):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs):
            graphs.append((graph.code, [node.meta.get("custom") for node in graph.graph.nodes]))
            return graph

        with switch:
            block = when(lambda: decorated({"stage": 1}, lambda x: x.sin() * 2))
            compiled = torch.compile(lambda x: block(x + 1).cos(), backend=backend, fullgraph=True)
            for _ in range(3):
                compiled(torch.ones(2))
        if on is graphlog.capture:  # the end of repair drops compiled code
            compiled(torch.ones(2))
        return graphs

    off = graphs_under(contextlib.nullcontext())
    assert [labels.count({"stage": 1}) for _, labels in off] == [2]
    assert graphs_under(on()) == off


def program_with(label):
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(label({"stage": 9, "mine": 1}, lambda ctx, grad: grad * 3))

    def ends_on_a_view(x):
        y = Triple.apply(x * 2)
        y[:1] = x[:1].cos()
        return y

    inner = label({"stage": 1}, ends_on_a_view)
    return lambda x: inner(x.exp()).tanh()


def whole_step(label, **options):
    program = program_with(label)

    def step(x):
        loss = program(x).sum()
        with annotate({"microbatch": 0}):
            return label({"microbatch": 1}, torch.autograd.grad)(loss, x)

    with preserve_node_meta():
        make_fx(step, **options)(param(2))


def compiled(label):
    torch.compile(program_with(label), backend="aot_eager")(param(2)).sum().backward()


def opaque_to_dynamo(label):
    program = program_with(label)
    opaque = torch.compiler.allow_in_graph(lambda x: program(x))

    class Model(torch.nn.Module):
        def forward(self, x):
            return opaque(x).sin()

    torch.compile(torch.nn.Sequential(Model()), backend="aot_eager")(param(2)).sum().backward()


def in_a_custom_op(label):
    with torch.library._scoped_library("decorated", "DEF") as library:
        library.define("op(Tensor x) -> Tensor")
        library.impl("op", program_with(label), "CompositeImplicitAutograd")

        class Model(torch.nn.Module):
            def forward(self, x):
                return torch.ops.decorated.op(x).sin()

        torch.compile(torch.nn.Sequential(Model()), backend="aot_eager")(param(2)).sum().backward()


def before_dispatch(label):
    whole_step(label, pre_dispatch=True)


@pytest.mark.parametrize(
    "trace", [whole_step, compiled, opaque_to_dynamo, in_a_custom_op, before_dispatch]
)
def test_the_evidence_is_that_of_a_with_block(trace):
    def evidence(label):
        torch.compiler.reset()
        with graphlog.capture() as run:
            trace(label)
        backward = named(run.events, "seq_nr.assigned", role="backward")
        return [
            (e["node"], e["owner"].get("custom"), e.get("written"), e.get("kept")) for e in backward
        ]

    watched = evidence(in_a_block)
    assert {"stage": 1} in [owner for _, owner, _, _ in watched]
    assert {"stage": 9, "mine": 1} in [written for _, _, written, _ in watched]
    assert evidence(decorated) == watched


def test_dynamo_is_offered_no_frame_of_ours(tmp_path):
    source = """
        import torch

        def outer(x):
            with torch.fx.traceback.annotate({"stage": 1}):
                return x.sin()

        torch._dynamo.eval_frame.skip_code(outer.__code__)
        torch.compile(outer, backend="eager")(torch.ones(2))
        print(dict(torch._dynamo.utils.counters))
    """
    off, on = (script(tmp_path, source, GRAPHLOG=value).stdout for value in (0, 1))
    assert on == off != ""
