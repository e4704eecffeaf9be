"""Programs for these tests to record."""

# PyTorch leaves the backward of the slice assignment without a donor.
TRAINING = """
import torch
import torch.fx.traceback as fx_traceback

class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.w = torch.nn.Parameter(torch.ones(2, 4))

    def forward(self, x):
        with fx_traceback.annotate({"stage": 1}):
            h = self.linear(x) * 2
            h[1:3] = self.w
        return h.sin()

model = torch.nn.Sequential(Block(), torch.nn.Linear(4, 2))
"""
STEP = """
torch.compile(model, backend="aot_eager")(torch.ones(4, 4)).sum().backward()
"""

# Starts in a tenth of the time: a user's own events need no torch.
LOGGER = """
import os, sys, graphlog
graphlog.register_artifact("mine", "A test's events")
log = graphlog.get_artifact_logger("test", "mine")
"""
HELLO = LOGGER + "log.info('hello')\n"
