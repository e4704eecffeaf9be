"""One mode of benchmarks/overhead.py: runs the workload named on each line of stdin, and answers
with the times.
"""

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
from torch._functorch._aot_autograd import utils as aot_utils
from torch._functorch._aot_autograd.graph_capture_wrappers import set_partitioner_tag_is_backward
from torch._functorch._aot_autograd.logging_utils import setup_stacktrace_preservation_hooks
from torch.fx.traceback import annotate

import graphlog
from graphlog.probes import table
from graphlog.probes.patching.patch import Patch
from graphlog.probes.patching.patch_set import PatchSet
from graphlog.probes.tracing import places
from graphlog.probes.tracing.state import RunningGradFn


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
    graphlog.disable()
    for patches in table.ALL.values():
        for patch in patches.patches:
            for name in ("before", "after", "failed", "finish", "adjust"):
                if hook := getattr(patch, name):
                    object.__setattr__(patch, name, watch.wrap(hook))
    # The engine calls this one, not a patch.
    RunningGradFn.finish = watch.wrap(RunningGradFn.finish)
    graphlog.enable("annotation", export=export)

    def cost() -> float:
        start = time.perf_counter()
        for _ in range(50_000):
            idle(1, 2, 3)
        return (time.perf_counter() - start) / 50_000

    bare = cost()
    PatchSet([Patch(__name__, "idle", after=lambda call, result: None)]).apply()
    return cost() - bare


def time_torch_logs(watch: Stopwatch) -> float:
    for module in (
        ("torch.fx.proxy", "torch._functorch._aot_autograd.utils")
        if os.environ.get("TORCH_LOGS")
        else ()
    ):
        logger = logging.getLogger(f"{module}.__annotation")
        logger.debug = watch.wrap(logger.debug)
    return 0.0


def forget() -> None:
    """A job compiles its model once, so no round may profit from the one before."""
    for cached in filter(lambda value: hasattr(value, "cache_clear"), vars(places).values()):
        cached.cache_clear()


def idle(*args: object) -> None:
    pass


def build(name: str) -> torch.nn.Module:
    """12 layers, each labelled with a stage.

    Tracing costs the same at any width, so they are narrow.
    """
    if name == "llama":
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_attention_heads": 4,
            "num_hidden_layers": 12,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=128, use_cache=False, **sizes)
        )
        layers = model.model.layers
    else:
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": 1 if name == "warm-up" else 12}
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=128, use_cache=False, **sizes)
        )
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


def tight_loop() -> None:
    """The real tracer, autograd engine and copy step, but no tensor work: PyTorch's noise is then
    small beside ours.

    Each of 2,000 labelled forward nodes makes one autograd node, whose hook traces two backward
    nodes.
    """
    graph = torch.fx.Graph()
    last = graph.placeholder("x")
    for index in range(2000):
        last = graph.call_function(torch.ops.aten.sin.default, (last,))
        last.meta["custom"] = {"stage": index // 500}
        last.meta["nn_module_stack"] = {
            "layer": (f"L['self'].layers.{index // 50}", torch.nn.Linear)
        }
        last.meta["stack_trace"] = (
            f'  File "{__file__}", line {index % 50 + 1}, in forward\n    x = x.sin()\n'
        )
    tracer = torch.fx.Tracer()

    def root(x: torch.fx.Proxy) -> torch.fx.Proxy:
        nodes = [x.node]

        def trace_two(*grads: object) -> None:
            for _ in range(2):
                nodes.append(
                    tracer.create_node(
                        "call_function", torch.ops.aten.cos.default, (nodes[-1],), {}
                    )
                )

        value = leaf = torch.ones((), requires_grad=True)
        for node in list(graph.nodes)[1:]:
            with torch.fx.traceback.set_current_meta(node):
                value = value.sin()
                nodes.append(tracer.create_node("call_function", node.target, (nodes[-1],), {}))
            value.grad_fn.register_hook(trace_two)
        setup_stacktrace_preservation_hooks([value.grad_fn])
        with set_partitioner_tag_is_backward():
            torch.autograd.grad(value, leaf)
        return tracer.proxy(nodes[-1])

    with torch.fx.traceback.preserve_node_meta():
        joint = torch.fx.GraphModule(torch.nn.Module(), torch.fx.Graph())
        joint._graph = tracer.trace(root)  # without generating code for it
    aot_utils.copy_fwd_metadata_to_bw_nodes(joint)


def main() -> None:
    torch.set_num_threads(1)
    watch, per_call, nodes = Stopwatch(), 0.0, [0]
    create_node = torch.fx.proxy.TracerBase.create_node

    def counting(*args: Any, **kwargs: Any) -> Any:
        nodes[0] += 1
        return create_node(*args, **kwargs)

    torch.fx.proxy.TracerBase.create_node = counting
    if sys.argv[1:]:
        graphlog.enable("annotation", export=sys.argv[1])

    ids = torch.randint(0, 128, (2, 16))
    for line in sys.stdin:
        if line.strip() == "warm-up":  # the loop comes before this, and so runs without a stopwatch
            per_call = time_graphlog(watch, sys.argv[1]) if sys.argv[1:] else time_torch_logs(watch)
        is_loop = line.strip() == "loop"
        model = None if is_loop else build(line.strip())
        torch._dynamo.reset()
        forget()
        gc.collect()
        watch.take()
        nodes[0], start = 0, time.process_time()
        if is_loop:
            gc.disable()  # one full collection would outweigh all that is measured here
            tight_loop()
            gc.enable()
        else:
            torch.compile(model, backend="aot_eager", fullgraph=True)(
                input_ids=ids, labels=ids
            ).loss.backward()
        cpu = time.process_time() - start
        # Its thread goes on after the compile; that counts, and must not spill over.
        while "otel" in sys.argv:
            time.sleep(0.5)
            cpu, before = time.process_time() - start, cpu
            if cpu - before < 0.02:
                break
        inside, calls = watch.take()
        print(
            json.dumps({"cpu": cpu, "inside": inside + calls * per_call, "nodes": nodes[0]}),
            flush=True,
        )


if __name__ == "__main__":
    main()
