"""Leaves the job's signals alone: we swallow nothing that its handlers raise, and we cause no
SIGPIPE.
"""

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


def reraise_if_interrupt(error: BaseException) -> None:
    if is_interrupt(error):
        raise error


def is_interrupt(error: BaseException) -> bool:
    """Whether the error is from a signal handler or the debugger.

    Python runs those in the middle of our code too.
    """
    if type(error).__module__ in ("bdb", "pdb"):
        return True
    if type(error) is RecursionError:
        return False  # the stack has no room left for finding out
    handlers = [_code_of(signal.getsignal(number)) for number in range(1, signal.NSIG)]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    # We check both the code and the arguments, since a handler may delete its arguments or install
    # another handler.
    return any(
        each.f_code in handlers or _got_a_signal(each, caller)
        for caller, each in itertools.pairwise(frames)
    )


def _got_a_signal(frame: FrameType, caller: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    given = [values.get(name) for name in names]
    if rest and type(values.get(rest)) is tuple:
        given += values[rest]
    return any(
        second is caller and type(first) is int for first, second in itertools.pairwise(given)
    )


def _code_of(handler: object) -> object:
    handler = getattr(handler, "func", handler)  # a partial
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


@contextlib.contextmanager
def suppress(kind: type[Exception]) -> Iterator[None]:
    """Like `contextlib.suppress`, but an error from a signal handler passes through."""
    try:
        yield
    except kind as error:
        reraise_if_interrupt(error)


def block_sigpipe() -> bool:
    """Blocks SIGPIPE on this thread, since a job may stop ignoring it.

    Returns False if it was blocked already.
    """
    return _CAN_BLOCK and signal.SIGPIPE not in signal.pthread_sigmask(
        signal.SIG_BLOCK, {signal.SIGPIPE}
    )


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
