"""Whether output may be coloured. The commands and the console exporter both ask here."""

from __future__ import annotations

from typing import TextIO

from rich.console import Console


def wants_colour(stream: TextIO) -> bool:
    """True on a terminal that has colours, unless `NO_COLOR` is set."""
    console = Console(file=stream, force_terminal=stream.isatty(), force_jupyter=False)
    return console.color_system is not None and not console.no_color
