"""The hook that `import torch` calls. It starts recording if the environment asks for that."""

import os
import sys

_SWITCHES = ("GRAPHLOG", "GRAPHLOG_CONFIG", "GRAPHLOG_REPAIR", "GRAPHLOG_FRESH")


def start_if_asked() -> None:
    """Starts the recording that the environment asks for, once.

    It runs inside imports, so a fault only warns.
    """
    if all(os.environ.get(name, "").strip() in ("", "0") for name in _SWITCHES):
        return
    try:
        from graphlog import session

        session.start_from_environment()
    except Exception as error:
        from graphlog.runtime.signals import reraise_if_interrupt
        from graphlog.runtime.stderr import describe, warn
        from graphlog.settings import is_debugging

        reraise_if_interrupt(error)
        warn(f"could not start, so nothing is recorded: {describe(error)}")
        if is_debugging():
            raise


def on_torch_import() -> None:
    start_if_asked()
    if session := sys.modules.get("graphlog.session"):
        session.torch_is_ready()
