"""Models whose saved tensors are measured for real.

As a script, it records cases and prints their real bytes.
"""

import contextlib
import json
import os
import sys
from collections import namedtuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphlog


class Block(nn.Module):
    """The backward reads both halves of one storage, and views of weights."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 8)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.sin() * value)


class Stack(nn.Module):
    def __init__(self, call=lambda block, x: block(x), count=2):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(count))
        self.call = call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x.tanh()


class OddSizes(nn.Module):
    """Inductor pads the rows of 1,025, and may write a result over the larger buffer that it is
    made from.
    """

    def __init__(self):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.randn(1025)), nn.Linear(1025, 4)

    def forward(self, x):
        first = (x * self.scale).softmax(-1)
        return (
            self.head(first).sum()
            + self.head(torch.cat([first.sin(), x.cos() * self.scale]).relu()).sum()
        )


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


@torch.compiler.nested_compile_region
def as_region(block, x):
    return block(x)


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def real_bytes(output, free):
    """The storages that the compiled functions behind `output` hold, apart from those of the
    tensors in `free`.
    """
    nodes, storages = [output.grad_fn], {}
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        if "CompiledFunction" in node.name():
            storages |= {
                t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in node.saved_tensors
            }
    assert storages
    for tensor in free:
        storages.pop(local(tensor).untyped_storage()._cdata, None)
    return sum(storages.values())


Case = namedtuple("Case", "model inputs context dynamic", defaults=(contextlib.nullcontext, None))


def _stack(device, *arguments, **options):
    return Case(
        Stack(*arguments).to(device),
        {"x": torch.randn(2, 5, 8, device=device, requires_grad=True)},
        **options,
    )


def _hugging_face(name, device):
    from models import _BUILDERS

    model = _BUILDERS[name]().train().to(device)
    model.loss_type = "ForCausalLM"  # left unset, a warning breaks the graph
    ids, pixels = (
        torch.randint(3, 32, (2, 6), device=device),
        torch.randn(2, 3, 16, 16, device=device),
    )
    return Case(
        model, {"pixel_values": pixels} if name == "resnet" else {"input_ids": ids, "labels": ids}
    )


def _padded(device):
    padding = {"disable_padding_cpu": False, "pad_outputs": True}
    model, x = OddSizes().to(device), torch.randn(3, 1025, device=device)
    return Case(model, {"x": x}, lambda: torch._inductor.config.patch(padding))


def _sharded(device):
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8), nn.Tanh()).to(device)
    parallelize_module(
        model, init_device_mesh(device, (4,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    return Case(model, {"input": torch.randn(6, 8, device=device)})


CASES = {
    "mlp": _stack,
    "autocast": lambda device: _stack(
        device, context=lambda: torch.autocast(device, torch.bfloat16)
    ),
    "checkpoint": lambda device: _stack(device, checkpointed),
    "budget": lambda device: _stack(
        device, context=lambda: torch._functorch.config.patch(activation_memory_budget=0)
    ),
    "dynamic": lambda device: _stack(device, dynamic=True),
    "region": lambda device: _stack(device, as_region),
    "padded": _padded,
    "gpt2": lambda device: _hugging_face("gpt2", device),
    "llama": lambda device: _hugging_face("llama", device),
    "resnet": lambda device: _hugging_face("resnet", device),
    "dtensor": _sharded,
}


def record(folder, case, backend, backward=False):
    """Records one forward as a run of its own in `folder`, and returns the bytes that it really
    saved.
    """
    torch.compiler.reset()
    graphlog.enable("annotation", dir=folder)
    with case.context():
        output = torch.compile(case.model, backend=backend, dynamic=case.dynamic)(**case.inputs)
    output = output if isinstance(output, torch.Tensor) else output[0]
    saved = real_bytes(
        output, [*case.model.parameters(), *case.model.buffers(), *case.inputs.values()]
    )
    if backward:
        output.sum().backward()
    graphlog.disable()
    return saved


def record_cache_hits(device):
    """Returns each run's folder and bytes.

    The first fills only Inductor's cache, and the second AOTAutograd's.
    """

    def squash(rows):
        x = torch.randn(rows, 8, device=device)
        return Case(
            nn.Sequential(nn.Linear(8, 4), nn.Tanh()).to(device), {"input": x}, dynamic=True
        )

    real = {}
    for name, rows in (("miss", 5), ("fx_graph", 5), ("aot_autograd", 5), ("other_size", 7)):
        with torch._functorch.config.patch(enable_autograd_cache=name != "miss"):
            saved = record("cached", squash(rows), "inductor", backward=True)
        real[name] = os.path.realpath("cached/latest"), saved
    return real


if __name__ == "__main__":
    from torch._inductor.async_compile import AsyncCompile

    # Inductor's wrapper allocates every buffer, and its C++ kernels only fill them in. Building
    # those takes minutes.
    AsyncCompile.cpp_pybinding = lambda *source: lambda *buffers: None
    torch._inductor.config.cpp.vec_isa_ok = False
    device, *wanted = sys.argv[1:]
    real = {"cached": record_cache_hits(device)} if "cached" in wanted else {}
    for name in [name for name in wanted if name != "cached"]:
        backend, case = name.split("-")
        real[name] = record(name, CASES[case](device), backend)
    print(json.dumps(real))
