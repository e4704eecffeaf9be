"""Keeps the job's signals its own: we swallow nothing that its handlers raise, and cause no SIGPIPE."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import signal
import traceback
from collections.abc import Iterator
from types import FrameType

_CAN_BLOCK = hasattr(signal, "pthread_sigmask")  # Windows has no SIGPIPE either


def pass_on(error: BaseException) -> None:
    if interrupted(error):
        raise error


def interrupted(error: BaseException) -> bool:
    """Whether it is from a signal handler or the debugger, which Python runs in the middle of any code, ours too."""
    if type(error).__module__ in ("bdb", "pdb"):
        return True
    if type(error) is RecursionError:
        return False  # there is no room to look
    handlers = [_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # Told in two ways, since a handler may delete its arguments or put another handler in its place.
    return any(each.f_code in handlers or _got_a_signal(each, caller) for caller, each in itertools.pairwise(frames))


def _got_a_signal(frame: FrameType, caller: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        given += values[rest]
    return any(second is caller and type(first) is int for first, second in itertools.pairwise(given))


def _code_of(handler: object) -> object:
    handler = getattr(handler, "func", handler)  # a partial
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


@contextlib.contextmanager
def suppress(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        pass_on(error)


def block_sigpipe() -> bool:
    """On this thread, and True unless it was blocked already. Python ignores the signal, but a job may undo that."""
    return _CAN_BLOCK and signal.SIGPIPE not in signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})


def write_without_sigpipe(file: int, data: bytes) -> None:
    blocked = block_sigpipe()
    try:
        while data:
            data = data[os.write(file, data) :]
    except BrokenPipeError:
        if blocked and signal.SIGPIPE in signal.sigpending():
            signal.sigwait({signal.SIGPIPE})
        raise
    finally:
        if blocked:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPIPE})
