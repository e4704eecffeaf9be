"""A folder of runs with its link `latest`."""

from __future__ import annotations

import os

from graphlog.runtime import signals


def create(folder: str) -> None:
    """Creates a run's folder. Git is told to ignore the folder of runs, but only if that is new,
    because an existing one may hold the user's own files.
    """
    runs = os.path.dirname(folder)
    with signals.suppress(OSError):
        os.makedirs(runs)
        with open(os.path.join(runs, ".gitignore"), "x", encoding="ascii") as file:
            file.write("# Created by graphlog.\n*\n")
    os.makedirs(folder, exist_ok=True)


def point_latest_at_new_run(folder: str) -> None:
    """Called before the run's own `folder` exists, so that a run without events does not leave the
    last one as latest.

    It does nothing if there is no folder of runs yet, or if the file system has no links. The
    commands then find the newest run by its start time.
    """
    runs, name = os.path.split(folder)
    temporary = os.path.join(runs, f".latest-{os.urandom(6).hex()}")
    try:
        os.symlink(name, temporary)
        os.replace(temporary, os.path.join(runs, "latest"))
    except OSError as error:
        with signals.suppress(OSError):
            os.unlink(temporary)
        signals.reraise_if_interrupt(error)
