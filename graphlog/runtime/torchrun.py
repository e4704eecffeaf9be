"""What a worker can learn about its torchrun launch, from its variables and, on Linux,
from /proc.
"""

from __future__ import annotations

import os
import platform
import re
import sys

from graphlog.runtime import signals

_BACKEND = re.compile(r"\0--rdzv[-_]backend[=\0]([^\0]*)")
_LISTENING = "0A"


def _proc(path: str) -> str:
    with signals.suppress(OSError), open(f"/proc/{path}", encoding="latin-1") as file:
        return file.read()
    return ""


def _status(pid: int) -> list[str]:
    """The fields of /proc/PID/stat after the name: the parent is the second, the start time the
    twentieth.
    """
    return _proc(f"{pid}/stat").rpartition(")")[2].split()


def _agent() -> int:
    """The nearest ancestor that is no part of this worker, which may run behind a shell script."""
    marks = [f"\0{name}={os.environ.get(name)}\0" for name in ("TORCHELASTIC_RUN_ID", "LOCAL_RANK")]
    pid = os.getppid()
    while all(mark in "\0" + _proc(f"{pid}/environ") for mark in marks) and (
        status := _status(pid)
    ):
        pid = int(status[1])
    return pid


def _machine() -> str:
    return f"{platform.node()} {_proc('sys/kernel/random/boot_id')}"


def is_agent() -> bool:
    """Whether this process may have started workers, which record runs of their own."""
    return (
        "torch.distributed.launcher.api" in sys.modules and "TORCHELASTIC_RUN_ID" not in os.environ
    )


def this_launch_on_this_node() -> list[str]:
    """The same for a node's workers, through restarts, and different for each launch."""
    facts = [_machine(), os.environ["TORCHELASTIC_RUN_ID"]]
    # An agent makes a temporary folder for its workers' errors:
    # FOLDER/attempt_N/LOCAL_RANK/error.json.
    if folder := re.fullmatch(
        r"(.+)[/\\]attempt_\d+[/\\].+", os.environ.get("TORCHELASTIC_ERROR_FILE", "")
    ):
        return [*facts, folder[1]]
    agent = _agent()
    return [*facts, str(agent), *_status(agent)[19:20]]


def port_is_drawn_anew() -> bool:
    """Every rendezvous backend but the static one has the system choose MASTER_PORT."""
    named = _BACKEND.search(_proc(f"{_agent()}/cmdline"))
    return (named[1] if named else os.environ.get("PET_RDZV_BACKEND", "static")) != "static"


def is_loopback(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


def local_store() -> str | None:
    """The socket that the first agent listens on, where all agents are on this machine."""
    address, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not is_loopback(address) or not re.fullmatch("[0-9]{1,5}", port):
        return None
    for row in map(str.split, (_proc("net/tcp") + _proc("net/tcp6")).splitlines()):
        if len(row) > 9 and row[1].endswith(f":{int(port):04X}") and row[3] == _LISTENING:
            return f"{_machine()} {row[9]}"
    return None
