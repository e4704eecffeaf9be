"""A model whose time is known by construction: one operator waits, for longer in each layer and in
the backward.
"""

import time

import torch
from torch import nn
from torch.fx.traceback import annotate
from torch.utils.checkpoint import checkpoint

UNIT = 1000  # microseconds
LAYERS = 3


def units(layer, phase):
    return 1 + layer + (LAYERS if phase == "backward" else 0)


@torch.library.custom_op("timed::wait", mutates_args=())
def wait(x: torch.Tensor, forward: int, backward: int) -> torch.Tensor:
    with torch.profiler.record_function(f"waits for {forward}"):
        if x.is_cuda:
            torch.cuda._sleep(forward * UNIT * 1000)  # cycles
        else:
            time.sleep(forward * UNIT / 1e6)
    return x.clone()


wait.register_fake(lambda x, forward, backward: torch.empty_like(x))
wait.register_autograd(
    lambda ctx, grad: (wait(grad, ctx.backward_units, 0), None, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "backward_units", inputs[2]),
)


class Wait(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.units = units(layer, "forward"), units(layer, "backward")

    def forward(self, x):
        return wait(x, *self.units)


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.linear, self.wait = nn.Linear(8, 8, bias=False), Wait(layer)

    def forward(self, x):
        return self.wait(self.linear(x)).sin()


class Model(nn.Module):
    """Layer 1 has a label, and can be checkpointed or follow a graph break."""

    def __init__(self, checkpointed=False, graph_break=False):
        super().__init__()
        self.layers = nn.ModuleList(Block(layer) for layer in range(LAYERS))
        self.checkpointed, self.graph_break = checkpointed, graph_break

    def forward(self, x):
        x = self.layers[0](x)
        if self.graph_break:
            torch._dynamo.graph_break()
        with annotate({"stage": 1}):
            x = (
                checkpoint(self.layers[1], x, use_reentrant=False)
                if self.checkpointed
                else self.layers[1](x)
            )
        return self.layers[2](x).sum()
