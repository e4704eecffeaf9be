"""A CUDA backward runs on a thread of the engine's, which numbers new autograd nodes from a counter
of its own.

On the CPU the engine does the same once backwards nest 60 deep. Each test runs that way, and on
CUDA if there is one.
"""

import collections
import threading

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

import graphlog
import regions
from support import named

counter = torch.autograd._get_sequence_nr


def nested(work, depth=61):
    """Each level is the last callback of a backward, so that no autograd node is running
    meanwhile.
    """
    if not depth:
        return work()
    results, leaf = [], torch.ones((), requires_grad=True)
    descend = torch.enable_grad()(lambda: results.append(nested(work, depth - 1)))
    leaf.register_hook(
        lambda grad: torch.autograd.Variable._execution_engine.queue_callback(descend)
    )
    leaf.backward()
    return results[0]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def count_up_to(number):
    with _disable_current_modes(), torch.enable_grad(), torch._C.DisableTorchFunction():
        leaf = torch.ones((), requires_grad=True)
        while counter() < number:
            leaf.neg()


def trace(program, device, offset=0):
    """Traces `program(x, loss_ready)`.

    With an `offset`, the engine's thread runs it and counts from there on.

    That is relative to the calling thread's counter at the start, so the two give out the same
    numbers.
    """
    count_up_to(counter() + 1000)  # past what the engine's threads have reached
    threads, start = set(), counter()

    def align(grad):
        if offset is not None and not threads:
            assert counter() <= start + offset
            count_up_to(start + offset)
        threads.add(threading.get_ident())

    def loss_ready(loss):
        loss.register_hook(align)
        return loss

    def work():
        x = torch.linspace(0.1, 1, 4, device=device).reshape(2, 2).requires_grad_()
        with preserve_node_meta(), torch.autograd.set_multithreading_enabled(offset is not None):
            return make_fx(lambda x: program(x, loss_ready))(x)

    graph = nested(work) if device == "cpu" and offset is not None else work()
    assert (threading.get_ident() in threads) == (offset is None)
    return graph


def part(name, function, *args):
    with annotate({"part": name}):
        return function(*args)


def two_parts(x):
    return part("second", lambda t: (t @ t).tanh(), part("first", lambda t: t.sin() * t, x))


def first_derivative(x, loss_ready):
    return torch.autograd.grad(loss_ready(two_parts(x).sum()), x)


def penalised(grad):
    return part("penalty", lambda t: (t.exp() - 1).pow(3).t().mean(), grad)


def second_derivative(x, loss_ready):
    (grad,) = torch.autograd.grad(loss_ready(two_parts(x).sum()), x, create_graph=True)
    return torch.autograd.grad(penalised(grad), x)


def second_derivative_through_grad(x, loss_ready):
    loss_ready(two_parts(x).sum()).backward(create_graph=True)
    return torch.autograd.grad(penalised(x.grad), x)


def checkpointed(x, loss_ready, reentrant=False):
    hidden = part("before", torch.cos, x)
    with annotate({"around": 1}):
        hidden = checkpoint(two_parts, hidden, use_reentrant=reentrant)
    loss_ready(part("after", torch.sigmoid, hidden).sum()).backward()
    return x.grad


def reentrant_microbatches(x, loss_ready):
    return [checkpointed(x, loss_ready, reentrant=True) for _ in range(3)]


def reentrant_with_a_captured_tensor(x, loss_ready):
    bias = part("bias", torch.neg, x)
    hidden = checkpoint(
        lambda t: two_parts(t) + bias, part("before", torch.cos, x), use_reentrant=True
    )
    loss_ready((hidden + bias).sum()).backward()
    return x.grad


def functions_and_views(x, loss_ready):
    hidden = part("function", regions.Halve.apply, x)
    hidden = part("view", regions.inplace_on_view, hidden, x)
    return torch.autograd.grad(loss_ready(hidden.sum()), x)


def branch(x, loss_ready):
    hidden = torch.cond(x.sum() > 0, two_parts, lambda t: t.cos(), (x,))
    return torch.autograd.grad(loss_ready(hidden.sum()), x)


def owners_in(program, device, offset):
    torch.compiler.reset()
    with graphlog.capture() as run:
        trace(program, device, offset)
    assert run.events[-1]["dropped"] == 0
    made = [e for e in named(run.events, "seq_nr.assigned") if "role" in e]
    return [(e["target"], e["grad_fn"], e["role"], e.get("owner")) for e in made], run


def unknown_among(found, right):
    """How many owners are missing. None may be wrong."""
    found, right = (
        collections.Counter((*row[:3], str(row[3])) for row in rows) for rows in (found, right)
    )
    missed = (right - found).elements()
    assert sorted((found - right).elements()) == sorted((*row[:3], "None") for row in missed)
    return (found - right).total()


