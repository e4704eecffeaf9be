from types import SimpleNamespace

import pytest

from collector import Collector
from support import read_log, script
from training_scripts import STEP, TRAINING


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """One real run, sent live: a training step, a compile that fails, and a whole-step make_fx
    trace.
    """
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
        result = script(
            folder,
            TRAINING + STEP + more,
            GRAPHLOG="annotation",
            no_proxy="127.0.0.1",
            **server.env,
        )
    finally:
        server.close()
    assert result.returncode == 0, result.stderr
    return SimpleNamespace(
        folder=folder, stderr=result.stderr, lines=read_log(folder), spans=server.take()
    )
