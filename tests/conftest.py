import os
import sys

import pytest
from hypothesis import settings

from graphlog import registry

pytest_plugins = ["pytester"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

# The suite must not record, or export, to wherever the developer's own shell points.
for name in [name for name in os.environ if name.startswith(("GRAPHLOG", "OTEL_", "TRACEPARENT", "TORCH_LOGS"))]:
    del os.environ[name]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(registry, "artifacts", dict(registry.artifacts))
    yield
    if notices := sys.modules.get("graphlog.notices"):
        notices._warned.clear()
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
    if hooks := sys.modules.get("torch._functorch._aot_autograd.logging_utils"):
        hooks.callback_set = False  # a backward that raises leaves it set
    if cache_keys := sys.modules.get("graphlog.probes.cache_keys"):
        cache_keys._repaired.clear()  # a repaired compile keeps two wrappers in place for as long as it lives
        cache_keys.follow(False)
