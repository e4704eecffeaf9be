"""An ordinary training loop over a small model, for the benchmarks of `profile` and `memory`.

Alone, it prints the median wall time of a step, or with --peak the allocator's own peak.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

MODES = ("eager", "inductor", "blocks", "checkpointed", "autocast", "accumulation")


class Unequal(nn.Module):
    """Layers that differ in what they save, and in how long they take."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, following))
                for width, wide, following in (
                    (32, 2048, 512), (512, 512, 32), (32, 1024, 32), (32, 3072, 256),
                    (256, 1024, 32), (32, 512, 32),
                )
            )
        )  # fmt: skip

    def forward(self, x):
        return self.layers(x).square().mean()


def build(name):
    """The model, its inputs, and the path of its list of layers."""
    tokens = torch.randint(1000, (8, 128))
    if name == "gpt2":
        config = transformers.GPT2Config(
            n_layer=4, n_embd=128, n_head=4, vocab_size=1000, n_positions=128, use_cache=False
        )
        model = transformers.GPT2LMHeadModel(config)
        return model, {"input_ids": tokens, "labels": tokens}, "transformer.h"
    if name == "llama":
        config = transformers.LlamaConfig(
            num_hidden_layers=4, hidden_size=256, intermediate_size=704, num_attention_heads=4,
            vocab_size=1000, use_cache=False,
        )  # fmt: skip
        model = transformers.LlamaForCausalLM(config)
        return model, {"input_ids": tokens, "labels": tokens}, "model.layers"
    if name == "resnet":
        config = transformers.ResNetConfig(
            embedding_size=16, hidden_sizes=[16, 32, 64], depths=[2, 2, 2], layer_type="basic",
            num_labels=10,
        )  # fmt: skip
        inputs = {"pixel_values": torch.randn(32, 3, 96, 96), "labels": torch.randint(10, (32,))}
        return transformers.ResNetForImageClassification(config), inputs, "resnet.encoder.stages"
    return Unequal(), {"x": torch.randn(2048, 32)}, "layers"


def make_step(args):
    torch.manual_seed(0)
    model, inputs, path = build(args.model)
    layers = [f"{path}.{number}" for number in range(len(model.get_submodule(path)))]
    is_everything = args.mode == "checkpointed" or args.checkpoint == ["all"]
    for name in layers if is_everything else args.checkpoint:
        model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))
    for name in layers if args.mode == "blocks" else ():
        model.get_submodule(name).compile()
    if args.budget is not None:
        torch._functorch.config.activation_memory_budget = args.budget
    optimizer = torch.optim.AdamW(model.train().parameters())
    forward = torch.compile(model) if args.mode == "inductor" else model

    def loss():
        with torch.autocast("cpu", enabled=args.mode == "autocast"):
            output = forward(**inputs)
        return getattr(output, "loss", output)

    def step():
        for _ in range(4 if args.mode == "accumulation" else 1):
            loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, model, optimizer


def peaks(args):
    """The profiler starts before the model exists, so its events add up to all that is in use."""
    estimates = []
    if args.mode == "inductor":
        from torch._inductor import memory

        torch._inductor.config.fx_graph_cache = False
        reorder = memory.estimate_peak_memory
        memory.estimate_peak_memory = lambda *each: (
            estimates.append(reorder(*each)) or estimates[-1]
        )
        make_step(args)[0]()  # compiling under the profiler would take long
    with torch.profiler.profile(profile_memory=True) as profiler:
        step, model, optimizer = make_step(args)
        step()
        with torch.profiler.record_function("the step"):
            step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    start = next(event["ts"] for event in events if event["name"] == "the step")
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]")
    totals = itertools.accumulate(size for _, size in changes)
    peak = max(total for (at, _), total in zip(changes, totals, strict=True) if at >= start)
    state = [each for values in optimizer.state.values() for each in values.values()]
    result = {"peak": peak, "optimizer": sum(each.nbytes for each in state)}
    result["inductor"] = max((each[0] for each in estimates), default=None)
    if args.mode in ("eager", "checkpointed", "autocast"):
        from torch.distributed._tools.mem_tracker import MemTracker

        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with contextlib.suppress(Exception), tracker:
            step()
            result["tracker"] = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
    return result


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", choices=("gpt2", "llama", "resnet", "unequal"))
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--checkpoint", nargs="*", default=[])
    parser.add_argument("--budget", type=float)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--peak", action="store_true")
    args = parser.parse_args()
    if args.peak:
        return print(json.dumps(peaks(args)))
    step, times = make_step(args)[0], []
    for _ in range(args.steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    # Under `run --profile`, the profiler is done after the sixth step.
    return print(json.dumps({"step": statistics.median(times[6:]) * 1e6}))


if __name__ == "__main__":
    main()
