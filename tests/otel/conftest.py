import os
import socket
from types import SimpleNamespace

import pytest

from otel.collector import Collector
from otel.programs import STEP, TRAINING
from support import read_log, script

_LAUNCHERS = ("SLURM_", "OMPI_", "PMIX_", "TORCHELASTIC_", "PET_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "TRACESTATE")


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in [name for name in os.environ if name.startswith((*_LAUNCHERS, "GRAPHLOG"))]:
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


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """One real run, sent live: a training step, a compile that fails, and a whole-step make_fx trace."""
    more = """
def broken_backend(graph, inputs):
    raise RuntimeError("no kernel for this")

try:
    torch.compile(lambda x: x.cos(), backend=broken_backend)(torch.ones(2))
except Exception:
    pass

from torch.fx.experimental.proxy_tensor import make_fx
make_fx(lambda x: torch.autograd.grad(x.sin().sum(), x))(torch.ones(2, requires_grad=True))
"""
    folder, server = tmp_path_factory.mktemp("training"), Collector()
    try:
        result = script(folder, TRAINING + STEP + more, GRAPHLOG="annotation", no_proxy="127.0.0.1", **server.env)
    finally:
        server.close()
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(folder=folder, stderr=result.stderr, lines=read_log(folder), spans=server.take())
