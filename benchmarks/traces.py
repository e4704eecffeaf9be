"""What it costs to read profiler traces: python benchmarks/traces.py [TRACE ...]

Each TRACE is a GPU trace, which HolisticTraceAnalysis reads too if HTA_PYTHON names a Python that
has it, with pandas 2. Without any, it makes large traces of its own.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright
from torch import nn

GRAPHLOG = (sys.executable, "-m", "graphlog")
HTA = """
import json, sys
from hta.trace_analysis import TraceAnalysis
row = TraceAnalysis(trace_dir=sys.argv[1]).get_temporal_breakdown(visualize=False).iloc[0]
print(json.dumps([float(row["kernel_time(us)"]), float(row["idle_time(us)"])]))
"""
LOOP = """
import sys, torch
from torch import nn
layers, tensors = map(int, sys.argv[1:])
model = nn.Sequential(*(
    nn.Sequential(nn.Linear(16, 64 + i), nn.GELU(), nn.Linear(64 + i, 16)) for i in range(layers)
))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in range(7):
    kept = [torch.empty(1 + i % 100) for i in range(tensors)]
    model(torch.ones(256, 16)).sum().backward()
    optimizer.step()
"""


def measured(*command):
    """The output, and the wall time and peak memory as text."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        # A child of this process would count torch's memory as its own.
        timed = ["/usr/bin/time", "-f", "%M", *map(str, command)]
        done = subprocess.run(timed, stdout=output, stderr=subprocess.PIPE, text=True, check=True)
        seconds = time.perf_counter() - start
        output.seek(0)
        return output.read(), f"{seconds:.1f} s, {int(done.stderr.split()[-1]) / 1000:.0f} MB"


def compare(trace, folder):
    output, cost = measured(*GRAPHLOG, "profile", trace, "--json")
    timeline = json.loads(output)["timeline"]
    print(f"{trace.name}: span {timeline['span']:,.0f} us, idle {timeline['idle']:,.0f} us; {cost}")
    if python := os.environ.get("HTA_PYTHON"):
        (alone := folder / trace.stem).mkdir()
        shutil.copy(trace, alone)
        output, cost = measured(python, "-c", HTA, alone)
        span, idle = json.loads(output.splitlines()[-1])
        print(f"  HolisticTraceAnalysis: span {span:,.0f} us, idle {idle:,.0f} us; {cost}")


def trace_with_frames(path, steps):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), 8)
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile(with_stack=True, record_shapes=True) as profiler:
        for _ in range(steps):
            model(torch.ones(1, 4, 16)).sum().backward()
            optimizer.step()
    profiler.export_chrome_trace(str(path))
    return path.stat().st_size


def large_traces(folder):
    size = trace_with_frames(small := folder / "small.json", 3)
    size = trace_with_frames(large := folder / "large.json", round(3 * 200e6 / size))
    print(f"{size / 1e6:.0f} MB with Python frames: {measured(*GRAPHLOG, 'profile', large)[1]}")
    (ranks := folder / "ranks").mkdir()
    trace = json.loads(small.read_text())
    for rank in range(64):
        (ranks / f"{rank}.json").write_text(json.dumps(trace | {"distributedInfo": {"rank": rank}}))
    one, many = (measured(*GRAPHLOG, "profile", each)[1] for each in (small, ranks))
    print(f"1 rank: {one}; 64 ranks: {many}")


def profiled_loop(folder, layers, tensors):
    (script := folder / "loop.py").write_text(LOOP)
    measured(
        *GRAPHLOG,
        "run",
        "--profile",
        "--steps",
        1,
        "--dir",
        folder / "runs",
        script,
        layers,
        tensors,
    )
    return folder / "runs"


def large_steps(folder):
    run = profiled_loop(folder, 100, 0)
    peak = json.loads(measured(*GRAPHLOG, "memory", run, "--json")[0])["peak"]["bytes"]
    print(f"--fit on 100 layers: {measured(*GRAPHLOG, 'memory', run, '--fit', peak * 3 // 4)[1]}")
    run = profiled_loop(folder, 4, 100_000)
    count = len(re.findall(r'"Bytes": [1-9]', next(run.glob("latest/memory/*")).read_text()))
    cost = measured(*GRAPHLOG, "report", run, "-o", page := folder / "report.html")[1]
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(f"{page.as_uri()}#view=memory")
        tab.wait_for_selector("#alive tbody tr")
        seconds = time.perf_counter() - start
    print(f"{count:,} allocations: report takes {cost}; the chart opens in {seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for given in sys.argv[1:]:
            compare(Path(given), Path(scratch))
        if not sys.argv[1:]:
            large_traces(Path(scratch))
            large_steps(Path(scratch))
