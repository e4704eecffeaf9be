"""What the `passes` artifact adds to compiling a 12-layer GPT-2 with Inductor, forward and
backward.

    python benchmarks/passes.py [--repeats 3] [--layers 12] [--cache DIR]

Each compile has a process of its own, and off and on take turns. A first compile builds the
kernels, so the timed ones trace and run every pass but wait for no C++ compiler: that is the
smallest cost that ours can be set against.
"""

from __future__ import annotations

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import FrameType

TARGET = 0.05


class Sampler:
    """Gives each millisecond of CPU to graphlog or to the rest, by the Python stack at its end."""

    def __init__(self, package: str) -> None:
        self.package, self.ours, self.last = package, 0.0, time.process_time()
        signal.signal(signal.SIGPROF, self.sample)
        signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)

    def sample(self, number: int, frame: FrameType | None) -> None:
        spent, top = time.process_time() - self.last, frame
        while frame and not frame.f_code.co_filename.startswith(self.package):
            frame = frame.f_back
        # Under one of our wrappers with no hook in between, it is PyTorch's own function that runs.
        if frame and (frame is top or not frame.f_code.co_name.endswith("wrapper")):
            self.ours += spent
        self.last = time.process_time()

    def stop(self) -> float:
        signal.setitimer(signal.ITIMER_PROF, 0)
        return self.ours


def compile_once(layers: int) -> None:
    import torch
    import torch._inductor.compile_fx
    from transformers import GPT2Config, GPT2LMHeadModel

    import graphlog

    torch.set_num_threads(1)
    config = GPT2Config(
        n_layer=layers, n_embd=64, n_head=4, vocab_size=256, n_positions=32, use_cache=False
    )
    config.bos_token_id = config.eos_token_id = 0
    model, tokens = GPT2LMHeadModel(config).train(), torch.zeros(2, 16, dtype=torch.long)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.fx.traceback.annotate({"stage": 0}):
            return model(tokens).logits.sum()

    began = time.process_time()
    sampler = Sampler(os.path.dirname(graphlog.__file__) + os.sep)
    torch.compile(step, fullgraph=True)(tokens).backward()
    print(json.dumps({"ours": sampler.stop(), "cpu": time.process_time() - began}))


def measure(artifacts: str, layers: int, cache: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as runs:
        env = os.environ | {
            "GRAPHLOG": artifacts,
            "GRAPHLOG_DIR": runs,
            "TORCHINDUCTOR_CACHE_DIR": cache,
        }
        env |= {f"TORCHINDUCTOR_{name}_CACHE": "0" for name in ("FX_GRAPH", "AUTOGRAD")}
        env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        command = [sys.executable, __file__, "--child", "--layers", str(layers)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode or "graphlog: warning" in done.stderr:
            sys.exit(done.stderr)
        events = sum(file.read_bytes().count(b"\n") for file in Path(runs).glob("latest/*.jsonl"))
    return {**json.loads(done.stdout.splitlines()[-1]), "events": events}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):6.2f} s ({min(values):.2f} to {max(values):.2f})"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument(
        "--cache", help="Inductor's cache folder, to keep the built kernels between runs"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        compile_once(args.layers)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or scratch
        measure("0", args.layers, cache)
        pairs = [
            [measure(mode, args.layers, cache) for mode in ("0", "passes")]
            for _ in range(args.repeats)
        ]
    off, on = ([pair[side]["cpu"] for pair in pairs] for side in (0, 1))
    ours = [pair[1]["ours"] for pair in pairs]
    share = statistics.median(
        inside / (whole - inside) for inside, whole in zip(ours, on, strict=True)
    )
    print(
        f"CPU time to compile GPT-2 with {args.layers} layers, median and range of {args.repeats}"
    )
    print(f"  off               {spread(off)}")
    print(
        f"  passes            {spread(on)}  "
        f"{statistics.median(on) / statistics.median(off) - 1:+.1%}"
    )
    print(
        f"  inside graphlog   {spread(ours)}  {share:+.1%} of the rest, for "
        f"{pairs[0][1]['events']:,} events"
    )
    print(
        f"target: at most {TARGET:+.0%}, {'met' if share <= TARGET else 'MISSED'} by the time "
        "inside graphlog"
    )
    return int(share > TARGET)


if __name__ == "__main__":
    sys.exit(main())
