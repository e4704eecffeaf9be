"""Puts the template, styles, scripts and data into one file."""

from __future__ import annotations

import base64
import hashlib
import os
from importlib.resources import files
from string import Template

from graphlog.logs.run import Run
from graphlog.reporters.html.content import Options, gather
from graphlog.reporters.html.packing import Blobs
from graphlog.runtime.output import REPORT, replacing

MAX_NODES = 250_000
_STYLES = ("theme", "frame", "overview", "costs", "step", "graph", "details")
# They become one module, in this order.
_SCRIPTS = (
    "dom",
    "data",
    "address",
    "theme",
    "folding",
    "costs",
    "graph",
    "colours",
    "heat",
    "legend",
    "search",
    "view",
    "strip",
    "list",
    "links",
    "neighbourhood",
    "story",
    "details",
    "icicle",
    "tables",
    "step",
    "peak",
    "cost_page",
    "findings",
    "compiles",
    "coverage",
    "overview",
    "explorer",
    "keys",
    "main",
)


def write(run: Run, output: str | os.PathLike[str], options: Options, against: Run | None) -> int:
    """Returns the file's size in bytes."""
    inputs = [*run.files, *(against.files if against else ())]
    with replacing(output, REPORT, inputs) as temporary:
        blobs = Blobs()
        blobs.add(gather(run, blobs, options, against))  # the overview is the last one
        styles = "\n".join(_asset("styles", f"{name}.css") for name in _STYLES)
        scripts = "\n".join(_asset("scripts", f"{name}.js") for name in _SCRIPTS)
        # Whatever comes from the log is in base64, so none of it can be read as markup.
        data = "\n".join(
            f'<script type="application/octet-stream">{blob}</script>' for blob in blobs.packed
        )
        page = Template(_asset("page.html")).substitute(
            styles=styles,
            styles_hash=_hash(styles),
            scripts=scripts,
            scripts_hash=_hash(scripts),
            data=data,
        )
        return temporary.write_bytes(page.encode())


def _asset(*path: str) -> str:
    asset = files("graphlog.reporters.html")
    for part in path:
        asset = asset / part
    return asset.read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
