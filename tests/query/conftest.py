import pytest

import graphlog
from support import ROOT, named, python, read_log, write_log


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A folder in which the demo was recorded."""
    folder = tmp_path_factory.mktemp("demo")
    done = python(folder, ROOT / "examples" / "demo.py", GRAPHLOG="annotation")
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def events(demo):
    return read_log(demo)


@pytest.fixture
def own_events(tmp_path, events):
    """The demo's log, ending in events of a user's own."""
    graphlog.register_artifact("sizing", "For the tests of query")
    log = graphlog.get_artifact_logger(__name__, "sizing")
    with graphlog.capture("sizing") as run:
        log.debug("bucket", size=4096, share=1, mixed=1, members=["a", "b"], **{"it's": '\x1b[31m,\n"中"'})
        log.debug("bucket", size=8, share=0.5, mixed="one", Size="L", Node=3)
    return write_log(tmp_path / "own.jsonl", events + named(run.events, "bucket"))
