"""What graphlog, TORCH_LOGS=annotation and TORCH_TRACE add to a compile, side by side and in CPU
time.

    python benchmarks/overhead.py [ROUNDS] [MODE ...]

Each mode has a process of its own. They take turns, so that a slow minute of the machine falls on
all alike.
"""

from __future__ import annotations

import http.server
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

WORKER = Path(__file__).with_name("compile_worker.py")
WORKLOADS = (("loop", "loop", 3), ("gpt2", "warm-up", 1), ("llama", None, 1))


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args: object) -> None:
        pass


def modes(scratch: Path, port: int) -> dict[str, tuple[list[str], dict[str, str]]]:
    return {
        "off": ([], {}),
        "json": (["json"], {}),
        "json-filter": (["json"], {"GRAPHLOG_MODULES": "layers.1"}),
        "console": (["console"], {}),
        "otel": (["otel"], {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}),
        "TORCH_LOGS": ([], {"TORCH_LOGS": "annotation"}),
        "TORCH_TRACE": ([], {"TORCH_TRACE": str(scratch / "trace")}),
    }


def ask(worker: subprocess.Popen[str], workload: str) -> dict[str, float]:
    print(workload, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def spread(values: list[float], digits: int) -> str:
    return (
        f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to "
        f"{max(values):.{digits}f})"
    )


def report(workload: str, results: dict[str, list[dict[str, float]]]) -> None:
    nodes = results["off"][0]["nodes"]
    # Other load only ever adds time, so each mode's quickest round is the one to compare.
    least = {mode: min(run["cpu"] for run in runs) for mode, runs in results.items()}
    added = {mode: (cpu - least["off"]) / nodes * 1e6 for mode, cpu in least.items()}
    print(f"\n{workload}: {nodes:,} traced nodes; median (least to most)")
    for mode, runs in results.items():
        line = f"  {mode:12} CPU {spread([run['cpu'] for run in runs], 2)} s"
        if workload == "loop" and mode != "off":
            line += f"   added per node, least against least: {added[mode]:.0f} us"
        elif any(run["inside"] for run in runs):
            line += (
                f"   inside, per node {spread([run['inside'] / nodes * 1e6 for run in runs], 1)} us"
            )
            shares = [100 * run["inside"] / (run["cpu"] - run["inside"]) for run in runs]
            line += f", {spread(shares, 1)} %"
        print(line, flush=True)
    if workload == "loop" and {"json", "TORCH_LOGS"} <= results.keys():
        turns = zip(
            *([run["cpu"] for run in results[mode]] for mode in ("off", "json", "TORCH_LOGS")),
            strict=True,
        )
        by_round = spread([(ours - off) / (theirs - off) for off, ours, theirs in turns], 2)
        share = added["json"] / added["TORCH_LOGS"]
        print(
            f"  json adds {share:.2f} of what TORCH_LOGS adds; round by round {by_round}",
            flush=True,
        )


def main() -> None:
    rounds, chosen = int(sys.argv[1]) if sys.argv[1:] else 5, sys.argv[2:]
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    base = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GRAPHLOG", "OTEL_", "TORCH_"))
    }
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "stderr"), "w") as stderr:
        workers = {
            mode: subprocess.Popen(
                [sys.executable, WORKER, *args],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                cwd=scratch,
                env=base | env,
                text=True,
            )
            for mode, (args, env) in modes(Path(scratch), server.server_port).items()
            if mode == "off" or mode in chosen or not chosen
        }
        for workload, warm_up, repeats in WORKLOADS:
            for worker in workers.values() if warm_up else ():
                ask(worker, warm_up)
            turns = [
                {mode: ask(worker, workload) for mode, worker in workers.items()}
                for _ in range(rounds * repeats)
            ]
            report(workload, {mode: [turn[mode] for turn in turns] for mode in workers})
        for worker in workers.values():
            worker.communicate()


if __name__ == "__main__":
    main()
