"""One mode of benchmarks/overhead.py: compiles a model for each name on stdin, and answers with the times."""

from __future__ import annotations

import gc
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.fx.traceback import annotate


class Stopwatch:
    """Adds up the time inside the functions that it wraps, less its own cost."""

    def __init__(self) -> None:
        self.seconds, self.calls, self._depth = 0.0, 0, 0
        self.own_cost = 0.0
        idle = self.wrap(lambda: None)
        for _ in range(20_000):
            idle()
        self.own_cost = self.take()[0] / 20_000

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            self._depth += 1
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                elapsed = time.perf_counter() - start
                self._depth -= 1
                if not self._depth:
                    self.seconds += elapsed - self.own_cost
                    self.calls += 1

        return timed

    def take(self) -> tuple[float, int]:
        taken, self.seconds, self.calls = (self.seconds, self.calls), 0.0, 0
        return taken


def time_graphlog(watch: Stopwatch, export: str) -> float:
    """Times every hook and turns graphlog on. Returns the cost of the wrapper that calls a hook."""
    import graphlog
    from graphlog.probes import patching, table

    for patches in table.ALL.values():
        for patch in patches.patches:
            for name in ("before", "after", "failed", "finish", "adjust"):
                if hook := getattr(patch, name):
                    object.__setattr__(patch, name, watch.wrap(hook))
    graphlog.enable("annotation", export=export)

    def cost() -> float:
        start = time.perf_counter()
        for _ in range(50_000):
            idle(1, 2, 3)
        return (time.perf_counter() - start) / 50_000

    bare = cost()
    patching.PatchSet([patching.Patch(__name__, "idle", after=lambda call, result: None)]).apply()
    return cost() - bare


def idle(*args: object) -> None:
    pass


def build(name: str) -> torch.nn.Module:
    """12 layers, each labelled with a stage. Tracing costs the same at any width, so they are narrow."""
    if name == "llama":
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 12}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes))
        layers = model.model.layers
    else:
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": 1 if name == "warm-up" else 12}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=128, use_cache=False, **sizes))
        layers = model.transformer.h
    for index, layer in enumerate(layers):
        layer.forward = labelled(layer.forward, index // 3)
    model.loss_type = "ForCausalLM"  # left unset, a warning breaks the graph
    return model.train()


def labelled(forward: Callable[..., Any], stage: int) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with annotate({"stage": stage}):
            return forward(*args, **kwargs)

    return run


def main() -> None:
    torch.set_num_threads(1)
    watch, per_call, nodes = Stopwatch(), 0.0, [0]
    create_node = torch.fx.proxy.TracerBase.create_node

    def counting(*args: Any, **kwargs: Any) -> Any:
        nodes[0] += 1
        return create_node(*args, **kwargs)

    torch.fx.proxy.TracerBase.create_node = counting
    if sys.argv[1:]:
        per_call = time_graphlog(watch, sys.argv[1])
    elif os.environ.get("TORCH_LOGS"):
        for module in ("torch.fx.proxy", "torch._functorch._aot_autograd.utils"):
            logger = logging.getLogger(f"{module}.__annotation")
            logger.debug = watch.wrap(logger.debug)

    ids = torch.randint(0, 128, (2, 16))
    for line in sys.stdin:
        model = build(line.strip())
        torch._dynamo.reset()
        gc.collect()
        watch.take()
        nodes[0], start = 0, time.process_time()
        torch.compile(model, backend="aot_eager", fullgraph=True)(input_ids=ids, labels=ids).loss.backward()
        cpu = time.process_time() - start
        inside, calls = watch.take()
        print(json.dumps({"cpu": cpu, "inside": inside + calls * per_call, "nodes": nodes[0]}), flush=True)


if __name__ == "__main__":
    main()
