"""What the otel exporter costs a job, with a collector that works and with ones that do not.

    python benchmarks/otel_delivery.py [--events 200000]

The node events of examples/demo.py are emitted again and again, in a fresh process for each row.
Each round renames the nodes and renumbers them, as a larger model would.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DEMO = Path(__file__).resolve().parent.parent / "examples" / "demo.py"


class Collector(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        behaviour = self.path.split("/")[1]
        if behaviour == "silent":
            threading.Event().wait()
        self.send_response(int(behaviour))
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *args: object) -> None:
        """Keeps requests out of the table."""


def burst(log: str, count: int) -> None:
    import graphlog
    from graphlog.format.events import ENVELOPE
    from graphlog.recording import dispatcher

    added = {*ENVELOPE, "trace_id", "span_id", "parent_span_id"} - {"event"}
    lines = map(json.loads, Path(log).read_text().splitlines())
    nodes = [
        {key: value for key, value in line.items() if key not in added}
        for line in lines
        if "node" in line
    ]
    graphlog.enable("annotation")
    began = time.process_time()
    dispatcher.emit(nodes[:1], None)
    first, spent = time.process_time() - began, 0.0
    for done in range(0, count, len(nodes)):
        events = [
            node | {"node": f"{node['node']}_{done}", "seq_nr": done + i // 4}
            for i, node in enumerate(nodes)
        ]
        began = time.process_time()
        for event in events[: count - done]:
            dispatcher.emit((event,), None)
        spent += time.process_time() - began
    began = time.monotonic()
    graphlog.disable()
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        2**20 if sys.platform == "darwin" else 2**10
    )
    print(
        f"{first:15.2f} {spent / count * 1e6:12.1f} {time.monotonic() - began:8.2f} "
        f"{megabytes:9.0f}",
        end="",
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--burst", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.burst:
        return burst(args.burst, args.events)

    server = ThreadingHTTPServer(("127.0.0.1", 0), Collector)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    with socket.create_server(("127.0.0.1", 0)) as unused:
        refusing = f"http://127.0.0.1:{unused.getsockname()[1]}"
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("GRAPHLOG", "OTEL_", "TRACE"))
    }
    rows = [
        ("json alone", "json", "full", f"{url}/200"),
        ("summary", "json,otel", "summary", f"{url}/200"),
    ]
    collectors = {
        "working": f"{url}/200",
        "refusing": refusing,
        "silent": f"{url}/silent",
        "503": f"{url}/503",
    }
    rows += [(name, "json,otel", "full", endpoint) for name, endpoint in collectors.items()]
    with tempfile.TemporaryDirectory() as folder:
        demo = [sys.executable, str(DEMO)]
        subprocess.run(
            demo, cwd=folder, env=env | {"GRAPHLOG": "annotation"}, check=True, capture_output=True
        )
        log = next(Path(folder, "graphlog-runs", "latest").resolve().glob("*.jsonl"))
        print(f"{'':12}first event, s  CPU µs/event  exit, s  peak MiB  trace")
        for name, export, level, endpoint in rows:
            own = {
                "GRAPHLOG_EXPORT": export,
                "GRAPHLOG_OTEL_LEVEL": level,
                "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint,
            }
            command = [
                sys.executable,
                os.path.abspath(__file__),
                f"--events={args.events}",
                f"--burst={log}",
            ]
            result = subprocess.run(
                command, cwd=folder, env=env | own, check=True, capture_output=True, text=True
            )
            trace = (
                "-"
                if export == "json"
                else "whole"
                if " sent to http" in result.stderr
                else "not delivered"
            )
            print(f"{name:12}{result.stdout}  {trace}", flush=True)


if __name__ == "__main__":
    main()
