"""How much of a compiled step `graphlog profile` and two other joins attribute, and how long a
large trace takes.

    python benchmarks/profile_join.py [--device cuda] [--models gpt2 ...]
                                      [--backends inductor ...] [--keep DIR]

All shares are of the time inside compiled code, which on the CPU includes the time between two
operators. Only the column `operators` leaves that time out. The other joins are scored against
graphlog's owners, which the tests check against times that are known by construction.

- By name: a kernel's time is split over all the nodes that Inductor lists for that name, each
  with PyTorch's module. Under aot_eager, the name is the operator's.
- Enriched: `enrich_profiler_metadata` names a node and no module, so it gets the module that
  PyTorch has on that node.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from graphlog.analysis.profile.executions import operator_name
from graphlog.analysis.profile.result import profile
from graphlog.logs.run import Files, Run

OWNED, SECONDS, MEGABYTES, TRACE_MEGABYTES = 0.98, 10, 1000, 200  # the targets


def record(folder, model, backend, device):
    if (folder / "trace.json").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    env = {
        "GRAPHLOG": "annotation,passes",
        "GRAPHLOG_FRESH": "1",
        "GRAPHLOG_DIR": str(folder / "log"),
    }
    env["TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE"] = "1"
    command = [
        sys.executable,
        Path(__file__).with_name("profile_models.py"),
        model,
        backend,
        device,
    ]
    done = subprocess.run(
        [*command, folder / "trace.json"], env=os.environ | env, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)


def pytorchs_modules(log):
    """The module that PyTorch has on each node, and the modules of the nodes that it lists for each
    kernel name.
    """
    by_node, by_kernel = {}, defaultdict(Counter)
    for compile in log.compiles():
        for node in compile.nodes():
            by_node[node.graph.id, node.name] = module = node.final.get("module", "")
            for event in node.changes:
                if event["event"] == "node.lowered":
                    by_kernel[event["kernel"].replace("extern_kernels.", "aten::")][module] += 1
        for event in compile.events("code.generated"):
            for call in event["graph_calls"]:
                if "operator" in call and (
                    event["generated_by"] == "fx" or call["operator"] not in by_kernel
                ):
                    by_kernel["any " + call["operator"]].update(
                        by_node[event["graph"], n] for n in call["nodes"]
                    )
    return by_node, by_kernel


def overlap(true, guessed):
    """The fraction of a call's time that a guessed split gives to the right modules."""
    return sum(
        min(count / true.total(), guessed[name] / (guessed.total() or 1))
        for name, count in true.items()
    )


def score(folder):
    log, joins = Run.read(Files.find([folder / "log"])), []
    leaves = profile(folder / "trace.json", log, each=joins.append).leaves
    inside = sum(leaf.time for leaf in leaves if leaf.row != "outside")
    owned = inside - sum(leaf.time for leaf in leaves if leaf.row == "unattributed")
    in_operators = inside - joins[0].between["unattributed"]
    by_node, by_kernel = pytorchs_modules(log)
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    nodes = {
        e["args"].get("correlation"): e["args"]["node_name"]
        for e in events
        if "node_name" in e.get("args", {})
    }
    by_name = enriched = 0
    for each, call, _ in joins[0].charges:
        true = Counter(share.row or share.owner.get("module", "") for share in call.shares)
        name = call.name or operator_name(each)
        by_name += each.dur * overlap(true, by_kernel.get(name) or by_kernel["any " + name])
        node = (
            nodes.get(each.args.correlation)
            if each.args.correlation
            else events[each.index]["args"].get("node_name")
        )
        if (call.shares[0].graph, node) in by_node:
            enriched += each.dur * overlap(true, Counter([by_node[call.shares[0].graph, node]]))
    return owned / inside, owned / in_operators, by_name / inside, enriched / inside


def write_large_trace(source, path):
    """The same steps again and again, as if the profiler had run for longer."""
    trace = json.loads(source.read_text())
    events = [
        event for event in trace["traceEvents"] if event["ph"] == "X" and event["cat"] != "Trace"
    ]
    period = (
        max(event["ts"] + event["dur"] for event in events)
        - min(event["ts"] for event in events)
        + 1000
    )
    with open(path, "w") as file:
        file.write('{"traceEvents": [{"ph": "M"}')
        while file.tell() < TRACE_MEGABYTES * 1e6:
            for event in events:
                event["ts"] += period
                arguments = event["args"] = {
                    k: v for k, v in event["args"].items() if k != "stack_trace"
                }
                arguments |= {
                    key: arguments[key] + 10**6
                    for key in ("correlation", "External id")
                    if key in arguments
                }
            file.write("," + json.dumps(events)[1:-1])
        file.write("]}")


def time_large_trace(folder):
    with tempfile.TemporaryDirectory() as scratch:
        write_large_trace(folder / "trace.json", path := Path(scratch, "large.json"))
        start = time.perf_counter()
        command = [sys.executable, "-m", "graphlog", "profile", path, folder / "log"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=["gpt2", "llama", "resnet"])
    parser.add_argument(
        "--backends", nargs="+", default=["inductor", "aot_eager"], help="or cudagraphs"
    )
    parser.add_argument(
        "--keep", type=Path, help="keep the traces and logs here, and use those that are there"
    )
    parser.add_argument("--no-large-trace", action="store_true")
    args = parser.parse_args()
    is_met = True
    with tempfile.TemporaryDirectory() as scratch:
        print(f"{'':<20}{'graphlog':>10}{'operators':>10}{'by name':>10}{'enriched':>10}")
        for backend in args.backends:
            for model in args.models:
                record(
                    folder := (args.keep or Path(scratch)) / f"{model}-{backend}",
                    model,
                    backend,
                    args.device,
                )
                shares = score(folder)
                is_met &= shares[0] >= OWNED
                print(
                    f"{model:<8}{backend:<12}" + "".join(f"{share:>10.1%}" for share in shares),
                    flush=True,
                )
        if not args.no_large_trace:
            seconds, cpu, megabytes = time_large_trace(folder)
            print(
                f"A {TRACE_MEGABYTES} MB trace: {seconds:.1f} s ({cpu:.1f} s of CPU) and "
                f"{megabytes:.0f} MB"
            )
            is_met &= seconds < SECONDS and megabytes < MEGABYTES
    print(
        f"Targets: {OWNED:.0%} with an owner; {SECONDS} s and {MEGABYTES} MB. "
        f"{'Met' if is_met else 'MISSED'}."
    )
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
