"""Small programs on the pretend GPU, where every kernel takes 10 us: python gpu_programs.py NAME.

`joins` prints each program's rows as JSON. The others are for `graphlog run --profile`.
"""

import json
import sys
import warnings
from collections import OrderedDict
from pathlib import Path

import pretend_cuda  # isort: skip
import torch
from torch import nn

import graphlog

torch._inductor.config.force_disable_caches = True
torch._inductor.config.shape_padding = torch._inductor.config.pattern_matcher = False
REPLAYED = {"triton.cudagraphs": True}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@torch.library.custom_op(
    "tests::uncaptured", mutates_args=(), tags=(torch._C.Tag.cudagraph_unsafe,)
)
def uncaptured(x: torch.Tensor) -> torch.Tensor:
    pretend_cuda.launch("cuLaunchKernel", "triton_of_a_library")
    return torch.empty_like(x)


uncaptured.register_fake(torch.empty_like)


def sandwich(middle):
    first, last = (nn.Linear(64, 64, bias=False) for _ in range(2))
    return nn.Sequential(OrderedDict(first=first, middle=Apply(middle), last=last)).cuda()


def without_triton_ranges(events):
    return [e for e in events if e.get("cat") != "cpu_op" or not e["name"].startswith("triton_")]


def without_the_last_kernel(events):
    last = [event for event in events if event.get("cat") == "kernel"][-1]
    return [event for event in events if event is not last]


def rows(model, options, edit=list):
    torch.compiler.reset()
    compiled, x = torch.compile(model, options=options), torch.zeros(32, 64, device="cuda")
    with graphlog.capture("annotation,passes") as run, torch.no_grad():
        compiled(x), compiled(x)
        with torch.profiler.profile() as profiler:
            compiled(x)
    profiler.export_chrome_trace("trace.json")
    trace = json.loads(Path("trace.json").read_text())
    Path("trace.json").write_text(json.dumps(trace | {"traceEvents": edit(trace["traceEvents"])}))
    with warnings.catch_warnings(action="ignore"):
        result = run.profile("trace.json")
    found = {row["name"]: round(row["forward"]) for row in result["rows"]}
    return found | {"gaps": len(result["gaps"]), "flops": sum(r["flops"] for r in result["rows"])}


def joins():
    scan = sandwich(lambda x: x.flatten().repeat(64).cumsum(0).view(-1, 64))
    results = {
        "plain": rows(sandwich(torch.tanh), {}),
        "replayed": rows(sandwich(torch.tanh), REPLAYED),
        "partitioned": rows(sandwich(uncaptured), REPLAYED),
        "same names": rows(sandwich(torch.tanh), REPLAYED | {"triton.unique_kernel_names": False}),
        "several kernels": rows(sandwich(lambda x: x.softmax(-1)), {"triton.multi_kernel": 2}),
        "no range": rows(sandwich(torch.tanh), {}, without_triton_ranges),
        "lost": rows(sandwich(torch.tanh), {}, without_the_last_kernel),
        "workspace": rows(scan, {}),
    }
    print(json.dumps(results))


def training():
    model, x = sandwich(torch.tanh), torch.zeros(512, 64, device="cuda")
    model.middle.compile()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for _ in range(8):
        torch.cuda.reset_peak_memory_stats()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    print(torch.cuda.max_memory_allocated())


def own_graph():
    model, x = torch.compile(sandwich(torch.tanh)), torch.zeros(32, 64, device="cuda")
    for _ in range(3):
        model(x).sum().backward()
    with pretend_cuda.capture() as kernels:
        model(x).sum().backward()
    for _ in range(20):
        pretend_cuda.launch("cudaGraphLaunch", *kernels)
    print(len(kernels))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
