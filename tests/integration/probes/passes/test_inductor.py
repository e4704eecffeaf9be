"""Inductor's passes, kernels and caches, in real processes that share one folder of built
kernels.
"""

import json
import re
import textwrap

import pytest

from support import cli, named, python, read_log, script, warnings_in

pytestmark = pytest.mark.slow

MODEL = """
    import json, torch, torch._inductor.graph
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass
    from torch._inductor.utils import run_and_get_code
    from torch.fx.traceback import annotate

    class SoftenTanh(CustomGraphPass):
        def __call__(self, graph):
            for old in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
                with graph.inserting_before(old):
                    new = graph.call_function(torch.ops.aten.sigmoid.default, old.args)
                old.replace_all_uses_with(new)
                graph.erase_node(old)

        def uuid(self):
            return "soften"

    config.post_grad_custom_post_pass = SoftenTanh()
    steps = torch.zeros(4, device=DEVICE)

    def model(x, w):
        with annotate({"job": "count"}):
            steps.add_(1)
        with annotate({"job": "noise"}):
            noisy = torch.dropout(x, 0.5, True) + torch.dropout(x @ w, 0.5, True)
        with annotate({"job": "pick"}):
            return noisy[0].tanh() * 2

    lowered, lineless, run = [], [], torch._inductor.graph.GraphLowering.run
    def spy(self, *args):
        nodes = [n for n in self.module.graph.nodes if n.op == "call_function"]
        lowered.append({n.name: n.meta.get("custom", {}).get("job") for n in nodes})
        lineless.extend(n.name for n in nodes if not n.stack_trace)
        return run(self, *args)
    torch._inductor.graph.GraphLowering.run = spy

    torch.manual_seed(0)
    x = torch.randn(4, 4, device=DEVICE, requires_grad=True)
    _, code = run_and_get_code(lambda: torch.compile(model)(x, torch.randn_like(x)).sum().backward())
    print(json.dumps({"lowered": lowered, "lineless": lineless, "code": code, "grad": x.grad.tolist()}))
"""

