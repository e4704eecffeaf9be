"""Logs for the tests of the reading side, made from a stored recording of the demo."""

import gzip

import pytest

import graphlog
from support import ROOT, log_files, named, read_log, write_log


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A folder like one in which the demo was recorded."""
    folder = tmp_path_factory.mktemp("demo")
    (run := folder / "graphlog-runs" / "demo").mkdir(parents=True)
    (run / "rank0.jsonl").write_bytes(
        gzip.decompress((ROOT / "tests/data/version-1.jsonl.gz").read_bytes())
    )
    (run.parent / "latest").symlink_to("demo")
    return folder


@pytest.fixture
def demo_log(demo):
    return log_files(demo)[0]


@pytest.fixture
def events(demo):
    return read_log(demo)


@pytest.fixture
def own_events(tmp_path, events):
    """The demo's log, ending in events of a user's own."""
    graphlog.register_artifact("sizing", "For the tests of query")
    log = graphlog.get_artifact_logger(__name__, "sizing")
    with graphlog.capture("sizing") as run:
        log.debug(
            "bucket", size=4096, share=1, mixed=1, members=["a", "b"], **{"it's": '\x1b[31m,\n"中"'}
        )
        log.debug("bucket", size=8, share=0.5, mixed="one", Size="L", Node=3)
    return write_log(tmp_path / "own.jsonl", events + named(run.events, "bucket"))
