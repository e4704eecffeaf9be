import gc
import os
import socket
import sys

import pytest
from hypothesis import settings

from collector import Collector
from graphlog import registry
from support import with_startup

pytest_plugins = ["pytester"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=100
)
settings.load_profile("seeded")

# The suite must not record, or export, to wherever the developer's own shell points.
for name in [
    name
    for name in os.environ
    if name.startswith(("GRAPHLOG", "OTEL_", "TRACEPARENT", "TORCH_LOGS"))
]:
    del os.environ[name]
os.environ["GRAPHLOG_DEBUG"] = "1"  # a probe's fault fails the test
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests already run on every core
os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))
gc.set_threshold(100_000)  # as in tests/startup


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(registry, "artifacts", dict(registry.artifacts))
    yield
    if stderr := sys.modules.get("graphlog.runtime.stderr"):
        stderr._warned.clear()
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
    if hooks := sys.modules.get("torch._functorch._aot_autograd.logging_utils"):
        hooks.callback_set = False  # a backward that raises leaves it set
    if table := sys.modules.get("graphlog.probes.table"):
        # A repaired compile keeps some wrappers in place.
        table.cache_keys.state.repaired_compiles.clear()
        table.cache_keys.PATCHES.undo()


_LAUNCHERS = (
    "SLURM_",
    "OMPI_",
    "PMIX_",
    "TORCHELASTIC_",
    "PET_",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "TRACESTATE",
)


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith((*_LAUNCHERS, "GRAPHLOG_PARENT"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def collector(monkeypatch):
    """Commands that run in this process send to it too."""
    server = Collector()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
    yield server
    server.close()


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
