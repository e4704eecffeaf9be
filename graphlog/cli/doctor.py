"""`graphlog doctor`.

The one command that imports torch: it attaches every probe and records a few tiny compiles.
"""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Literal

from graphlog import api, registry, settings
from graphlog.cli import common
from graphlog.recording.exporter import installed_exporters
from graphlog.runtime.stderr import describe, did_you_mean, printable
from graphlog.version import __version__

Result = tuple[Literal["ok", "warning", "error"], str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_json(parser)


def run(args: argparse.Namespace) -> int:
    results = [*_set_up(), *_torch()]
    works = all(status != "error" for status, _, _ in results)
    if args.json:
        common.print_json(
            {"ok": works, "checks": [{"status": s, "name": n, "detail": d} for s, n, d in results]}
        )
    else:
        paint = common.painter(sys.stdout)
        for status, name, detail in results:
            print(
                paint(f"{status:8}", "good" if status == "ok" else status),
                f"{name:26}",
                printable(detail),
            )
        print(
            "graphlog will record here." if works else "graphlog will not record everything here."
        )
    return 0 if works else 1


def _set_up() -> Iterator[Result]:
    yield "ok", "graphlog", f"{__version__} on Python {platform.python_version()}"
    loaded, problems = settings.load({}, os.environ)
    for problem in problems:
        yield "warning", "settings", problem
    for name in registry.unknown(loaded.artifacts):
        yield (
            "warning",
            "settings",
            f"{name!r} is no built-in artifact.{did_you_mean(name, registry.artifacts)}",
        )
    yield (
        "ok",
        "artifacts",
        ", ".join(sorted(registry.select(loaded.artifacts))) or "none on; set GRAPHLOG=annotation",
    )

    if not entry_points(group="torch.backends", name="graphlog"):
        yield (
            "error",
            "start with torch",
            "graphlog is not installed as a package, so GRAPHLOG has no effect",
        )
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        yield (
            "warning",
            "start with torch",
            "TORCH_DEVICE_BACKEND_AUTOLOAD turns it off; use `graphlog run`",
        )
    else:
        yield "ok", "start with torch", "`import torch` reads GRAPHLOG"

    known = installed_exporters()
    for name in loaded.export:
        try:
            known[name].load()
            yield "ok", f"exporter {name}", known[name].value
        except (Exception, SystemExit) as error:
            detail = describe(error) if name in known else f"unknown.{did_you_mean(name, known)}"
            yield "error", f"exporter {name}", detail

    existing = folder = os.path.abspath(loaded.dir)
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    try:
        tempfile.TemporaryFile(dir=existing).close()
        yield "ok", "log folder", folder
    except OSError as error:
        yield "error", "log folder", f"cannot write to {folder}: {error.strerror}"


def _torch() -> Iterator[Result]:
    for name in [name for name in os.environ if name.startswith("GRAPHLOG")]:
        del os.environ[name]  # this trial must leave no log behind
    try:
        from graphlog.probes import selftest
    except Exception as error:
        yield "error", "torch", f"cannot be imported: {describe(error)}"
        return
    yield from selftest.results(api.capture)
