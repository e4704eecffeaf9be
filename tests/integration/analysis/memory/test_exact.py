"""The total, to the byte, against the storages of the compiled function's real saved tensors."""

import json
import shutil

import pytest

import graphlog
from saving_programs import CASES
from support import ROOT, cli, named, python, warnings_in

pytestmark = pytest.mark.slow

NAMES = [f"{backend}-{case}" for backend in ("aot_eager", "inductor") for case in CASES]
ON_CUDA = [
    f"{backend}-{case}"
    for backend in ("aot_eager", "inductor")
    for case in ("autocast", "padded", "llama")
]


def record(folder, device, *names):
    settings = {"TORCHINDUCTOR_CACHE_DIR": folder / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    done = python(
        folder, ROOT / "tests/saving_programs.py", device, *names, timeout=900, **settings
    )
    assert done.returncode == 0, done.stderr
    assert not warnings_in(done.stderr)
    return folder, json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    return record(tmp_path_factory.mktemp("cpu"), "cpu", "cached", *NAMES)


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return record(tmp_path_factory.mktemp("cuda"), "cuda", *ON_CUDA)


def answer_of(logs, status=0):
    done = cli("memory", logs, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in NAMES),
        *(pytest.param("cuda", name, marks=pytest.mark.cuda) for name in ON_CUDA),
    ],
)
def test_the_total_is_exact(device, name, request):
    folder, real = request.getfixturevalue(device)
    answer = answer_of(folder / name)
    assert answer["total"] == sum(row["saved"] for row in answer["rows"]) == real[name]


def test_the_cases_do_what_they_are_named_for(cpu):
    folder, real = cpu
    assert real["inductor-padded"] > real["aot_eager-padded"]
    assert real["aot_eager-budget"] < real["aot_eager-checkpoint"] < real["aot_eager-mlp"]
    # One rank's quarter of the hidden layer.
    assert real["aot_eager-dtensor"] == (6 * 64 // 4 + 6 * 8) * 4
    assert "weight_cast" in {
        tensor["kind"] for tensor in answer_of(folder / "inductor-autocast")["tensors"]
    }
    assert any(tensor["expression"] for tensor in answer_of(folder / "inductor-dynamic")["tensors"])


@pytest.mark.parametrize("cache", ["fx_graph", "aot_autograd"])
@pytest.mark.release
def test_a_cache_hit_is_exact_with_the_earlier_run_and_exits_3_without(cpu, cache, tmp_path):
    folder, real = cpu
    run, saved = real["cached"][cache]
    (log,) = (folder / run).glob("*.jsonl")
    assert named(graphlog.read(log).events, "cache.hit", cache=cache)
    assert answer_of(folder / run)["total"] == saved
    alone = cli("memory", shutil.copy(log, tmp_path), "--max", "1GiB")
    assert alone.returncode == 3
    assert "GRAPHLOG_FRESH=1" in alone.stderr


def test_a_cache_hit_at_other_dynamic_sizes_is_not_called_exact(cpu):
    folder, real = cpu
    run, _ = real["cached"]["other_size"]
    assert "but this run has" in answer_of(folder / run, status=3)["caveats"][0]
