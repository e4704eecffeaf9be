"""Programs made of labelled regions, in which each backward node's right label is known by
construction.

Region N starts with a marker, whose backward is a multiplication by 1000 + N. The engine runs nodes
latest first, so whatever the graph holds between two markers is one region's gradient. Nothing here
reads seq_nr or graphlog.
"""

import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx.traceback import annotate
from torch.utils.checkpoint import checkpoint

from programs import param

aten = torch.ops.aten
# A gradient op that appears in one place only, under an inner label.
INNER = {aten.softplus_backward.default: "inner"}


class Marker(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, number):
        ctx.number = number
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1000 + ctx.number), None


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad.neg()


class Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, box):
        return box[0]

    @staticmethod
    def backward(ctx, grad):
        return grad.cos(), None


class NegateInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.neg_()

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.compiler.allow_in_graph
def marker(x, number):
    return Marker.apply(x, number)


def views(x, w):
    return x.t().reshape(2, 8)[:, None].reshape(4, 4).sin()


def shared_input(x, w):
    return x @ w + x * w


def assign(x, w):
    x[1:3] = w[2:].cos()
    return x


def inplace_on_view(x, w):
    x.t()[0].mul_(w[1])
    return x


def foreach(x, w):
    other = w * 2
    torch._foreach_sin_([x, other])
    return x * other


def stale_view(x, w):
    row = x[1]
    x.add_(w)
    with annotate({"inner": True}):
        used = F.softplus(row)
    return x * used


def stale_chain(x, w):
    corner = x[:2].t()[:1]
    x[3:].mul_(2)
    with annotate({"inner": True}):
        used = F.softplus(corner)
    return x * used.sum()


def view_of_a_plain_buffer(x, w):
    buffer = torch.zeros(4, 4)
    column = buffer[:, 0]
    buffer.add_(x)
    with annotate({"inner": True}):
        used = F.softplus(column)
    return x * used


def function(x, w):
    return Halve.apply(x)


@torch.compiler.allow_in_graph
def opaque_function(x, w):
    return Halve.apply(x)


@torch.compiler.allow_in_graph
def function_without_ops(x, w):
    return Precomputed.apply(x, [x.detach().floor()])


@torch.compiler.allow_in_graph
def function_on_a_view(x, w):
    x = x.clone()
    NegateInPlace.apply(x[2:])
    return x


@torch.compiler.allow_in_graph
def hook(x, w):
    x = x.cos()
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-2, 2).abs())
    return x


def checkpointed(x, w):
    return checkpoint(lambda a, b: (a @ b).cos().sin(), x, w, use_reentrant=False)


RIGHT = [views, shared_input, opaque_function, checkpointed]  # PyTorch labels these correctly
WRONG = [
    assign,
    inplace_on_view,
    foreach,
    stale_view,
    stale_chain,
    view_of_a_plain_buffer,
    function,
    function_without_ops,
    function_on_a_view,
    hook,
]


def compose(blocks):
    def program(x, w):
        for number, block in enumerate(blocks):
            with annotate({"region": number}):
                x = block(marker(x, number), w)
        with annotate({"region": len(blocks)}):
            return marker(x, len(blocks))

    return program


def right_labels(graph):
    """Each gradient node between the markers, with its labels.

    Accumulation, the only add here, has none.
    """
    region, right = None, {}
    for node in graph.nodes:
        if (
            node.target is aten.mul.Tensor
            and isinstance(node.args[1], int)
            and node.args[1] >= 1000
        ):
            right[node] = {"region": node.args[1] - 1000}
            region = node.args[1] - 1001
        elif node.op == "call_function" and region is not None and region >= 0:
            inner = {INNER[node.target]: True} if node.target in INNER else {}
            right[node] = {} if node.target is aten.add.Tensor else {"region": region, **inner}
    return right


class Compiled:
    """Compiles and runs the blocks, and notes what the partitioner saw."""

    def __init__(self, blocks):
        def partition(joint, inputs, **options):
            right = right_labels(joint.graph)
            self.right = {node.name: labels for node, labels in right.items()}
            self.mislabelled = {
                n.name for n, labels in right.items() if (n.meta.get("custom") or {}) != labels
            }
            self.untagged = {
                n.name for n in right if n.meta.get("partitioner_tag") != "is_backward"
            }
            self.numbers = [
                (n.meta.get("partitioner_tag"), "seq_nr" in n.meta) for n in joint.graph.nodes
            ]
            return default_partition(joint, inputs, **options)

        torch._dynamo.reset()
        inputs = param(4, 4), param(4, 4)
        backend = aot_autograd(fw_compiler=lambda graph, _: graph, partition_fn=partition)
        output = torch.compile(compose(blocks), backend=backend, fullgraph=True)(*inputs)
        self.results = [output, *torch.autograd.grad(output.sum(), inputs, materialize_grads=True)]
