"""Splits a backward graph into two pipeline stages by label, first as PyTorch labels it and then
with repair.
"""

import contextlib

import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx.traceback import annotate

import graphlog


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(4, 4)

    def forward(self, x):
        with annotate({"stage": 0}):
            hidden = self.first(x)
            heads = hidden[:, :4]
            hidden.mul_(0.5)  # `heads` is now a stale view
        with annotate({"stage": 1}):
            out = self.second(heads.exp())
            out[0] = 0  # in place on a view
            return out


def split(backward, example_inputs):
    nodes = [node for node in backward.graph.nodes if node.op == "call_function"]
    # The model is a chain, so stage 0's gradient begins where the gradient of `heads` is put back
    # into `hidden`.
    boundary = next(
        i for i, node in enumerate(nodes) if node.target is torch.ops.aten.slice_backward.default
    )
    stages = {0: [], 1: [], None: []}
    misplaced = []
    for index, node in enumerate(nodes):
        stage = node.meta.get("custom", {}).get("stage")
        stages[stage].append(node.name)
        if stage is not None and stage != (1 if index < boundary else 0):
            misplaced.append(node.name)
    print(f"  stage 1 has {len(stages[1])} backward nodes and stage 0 has {len(stages[0])}")
    print(f"  in the wrong stage: {len(misplaced)}", *misplaced)
    print(f"  in no stage: {len(stages[None])}", *stages[None])
    return make_boxed_func(backward)


def main():
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=split)
    for title, mode in (
        ("Without repair", contextlib.nullcontext()),
        ("\nWith repair", graphlog.repairing()),
    ):
        print(title)
        with mode:
            torch.compile(Model(), backend=backend)(torch.randn(2, 8)).sum().backward()


if __name__ == "__main__":
    main()
