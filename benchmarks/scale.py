"""Measures the commands on large logs, made by multiplying a recording of examples/demo.py.

    python benchmarks/scale.py                    # 1 million events, and a 100,000-node report
    python benchmarks/scale.py --millions 1 10    # needs 7 GB of disk, which is given back

Each command runs in a process of its own, and is judged by the lower of its CPU and wall time:
other load inflates the wall time, and DuckDB's threads the CPU time. The exit status is 1 if a
target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Event = dict[str, Any]

DEMO = Path(__file__).resolve().parent.parent / "examples" / "demo.py"
RANKS = 8
COPIES_PER_GRAPH = 10
REPORT_NODES = 100_000
SQL = (
    "SELECT module, reason, count(*) FROM events WHERE event = 'meta.skipped' GROUP BY ALL "
    "ORDER BY 3 DESC"
)
# Arguments, the exit status to expect, and the target in seconds for each million events.
COMMANDS = {
    "summary": (["summary"], 0, 3),
    "query": (["query", SQL], 0, 3),
    "why": (["why", "copy_4__0", "--graph", "1/0"], 0, 3),
    "check": (["check"], 1, 20),
}


def graphlog(*args: object, status: int = 0) -> tuple[float, float, float]:
    """CPU seconds, wall seconds and peak megabytes."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-m", "graphlog", *map(str, args)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, wait_status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(wait_status)
        if child.returncode != status:
            errors.seek(0)
            sys.exit(
                f"graphlog {args[0]} exited with {child.returncode}:\n{errors.read().decode()}"
            )
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak


def record(folder: Path) -> list[Event]:
    graphlog("run", "--dir", folder, DEMO)
    return [
        json.loads(line)
        for file in folder.glob("latest/*.jsonl")
        for line in file.read_text().splitlines()
    ]


def _copy(event: Event, number: int) -> Event:
    """The event of the same node in a further copy of the model, with names, numbers and layers of
    its own.
    """
    event = dict(event)
    for field in {"node", "from_node", "origin_node"} & event.keys():
        event[field] += f"__{number}"
    for field in {"seq_nr", "grad_fn_seq_nr"} & event.keys():
        event[field] += 1000 * number
    if "inputs" in event:
        event["inputs"] = [f"{name}__{number}" for name in event["inputs"]]
    if "owner" in event:
        event["owner"] = _copy(event["owner"], number)
    for field in {"module", "from_module"} & event.keys():
        event[field] = re.sub(r"\d+", lambda layer: str(int(layer[0]) + 4 * number), event[field])
    return event


def widened(events: list[Event], copies: int) -> Iterator[Event]:
    """The same run, had the model been `copies` times as deep."""
    pending: list[Event] = []
    for event in events:
        if "node" in event:
            pending.append(event)
            continue
        if event["event"] != "source.seen":
            yield from (
                _copy(about_a_node, number) for number in range(copies) for about_a_node in pending
            )
            pending = []
        yield (
            event | {"node_count": event["node_count"] * copies} if "node_count" in event else event
        )


def _line(event: Event) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"


def write_fleet(folder: Path, events: list[Event], total: float) -> int:
    """Many compiles on each of several ranks. Returns the number of events."""
    first, *body, last = widened(events, COPIES_PER_GRAPH)
    compiles = max(2, math.ceil(total / RANKS / len(body)))
    folder.mkdir()
    for rank in range(RANKS):
        identity = {"rank": rank, "pid": 1000 + rank}
        text = "".join(_line(event | identity) for event in body)
        text = re.sub(r'"(dynamo|joint)-(\d+)"', r'"\1-@@\2"', text).replace('"0/0"', '"@@/0"')
        with open(folder / f"rank{rank}.jsonl", "w") as file:
            file.write(_line(first | identity))
            file.writelines(text.replace("@@", str(number)) for number in range(compiles))
            file.write(_line(last | identity))
    return RANKS * (compiles * len(body) + 2)


def judged(text: str, value: float, target: float) -> bool:
    print(f"  {text}  {'ok' if value <= target else 'MISSED'} (target {target:g})", flush=True)
    return value <= target


def measure_commands(folder: Path, events: list[Event], millions: float) -> Iterator[bool]:
    count = write_fleet(folder, events, millions * 1e6)
    print(
        f"{count:,} events, {sum(file.stat().st_size for file in folder.iterdir()) / 1e6:,.0f} "
        f"MB, {RANKS} ranks"
    )
    for name, (args, status, target) in COMMANDS.items():
        cpu, wall, peak = graphlog(*args, folder, status=status)
        rate = min(cpu, wall) / count * 1e6
        yield judged(
            f"{name:8}{cpu:7.1f} s CPU {wall:7.1f} s wall {peak:6.0f} MB {rate:6.1f} s/million",
            rate,
            target,
        )
    shutil.rmtree(folder)


def measure_report(folder: Path, events: list[Event]) -> Iterator[bool]:
    joint = next(event["node_count"] for event in events if event["event"] == "copy.started")
    copies = math.ceil(REPORT_NODES / joint)
    log, page = folder / "deep.jsonl", folder / "report.html"
    with open(log, "w") as file:
        file.writelines(map(_line, widened(events, copies)))
    print(f"report of a graph of {copies * joint:,} nodes")
    cpu, wall, peak = graphlog("report", log, "-o", page)
    yield judged(f"written in {cpu:.1f} s CPU, {wall:.1f} s wall, {peak:.0f} MB", cpu, 15)
    yield judged(f"{page.stat().st_size / 1e6:.1f} MB", page.stat().st_size / 1e6, 10)
    if not (chromium := shutil.which("chromium")):
        print("  not opened: chromium is not on PATH")
        return
    for name, seconds in _browse(page, chromium):
        yield judged(f"{name}: {seconds:.2f} s wall", seconds, 2)


def _browse(page: Path, chromium: str) -> Iterator[tuple[str, float]]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        tab = browser.new_page()

        def until(selector: str, action: Callable[[], object]) -> float:
            start = time.perf_counter()
            action()
            tab.wait_for_selector(selector)
            return time.perf_counter() - start

        yield (
            "open the overview, with its map",
            until(".glance .key", lambda: tab.goto(page.as_uri())),
        )
        address = tab.locator(".finding .buttons a").first.get_attribute("href")
        tab = browser.new_page()
        yield (
            "open a link to a node, with its story",
            until(".story", lambda: tab.goto(f"{page.as_uri()}{address}")),
        )
        tab.keyboard.press("Escape")  # the link lists only the finding's nodes
        yield "search", until('[data-node="mm_3__400"]', lambda: tab.fill("#search", "mm_3__400"))
        yield "select", until("#details h2:text('mm_3__400')", lambda: tab.keyboard.press("Enter"))
        browser.close()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--millions", type=float, nargs="*", default=[1], help="the sizes of the logs (default: 1)"
    )
    parser.add_argument("--no-report", action="store_true", help="leave the report out")
    args = parser.parse_args()
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    with tempfile.TemporaryDirectory(prefix="graphlog-scale-") as scratch:
        folder = Path(scratch)
        events = record(folder / "recorded")
        met = [
            ok
            for millions in args.millions
            for ok in measure_commands(folder / "fleet", events, millions)
        ]
        met += [] if args.no_report else measure_report(folder, events)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