CACHED = """
    import sys, torch
    from torch.fx.traceback import annotate

    for stage in sys.argv[1:]:
        torch._dynamo.reset()

        def model(x, w):
            with annotate({"stage": stage}):
                return x @ w

        torch.compile(model)(torch.ones(3, 3), torch.ones(3, 3))
    print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""
UNCACHED = {"TORCHINDUCTOR_FX_GRAPH_CACHE": 0, "TORCHINDUCTOR_AUTOGRAD_CACHE": 0}


@pytest.fixture(scope="module")
def inductor(tmp_path_factory):
    return {
        "TORCHINDUCTOR_CACHE_DIR": tmp_path_factory.mktemp("cache"),
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": 0,
        "ATEN_CPU_CAPABILITY": "default",
    }


def succeeded(done):
    assert done.returncode == 0, done.stderr
    assert not warnings_in(done.stderr)
    return done.stdout


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def compiled(request, tmp_path_factory, inductor):
    folder, source = tmp_path_factory.mktemp("model"), MODEL.replace("DEVICE", repr(request.param))
    real = json.loads(succeeded(script(folder, source, GRAPHLOG="passes", **inductor, **UNCACHED)))
    logs = folder / "graphlog-runs"
    return folder, logs, real, json.loads(cli("check", logs, "--json").stdout)["findings"]


def by_pass(findings, name):
    return [found for found in findings if found.get("pass") == name]


def test_every_node_that_reaches_inductor_bare_is_accounted_for(compiled):
    _, logs, real, findings = compiled
    bare = {name for graph in real["lowered"] for name, job in graph.items() if job is None} | {
        *real["lineless"]
    }
    assert bare > {"copy_", "sigmoid_default"}
    lost = {found["node"] for found in findings if found["rule"] == "lost-in-pass"}
    assert lost == bare - {
        found["node"] for found in findings if found["rule"] == "gradient-accumulation"
    }
    assert len({(found["graph"], found["node"]) for found in findings}) == len(findings)
    assert cli("check", logs).returncode == 0


def test_the_last_stage_counts_what_inductor_lowered(compiled):
    _, logs, real, _ = compiled
    stages = {
        s["stage"]: s for s in json.loads(cli("label", "job", logs, "--json").stdout)["stages"]
    }
    for name, graph in zip(
        ("post_grad (forward)", "post_grad (backward)"), real["lowered"], strict=True
    ):
        assert (stages[name]["nodes"], stages[name]["labelled"]) == (
            len(graph),
            sum(map(bool, graph.values())),
        )
    assert list(stages)[:4] == ["dynamo", "pre_grad", "joint", "joint_passes"]


@pytest.mark.parametrize(
    ("name", "job", "replaced"),
    [
        ("fuse_seed_creation_pass", "noise", "inductor_seed"),
        ("reinplace_inplaceable_ops", "pick", "select_scatter"),
        ("input_write_back", "count", "add_"),
        ("post_grad_custom_post_pass", "pick", "tanh"),
    ],
)
def test_the_pass_that_lost_a_label_is_named(compiled, name, job, replaced):
    if (
        name == "fuse_seed_creation_pass"
        and compiled[2]["lowered"][0]["inductor_seeds_default"] == job
    ):
        assert not by_pass(compiled[3], name)  # newer versions of PyTorch label the seeds
        return
    found = by_pass(compiled[3], name)[0]
    assert (found["rule"], found["severity"], found["owner"]["custom"]) == (
        "lost-in-pass",
        "warning",
        {"job": job},
    )
    assert re.search(rf"(takes the place of|was traced from) {replaced}", found["message"])
    assert found["text"] in MODEL


def test_a_custom_pass_is_named_by_its_class_and_line(compiled):
    (found,) = by_pass(compiled[3], "post_grad_custom_post_pass")
    assert "running SoftenTanh" in found["message"]
    assert re.search(r"made in __call__ at \S*train.py:\d+", found["message"])
    # PyTorch's name for one of its own.
    assert not by_pass(read_log(compiled[0]), "post_grad_custom_pre_pass")


def test_why_goes_from_the_users_line_to_the_kernel_and_back(compiled):
    folder, logs, real, _ = compiled
    kernels = {
        name
        for code in real["code"]
        for name in re.findall(r"^(\w+_fused\w+) = ", code, re.MULTILINE)
    }
    assert kernels == {
        e["kernel"] for e in named(read_log(folder), "node.lowered") if "_fused" in e["kernel"]
    }
    (story,) = json.loads(cli("why", "sigmoid_default", logs, "--json").stdout)["nodes"]
    told = [line["text"] for line in story["story"] if line["topic"] == "comes from"]
    assert [re.search(r" in ([a-z]+)-", text)[1] for text in told] == ["forward", "joint", "dynamo"]
    assert {"topic": "code", "text": "return noisy[0].tanh() * 2"} in story["story"]
    kernel = story["kernels"][0]
    assert kernel in kernels
    for query in (kernel, f"graph_0_{kernel}"):
        text = cli("why", query, logs, "--limit", 100).stdout
        assert "sigmoid_default = " in text
        assert "the kernel holds" in text
    assert "mm = aten.mm.default" in cli("why", "aten::mm", logs).stdout
    assert f"Did you mean {kernel!r}" in cli("why", kernel + "x", logs).stderr


def test_code_and_numbers_are_the_same_with_it_off(compiled, inductor):
    off = json.loads(succeeded(python(compiled[0], "train.py", **inductor, **UNCACHED)))
    assert off == compiled[2]


@pytest.fixture(scope="module")
def cached(tmp_path_factory, inductor):
    """The cache is filled with graphlog off, so a hit with it on shows that the keys are
    the same.
    """
    folder = tmp_path_factory.mktemp("cached")
    assert succeeded(script(folder, CACHED, "a", **inductor)).strip() == "0"
    return folder


@pytest.mark.release
def test_a_cache_hit_is_not_a_clean_compile_and_fresh_sees_past_it(cached, inductor):
    def kept():
        caches = [inductor["TORCHINDUCTOR_CACHE_DIR"] / name for name in ("aotautograd", "fxgraph")]
        return {
            file: file.read_bytes()
            for cache in caches
            for file in cache.rglob("*")
            if file.is_file()
        }

    assert (
        succeeded(
            python(cached, "train.py", "a", GRAPHLOG="passes", GRAPHLOG_DIR="hit", **inductor)
        ).strip()
        == "1"
    )
    done = cli("check", cached / "hit")
    assert done.returncode == 3
    assert "compile 0/0 had a cache hit (AOTAutograd)" in done.stdout
    assert "graphlog run --fresh" in done.stdout
    assert "cache hit" in cli("label", "stage", cached / "hit").stdout

    before = kept()
    command = [
        "-m",
        "graphlog",
        "run",
        "--fresh",
        "-a",
        "passes",
        "--dir",
        "fresh",
        "train.py",
        "a",
    ]
    assert succeeded(python(cached, *command, **inductor)).strip() == "0"
    assert kept() == before != {}
    done = cli("check", cached / "fresh")
    assert (done.returncode, "cache hit" in done.stdout) == (0, False)

    done = cli("diff", cached / "fresh", cached / "hit")
    assert done.returncode == 3
    assert "cache hit" in done.stderr


def test_an_fx_graph_hit_hides_the_passes(cached, inductor):
    env = {"GRAPHLOG": "passes", "GRAPHLOG_DIR": "fx", "TORCHINDUCTOR_AUTOGRAD_CACHE": 0}
    succeeded(python(cached, "train.py", "a", **env, **inductor))
    done = cli("check", cached / "fx")
    assert done.returncode == 3
    assert "compile 0/0 had a cache hit (FX graph)" in done.stdout


def test_a_hit_beside_a_traced_compile_is_named(tmp_path, inductor):
    source = textwrap.dedent(CACHED).replace("3, 3", "5, 5")
    # On 2.10 and 2.13 the second compile is a hit too, although its label differs.
    hits = int(
        succeeded(script(tmp_path, source, "a", "b", "b", GRAPHLOG="annotation", **inductor))
    )
    assert len(named(read_log(tmp_path), "cache.hit", cache="aot_autograd")) == hits >= 1
    done = cli("check", tmp_path / "graphlog-runs", "--json")
    rules = {found["rule"] for found in json.loads(done.stdout)["findings"]}
    assert ("stale-cache" in rules) == (hits == 2) == (done.returncode == 1)
    assert {"compile_id": "0/0", "cache": "aot_autograd", "ranks": [0]} in json.loads(done.stdout)[
        "cache_hits"
    ]
