"""Small programs in which PyTorch decides, loses or leaks metadata.

`python programs.py NAME` runs one.
"""

import contextlib
import sys
import threading

import torch
import torch.nn.functional as F
from torch import nn
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def param(*shape):
    return torch.linspace(0.1, 1, torch.Size(shape).numel()).reshape(shape).requires_grad_()


def step(model, *inputs, **options):
    output = torch.compile(model, backend="aot_eager", fullgraph=True, **options)(*inputs)
    output.sum().backward()
    return output


def fan_out():
    query, key = nn.Linear(4, 4), nn.Linear(4, 4)

    def model(x):
        with annotate({"part": "attention"}):
            return query(x) - key(x)

    step(model, param(2, 4))


class Patcher(nn.Module):
    def forward(self, hidden, patch):
        hidden[:1] = patch.tanh()
        return hidden


class Patched(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.layers = nn.ModuleList(Patcher() for _ in range(depth))

    def forward(self, x, patch):
        x = x.exp() + 1
        for layer in self.layers:
            x = layer(x, patch)
        return x * 2


def slice_assignment(depth=1):
    model = Patched(depth)

    def labelled(x, patch):
        with annotate({"stage": 3}):
            return model(x, patch)

    step(labelled, param(3, 2), param(2))


def rebuilt_view():
    def model(x):
        with annotate({"part": "fill"}):
            table = x.new_ones(4, 3)
            table[torch.tensor([1, 3])] = x
            top = table[:3]
        with annotate({"part": "read"}):
            return top.log()

    step(model, param(2, 3))


def inlined_twice():
    square_root = torch.compile(lambda x: x.exp().sqrt(), backend="aot_eager")
    total = square_root(square_root(param(3) * 1)).sum()
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        total.backward()


def _descend(x, hook=None):
    hidden = x.cos()
    if hook:
        hidden.register_hook(hook)
    loss = hidden.tanh().mean()
    setup_stacktrace_preservation_hooks([loss.grad_fn])
    (grad,) = torch.autograd.grad(loss, x)
    return grad.neg()


def after_a_failed_backward():
    def refuse(grad):
        raise KeyError("refused")

    with contextlib.suppress(KeyError), preserve_node_meta():
        make_fx(lambda x: _descend(x, refuse))(param(3))
    with preserve_node_meta():
        return make_fx(lambda x: _descend(x))(param(3))


@contextlib.contextmanager
def labelled_elsewhere(labels):
    """Holds an annotate block open on a thread called `loader`."""
    inside, leave = threading.Event(), threading.Event()

    def hold():
        with annotate(labels):
            inside.set()
            leave.wait(30)

    thread = threading.Thread(target=hold, name="loader")
    thread.start()
    inside.wait(30)
    try:
        yield
    finally:
        leave.set()
        thread.join()


def label_of_another_thread():
    def model(x):
        x = x.cos()
        with labelled_elsewhere({"batch": 7}):
            x = x.log()
        return x.neg()

    with preserve_node_meta():
        make_fx(model)(torch.ones(3))


def output_donates():
    @torch.compiler.nested_compile_region
    def region(x):
        with annotate({"part": "gate"}):
            return x.cos().sigmoid()

    with preserve_node_meta():
        step(lambda x: region(region(x)), param(3))


class Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with annotate({"collective": "all_gather"}):
            return x + 1

    @staticmethod
    def backward(ctx, grad):
        with annotate({"collective": "reduce_scatter"}):
            return grad.neg()


@torch.compiler.allow_in_graph
def redistribute(x):
    return Redistribute.apply(x)


def label_in_backward():
    step(lambda x: redistribute(x), param(3))


def whole_step():
    def train(x):
        with annotate({"part": "body"}):
            hidden = x.cos()
        with annotate({"part": "head"}):
            loss = hidden.sigmoid().sum()
        return torch.autograd.grad(loss, x)

    with preserve_node_meta():
        return make_fx(train)(param(3))


def parallel_loss():
    from torch import distributed
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor.parallel import loss_parallel
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def train(scores, classes):
        with loss_parallel():
            with annotate({"part": "loss"}):
                scores_everywhere = DTensor.from_local(scores, mesh, [Shard(1)], run_check=False)
                loss = F.cross_entropy(scores_everywhere, classes)
            setup_stacktrace_preservation_hooks([loss.grad_fn])
            return torch.autograd.grad(loss, scores)

    distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    try:
        mesh = init_device_mesh("cpu", (4,))
        with preserve_node_meta():
            make_fx(train, tracing_mode="fake")(param(3, 2), torch.tensor([1, 0, 1]))
    finally:
        distributed.destroy_process_group()


def branches():
    def model(x):
        def positive(t):
            with annotate({"side": "positive"}):
                return t.tanh()

        return torch.cond(x.sum() > 0, positive, lambda t: t.sigmoid(), (x,))

    step(model, param(3))


class Scaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        with annotate({"part": "scale"}):
            return (self.linear(x).sin().sum(),)


def exported():
    with preserve_node_meta():
        torch.export.export(Scaler(), (torch.ones(2, 3),)).run_decompositions()


def exported_joint():
    from torch._functorch.aot_autograd import aot_export_module

    with preserve_node_meta():
        return aot_export_module(
            Scaler(), (torch.ones(2, 3),), trace_joint=True, output_loss_index=0
        )[0]


ALL = [
    fan_out,
    slice_assignment,
    rebuilt_view,
    inlined_twice,
    after_a_failed_backward,
    label_of_another_thread,
    output_donates,
    label_in_backward,
    whole_step,
    parallel_loss,
    branches,
    exported,
    exported_joint,
]

if __name__ == "__main__":
    globals()[sys.argv[1]]()
