"""A third party's exporter, and what its faults can and cannot do."""

import pytest

from logging_scripts import BUSY, install_exporter, survives
from support import read_log, script


def test_a_third_party_exporter_is_found_by_entry_point(tmp_path):
    body = """
        def __init__(self, info): self.names = [info.rank]
        def export(self, events): self.names += [event["event"] for event in events]
        def close(self): print(self.names[:3], len(self.names))
    """
    install_exporter(tmp_path, body)
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs")
    assert done.stdout == "done\n[0, 'run.started', 'tick'] 503\n"


@pytest.mark.parametrize(
    ("fault", "says"), [("1 / 0", "ZeroDivision"), ("__import__('time').sleep(600)", "left behind")]
)
def test_an_exporter_that_raises_or_hangs_harms_no_other(tmp_path, fault, says):
    install_exporter(
        tmp_path,
        f"def __init__(self, info): pass\ndef export(self, events): {fault}\ndef close(self): pass",
    )
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs,json", timeout=60)
    assert says in survives(done)
    assert "502 dropped by theirs" in done.stderr
    assert len(read_log(tmp_path)) == 502


def test_an_exporters_broken_pipe_does_not_kill_a_job_that_allows_sigpipe(tmp_path):
    body = """
        def __init__(self, info): pass
        def export(self, events):
            import os
            reader, writer = os.pipe()
            os.close(reader), os.write(writer, b"x")
        def close(self): pass
    """
    install_exporter(tmp_path, body)
    source = "\n    import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)" + BUSY
    assert "BrokenPipeError" in survives(
        script(tmp_path, source, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs")
    )


BUFFER = """
    def __init__(self, info): self.events = []
    def export(self, events): self.events += events
    def close(self): __import__("time").sleep(0.3), print(len(self.events), self.events[-1]["dropped"])
"""


def test_exporters_close_side_by_side_and_a_close_that_hangs_is_no_success(tmp_path):
    hangs = (
        "def __init__(self, info): pass\ndef export(self, events): pass\ndef close(self): input()"
    )
    install_exporter(tmp_path, hangs.replace("input()", "__import__('time').sleep(600)"), "hangs")
    install_exporter(tmp_path, BUFFER, "buffer")
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="hangs,buffer", timeout=60)
    assert done.stdout == "done\n502 0\n"
    assert done.stderr.splitlines()[-1] == (
        "graphlog: 502 events written to buffer; "
        "the hangs exporter did not finish, so the events that it took may not have arrived"
    )


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("def export(self, events): pass\ndef close(self): 1 / 0", "failed as it closed"),
        ("async def export(self, events): pass\ndef close(self): pass", "must not be `async def`"),
        ("raise SystemExit(3)", "could not be loaded: SystemExit"),
    ],
)
def test_an_exporter_that_cannot_deliver_is_never_said_to_have(tmp_path, body, says):
    install_exporter(tmp_path, f"inline = True\ndef __init__(self, info): pass\n{body}")
    done = script(tmp_path, BUSY, GRAPHLOG="mine", GRAPHLOG_EXPORT="theirs,json")
    assert survives(done)
    assert says in done.stderr
    assert "502 events written to theirs" not in done.stderr
    events = read_log(tmp_path)
    assert (len(events), events[-1]["dropped"]) == (502, 0)
