"""torchtitan's real whole-step tracer, on a small model that is labelled as its graph trainer
labels one.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

import torch
from torch import nn
from torch.fx.traceback import annotate_fn


def load_tracer():
    """Imports make_fx_tracer.py without running its packages' __init__ files, which need a GPU
    job's dependencies.
    """
    if "torchtitan" not in sys.modules:
        folder = Path(importlib.util.find_spec("torchtitan").origin).parent
        for name in (
            "torchtitan",
            "torchtitan.experiments",
            "torchtitan.experiments.graph_trainer",
        ):
            sys.modules[name] = package = type(sys)(name)
            package.__path__ = [str(folder.joinpath(*name.split(".")[1:]))]
    return importlib.import_module("torchtitan.experiments.graph_trainer.make_fx_tracer")


class Block(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.norm, self.linear, self.in_place = nn.LayerNorm(4), nn.Linear(4, 4), in_place

    def forward(self, x):
        hidden = self.linear(self.norm(x))
        if self.in_place:
            hidden[:, :2] = x[:, 2:].sin()
        return x + hidden.tanh()


def trace(in_place=False, labelled=True, labelled_loss=False):
    """Returns the graph module of one training step."""
    model = nn.Sequential(Block(False), Block(in_place))
    for path, module in model.named_modules():
        if path and labelled:
            module.forward = annotate_fn({"module_fqn": path})(module.forward)
    loss_of = (
        annotate_fn({"module_fqn": "loss"})(lambda y: y.mean()) if labelled_loss else torch.mean
    )

    def step(x):
        loss = loss_of(model(x))
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    return load_tracer().minimal_fx_tracer(step, module=model)(torch.ones(2, 4)).gm
