"""PyTorch's caches never serve repaired code for unrepaired code, or the other way round."""

import contextlib
import json

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import graphlog
from support import named, read_log, script

pytestmark = pytest.mark.slow


def step(forward=contextlib.nullcontext, backward=contextlib.nullcontext):
    """Compiles a product, which needs no C++ compiler. Returns the events about caches."""
    torch.compiler.reset(), counters.clear()
    with graphlog.capture() as run:
        with forward():
            product = torch.compile(lambda a, b: a @ b)(
                *[torch.eye(2, requires_grad=True) for _ in "ab"]
            )
        with backward():
            product.backward(torch.eye(2))
    return [(e["event"], e["cache"], e.get("cache_key")) for e in run.events if "cache" in e]


def test_a_backward_is_stored_as_what_its_joint_graph_was():
    with fresh_cache():
        only_backward = step(backward=graphlog.repairing)
        repaired = step(graphlog.repairing, graphlog.repairing)
        plain = step()
    assert [event for event, _, _ in only_backward + repaired] == ["cache.missed"] * 6
    assert len({key for _, _, key in only_backward + repaired}) == 6
    assert sorted(plain) == sorted(("cache.hit", cache, key) for _, cache, key in only_backward)


def test_fresh_neither_reads_nor_writes_and_is_undone():
    @contextlib.contextmanager
    def fresh():
        graphlog.enable("0", fresh=True)
        yield
        graphlog.disable()

    with fresh_cache():
        assert step(fresh, fresh) == []
        assert {event for event, _, _ in step()} == {"cache.missed"}
        assert step(fresh, fresh) == []
        assert {event for event, _, _ in step()} == {"cache.hit"}


# One import of torch serves every job: each is a forked child that starts before Dynamo is
# imported.
PRECOMPILE = """
    import json, os, sys, torch, graphlog

    def product(a, b):
        return a @ b

    for settings in json.loads(sys.argv[1]):
        if os.fork():
            os.wait()
            continue
        graphlog.enable(**settings)
        torch.compile(product)(*[torch.eye(2, requires_grad=True) for _ in "ab"]).backward(torch.eye(2))
        torch.compiler.save_cache_artifacts()
        print(torch._dynamo.utils.counters["dynamo_cache"]["dynamo_cache_hit"], flush=True)
        graphlog.disable()
        os._exit(0)
"""


@pytest.mark.release
def test_dynamos_own_cache_keeps_them_apart_and_its_hit_is_logged(tmp_path):
    jobs = [
        {"artifacts": "0", "repair": True},
        {"artifacts": "0"},
        {"fresh": True},
        {"repair": True},
    ]
    env = {"TORCH_CACHING_PRECOMPILE": 1, "TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    done = script(tmp_path, PRECOMPILE, json.dumps(jobs), **env)
    assert done.stdout.split() == ["0", "0", "0", "1"], done.stderr
    assert named(read_log(tmp_path), "cache.hit", cache="dynamo")