PROGRAMS = [
    first_derivative,
    second_derivative,
    second_derivative_through_grad,
    checkpointed,
    reentrant_microbatches,
    reentrant_with_a_captured_tensor,
    functions_and_views,
    branch,
]


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_owners_are_those_that_one_thread_finds(program, device):
    right, _ = owners_in(program, device, None)
    assert sum("custom" in (owner or ()) for *_, owner in right) > 3
    # The engine goes by the numbers, so the order may differ.
    for offset in (-500, -7, -2, 0, 1, 3, 6, 500):
        # From 2.14 on, make_fx makes nodes that no backward reaches. Their numbers cannot be ruled
        # out as the caller's.
        may_clash = abs(offset) < 500 and torch.__version__ >= "2.14"
        assert (
            unknown_among(owners_in(program, device, offset)[0], right)
            <= may_clash * len(right) / 4
        ), offset


def test_a_node_that_either_thread_may_have_made_has_no_owner_rather_than_a_wrong_one(device):
    def kept_by_a_hook(x, loss_ready):
        kept, hidden = [], two_parts(x)
        hidden.register_hook(lambda grad: kept.append(part("hook", lambda: (grad * x).sin().cos())))
        torch.autograd.grad(loss_ready(hidden.sum()), x, create_graph=True)
        return torch.autograd.grad(penalised(kept[0]), x)

    right, _ = owners_in(kept_by_a_hook, device, None)
    unknown = [
        unknown_among(owners_in(kept_by_a_hook, device, offset)[0], right)
        for offset in range(-4, 12)
    ]
    assert 0 < max(unknown) < len(right) / 2


def test_a_node_from_before_the_trace_is_not_taken_for_one_of_the_engines(device):
    def owners(offset):
        count_up_to(counter() + 1000)
        older = torch.ones(2, 2, device=device, requires_grad=True).exp()

        def program(x, loss_ready):
            checkpointed(x, loss_ready)
            part("late", torch.dot, x[0], older[0]).backward()
            return x.grad

        found, _ = owners_in(program, device, offset)
        assert older.grad_fn.metadata == {}
        return found

    right = owners(None)
    assert {str(owner) for _, grad_fn, _, owner in right if grad_fn == "ExpBackward0"} == {"None"}
    # The checkpoint's second run then takes the number of `older`.
    for offset in (-1002, -1003, -1004):
        assert unknown_among(owners(offset), right) == 0


def test_the_first_node_of_the_engines_thread_is_not_taken_for_one_of_the_callers(device):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                return torch.autograd.grad(ctx.saved_tensors[0].sin(), ctx.saved_tensors, grad)

    def program(x, loss_ready):
        unrelated = part("unrelated", lambda: x.cos().cos().cos())
        hidden = part("function", Again.apply, x)
        return unrelated, torch.autograd.grad(loss_ready(hidden), x, torch.ones_like(hidden))

    right, _ = owners_in(program, device, None)
    for offset in range(3):
        assert unknown_among(owners_in(program, device, offset)[0], right) <= 2


def test_a_subgraph_traced_on_the_engines_thread_is_in_its_parents_span(device):
    events = owners_in(branch, device, 0)[1].events
    spans = {e["graph"]: e["span_id"] for e in named(events, "graph.started")}
    (root,) = named(events, "graph.started", purpose="make_fx")
    first_gradient = events.index(named(events, "seq_nr.assigned", role="backward")[0])
    late = named(events[first_gradient:], "graph.started", parent_graph=root["graph"])
    assert late
    assert {e["parent_span_id"] for e in late} == {spans[root["graph"]]}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_graph_is_the_same_with_graphlog_off(program, device):
    def traced():
        torch.compiler.reset()
        graph = trace(program, device)
        return graph.code, [node.meta.get("custom") for node in graph.graph.nodes]

    off = traced()
    with graphlog.capture("all"):
        assert traced() == off


def test_a_backward_that_is_compiled_on_the_engines_thread_belongs_to_its_compile(device):
    model = torch.compile(nn.Linear(2, 2, device=device), backend="aot_eager")
    with graphlog.capture("all") as run:
        loss = model(torch.ones(2, device=device)).sum()
        nested(loss.backward) if device == "cpu" else loss.backward()
    (compiled,) = named(run.events, "compile.started")
    (backward,) = named(run.events, "phase.started", phase="backward")
    assert (backward["compile_id"], backward["parent_span_id"]) == (
        compiled["compile_id"],
        compiled["span_id"],
    )
