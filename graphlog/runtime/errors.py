"""The one error that graphlog raises at a user."""

from __future__ import annotations

from enum import IntEnum


class ExitStatus(IntEnum):
    """What a command's exit status means."""

    OK = 0
    FOUND = 1  # an error or a difference
    BAD_INPUT = 2  # a wrong call, or input that cannot be read
    NO_ANSWER = 3  # nothing was found wrong, but the run was not seen


class GraphlogError(Exception):
    """The message names the cause. A command prints it and exits with `status`."""

    def __init__(self, message: str, status: ExitStatus = ExitStatus.BAD_INPUT) -> None:
        super().__init__(message)
        self.status = status
