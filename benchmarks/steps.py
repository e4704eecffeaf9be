"""How right `profile`, `memory` and `memory --fit` are about a whole training step.

python benchmarks/steps.py [time] [peak] [fit] [MODEL ...] [MODE ...]
"""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import graphlog

LOOP = Path(__file__).with_name("training_loop.py")
MIB = 2**20


def chosen(*names):
    return [name for name in names if name in sys.argv] or names


def alone(*arguments):
    command = [sys.executable, LOOP, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def profiled(folder, *arguments):
    """The run, and the time of the steps that followed the profile in the same process."""
    command = [sys.executable, "-m", "graphlog", "run", "--dir", folder, "--profile", LOOP]
    done = subprocess.run([*command, *arguments], capture_output=True, check=True)
    return graphlog.read(folder), json.loads(done.stdout.splitlines()[-1])["step"]


def times(folder):
    print("mode: share in a module or a named row; reported step against an unprofiled one")
    for mode in chosen("eager", "inductor", "blocks", "accumulation"):
        run, truth = profiled(folder, "llama", mode, "--steps", "16")
        answer = run.profile()
        named = sum(answer[part] for part in ("optimizer", "guards", "data_loader"))
        unnamed = (answer["unattributed"] + answer["outside"] - named) / answer["total"]
        step = answer["total"] / answer["steps"]
        print(f"{mode}: {1 - unnamed:.1%}; {step / 1e3:.0f} ms against {truth / 1e3:.0f} ms")


def peaks(folder):
    print("model mode: the allocator's peak; our error and share with owner and kind; others")
    modes = chosen("eager", "inductor", "blocks", "checkpointed", "autocast")
    for model, mode in itertools.product(chosen("gpt2", "llama", "resnet"), modes):
        (run, _), truth = profiled(folder, model, mode), alone(model, mode, "--peak")
        peak = run.memory()["peak"]
        unowned = sum(row["bytes"] for row in peak["rows"] if "(" in row["name"][:1])
        unowned -= sum(row["bytes"] for row in peak["rows"] if row["name"] == "(top level)")
        known = 1 - max(unowned, peak["kinds"]["other"]) / peak["bytes"]
        line = f"{model} {mode}: {truth['peak'] / MIB:.1f} MiB; "
        line += f"{peak['bytes'] / truth['peak'] - 1:+.2%}, {known:.1%}"
        if "tracker" in truth:
            line += f"; MemTracker {truth['tracker'] / truth['peak'] - 1:+.1%}"
        if mode == "inductor":  # neither prediction knows the optimizer
            without = truth["peak"] - truth["optimizer"]
            shutil.rmtree(Path(folder, "latest", "memory"))
            predicted = graphlog.read(folder).memory()["peak"]["bytes"]
            line += f"; predicted {predicted / without - 1:+.1%}"
            line += f", Inductor's estimate {(truth['inductor'] or 0) / without - 1:+.1%}"
        print(line, flush=True)


def fits(folder):
    print("model mode, limit: predicted and real peak; predicted and real added time")
    modes = [mode for mode in ("inductor", "blocks") if mode in sys.argv] or ["eager"]
    for model, mode in itertools.product(chosen("gpt2", "llama", "resnet", "unequal"), modes):
        (run, _), base = profiled(folder, model, mode), alone(model, mode, "--steps", 14)["step"]
        curve = run.memory(fit=1)["fit"]["trade_off"]
        for share in (0.25, 0.5, 0.85):
            limit = int(curve[0]["peak"] - share * (curve[0]["peak"] - curve[-1]["peak"]))
            advice = run.memory(fit=limit)["fit"]
            applied = model, mode, "--checkpoint", *advice["checkpoint"]
            real, step = alone(*applied, "--peak")["peak"], alone(*applied, "--steps", 14)["step"]
            print(
                f"{model} {mode}, {limit / MIB:.1f} MiB: {advice['peak'] / MIB:.1f} and "
                f"{real / MIB:.1f} MiB, {'fits' if real <= limit else 'DOES NOT FIT'}; "
                f"{advice['added_time'] / 1e3:.0f} and {(step - base) / 1e3:.0f} ms",
                flush=True,
            )
        others = {"every layer": ["--checkpoint", "all"]}
        if mode == "inductor":
            others |= {f"activation_memory_budget={b}": ["--budget", b] for b in (0.7, 0.4)}
        for name, options in others.items():
            real = alone(model, mode, *options, "--peak")["peak"]
            step = alone(model, mode, *options, "--steps", 14)["step"]
            print(f"  {name}: {real / MIB:.1f} MiB, {(step - base) / 1e3:.0f} ms", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in chosen("time", "peak", "fit"):
            {"time": times, "peak": peaks, "fit": fits}[part](scratch)
