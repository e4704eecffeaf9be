"""The hook that `import torch` calls, and with it the switch that the environment holds."""

import os
import sys

_SWITCHES = ("GRAPHLOG", "GRAPHLOG_CONFIG", "GRAPHLOG_REPAIR")


def start_if_asked() -> None:
    """Starts the recording that the environment asks for, once. Never raises: it runs inside imports."""
    if all(os.environ.get(name, "").strip() in ("", "0") for name in _SWITCHES):
        return
    try:
        from graphlog import session

        session.start_from_environment()
    except Exception as error:
        from graphlog.notices import describe, warn
        from graphlog.signals import pass_on

        pass_on(error)
        warn(f"could not start, so nothing is recorded: {describe(error)}")


def on_torch_import() -> None:
    start_if_asked()
    if session := sys.modules.get("graphlog.session"):
        session.torch_is_ready()
