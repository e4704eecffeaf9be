"""An error from a job's signal handler is recognised, however the handler is written."""

import functools
import signal

import pytest

from graphlog.runtime import signals


def plain(number, frame):
    raise TimeoutError


def without_arguments(number, frame):
    del number, frame
    raise TimeoutError


def only_once(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise TimeoutError


def with_more(more, number, frame):
    del number, frame
    plain(None, None)


class Callable:
    def __call__(self, number, frame):
        del number, frame
        raise TimeoutError


@pytest.mark.parametrize(
    "handler",
    [
        plain,
        without_arguments,
        only_once,
        functools.partial(with_more, 1),
        Callable(),
        Callable().__call__,
    ],
)
def test_a_handlers_error_is_told_from_any_other(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with signals.suppress(TimeoutError):
            (lambda number, frame: (_ for _ in ()).throw(TimeoutError))(1, None)
        with pytest.raises(TimeoutError), signals.suppress(TimeoutError):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
