"""The biased lock behind a node's short way to the log."""

import threading
from concurrent.futures import ThreadPoolExecutor

from graphlog.pens import Pen


def test_another_thread_waits_for_a_use_to_end_but_not_for_ever():
    pen = Pen(object())
    pen.in_use = True
    with ThreadPoolExecutor(1) as other:
        assert other.submit(pen.end, 0.01).result() is False
        assert pen.exporter is None
        threading.Timer(0.05, setattr, (pen, "in_use", False)).start()
        assert other.submit(pen.end, 60).result() is True
    assert not pen.in_use


def test_a_thread_does_not_wait_for_itself():
    """As when a signal handler closes the log in the middle of a write."""
    pen = Pen(object())
    pen.in_use = True
    assert pen.end(0) is True
    assert pen.exporter is None
