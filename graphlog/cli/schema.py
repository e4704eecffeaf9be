"""`graphlog schema`."""

from __future__ import annotations

import argparse

from graphlog.cli import common
from graphlog.format.schema import json_schema
from graphlog.runtime.errors import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    common.print_json(json_schema())
    return ExitStatus.OK
