"""What graphlog costs while it is off, and what it keeps over many recompiles.

python benchmarks/footprint.py [RECOMPILES]
"""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import timeit

import graphlog

# `import torch` varies by far more than our share, so this times what it does for us: load and call
# the entry point.
IMPORT = """
import time, torch
from importlib.metadata import entry_points
(point,) = entry_points(group="torch.backends", name="graphlog")
start = time.process_time()
point.load()()
print(time.process_time() - start)
"""


def import_cost() -> None:
    env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "GRAPHLOG": "0"}
    times = [
        1e3 * float(subprocess.check_output([sys.executable, "-c", IMPORT], env=env))
        for _ in range(7)
    ]
    print(
        f"import torch, graphlog off: +{statistics.median(times):.2f} ms ({min(times):.2f} to "
        f"{max(times):.2f})"
    )


def logger_cost() -> None:
    graphlog.register_artifact("idle", "Never on", off_by_default=True)
    log = graphlog.get_artifact_logger(__name__, "idle")
    times = timeit.repeat(
        "log.debug('bucket.formed', nodes=None, size=4096)", globals={"log": log}, repeat=9
    )
    print(
        f"a call to a logger that is off: {statistics.median(times):.3f} us ({min(times):.3f} to "
        f"{max(times):.3f})"
    )


def memory(recompiles: int, artifacts: str) -> None:
    import torch

    def model(x: torch.Tensor) -> torch.Tensor:
        with torch.fx.traceback.annotate({"stage": 1}):
            y = x.sin()
            y[:1] = 0
            return y

    def census() -> list[int]:
        gc.collect(), gc.collect()
        kinds = [type(thing) for thing in gc.get_objects()]
        held = [
            sum(issubclass(kind, c) for kind in kinds)
            for c in (torch.fx.Graph, torch.fx.Node, torch.Tensor)
        ]
        return [
            *held,
            sum(str(kind.__module__).startswith("graphlog") for kind in kinds),
            sys.getallocatedblocks(),
        ]

    with tempfile.TemporaryDirectory() as scratch:
        graphlog.enable(artifacts, dir=scratch)
        for index in range(-10, recompiles):
            if index == 0:
                before = census()
            torch.compiler.reset()
            torch.compile(model, backend="aot_eager")(
                torch.ones(2, requires_grad=True)
            ).sum().backward()
        growth = [now - then for now, then in zip(census(), before, strict=True)]
        graphlog.disable()
    names = ("graphs", "nodes", "tensors", "graphlog objects", "allocated blocks")
    print(
        f"{recompiles:,} recompiles, GRAPHLOG={artifacts}:",
        *(f"{n:+,} {x};" for n, x in zip(growth, names, strict=True)),
    )


if __name__ == "__main__":
    import_cost()
    logger_cost()
    for artifacts in ("0", "annotation"):
        memory(int(sys.argv[1]) if sys.argv[1:] else 1000, artifacts)
