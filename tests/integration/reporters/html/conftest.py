import shutil
from pathlib import Path

import pytest

from support import ROOT, cli, python, read_log, write_log

# Labels, a module's name and a source line that would do harm if they were taken for markup.
PROGRAM = """
import torch, graphlog
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"<u>part</u>": torch.nn.Linear(4, 4)})

    def forward(self, x):
        with annotate({"<i>key": "</script><img src=x onerror=alert(1)>", "__proto__": "${data}"}):
            x = self.parts["<u>part</u>"](x)
            x[0] = x[1] * 2  # </script><marquee>
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

torch.compile(Model(), backend="aot_eager")(torch.randn(2, 4)).sum().backward()

def step(x):
    with annotate({"stage": 5}):
        y = x.tanh().sum()
    return torch.autograd.grad(y, x)

with graphlog.repairing(), preserve_node_meta():
    whole = make_fx(step)(torch.randn(2, requires_grad=True))
make_fx(lambda x: x + 1)(torch.ones(1))
graphlog.repair(whole)
"""

# A pass that loses metadata, and one that only removes nodes. There are more layers than colours,
# with a long name.
PASSES = """
import torch, graphlog
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.traceback import annotate

class Layer(torch.nn.Module):
    def forward(self, x):
        to = x.sin()
        return to.clone().tanh()

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers_of_a_model_whose_attributes_have_very_long_names = torch.nn.ModuleList(Layer() for _ in range(12))

    def forward(self, x):
        for index, layer in enumerate(self.layers_of_a_model_whose_attributes_have_very_long_names):
            with annotate({"stage": index, "kind": "a b"}):
                x = layer(x)
        return x

@graphlog.watch_pass
def drop_clones(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)

@graphlog.watch_pass
def swap_sines(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)[:2]:
        with gm.graph.inserting_before(node):
            node.replace_all_uses_with(gm.graph.call_function(torch.ops.aten.sinh.default, node.args))
        gm.graph.erase_node(node)

@graphlog.watch_pass
def relabel(gm):
    last = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)[-1]
    last.meta["custom"] = {"stage": 99, "kind": "a b"}

def forward_compiler(gm, inputs):
    for each in (drop_clones, swap_sines, relabel):
        each(gm)
    gm.recompile()
    return make_boxed_func(gm)

backend = aot_autograd(fw_compiler=forward_compiler, bw_compiler=lambda gm, _: make_boxed_func(gm))
torch.compile(Model(), backend=backend)(torch.randn(4, requires_grad=True)).sum().backward()
"""

TWO_PROFILED_STEPS = """
with torch.profiler.profile() as profiler:
    for _ in range(2):
        compiled(x, angle).sum().backward()
profiler.export_chrome_trace("trace.json")
"""


def recorded(folder, source, artifacts):
    """The events of a run. Its source is gone afterwards, as on another machine."""
    program = folder / "train.py"
    program.write_text(source)
    done = python(folder, program.name, GRAPHLOG=artifacts)
    assert done.returncode == 0, done.stderr
    program.unlink()
    return read_log(folder)


@pytest.fixture(scope="session")
def demo_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="session")
def demo(demo_folder):
    return recorded(
        demo_folder,
        (ROOT / "examples" / "demo.py").read_text() + TWO_PROFILED_STEPS,
        "annotation,passes",
    )


@pytest.fixture(scope="session")
def trace(demo, demo_folder):
    return demo_folder / "trace.json"


@pytest.fixture(scope="session")
def assorted(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("assorted"), PROGRAM, "annotation")


@pytest.fixture(scope="session")
def passes(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("passes"), PASSES, "annotation,passes")


@pytest.fixture(scope="session")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (
        chromium := shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    ):
        pytest.skip("Chromium is not on PATH")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        sync_api.expect.set_options(timeout=20_000)
        yield browser
        browser.close()


@pytest.fixture
def log(tmp_path):
    """The file from which `report` was written."""
    return tmp_path / "log.jsonl"


@pytest.fixture
def report(browser, tmp_path, log):
    """Opens the report of events or of a folder.

    The test fails on any console message, dialog or request.
    """
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    html = tmp_path / "report.html"
    noise = []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda what: noise.append(str(what)))
    page.on(
        "request",
        lambda request: request.url.startswith(html.as_uri()) or noise.append(request.url),
    )

    def write_and_open(events, *options, at=""):
        done = cli(
            "report",
            events if isinstance(events, Path) else write_log(log, events),
            "-o",
            html,
            *options,
        )
        assert done.returncode == 0, done.stderr
        page.goto(html.as_uri() + at)
        page.wait_for_selector("main:not([hidden])")
        return page

    yield write_and_open
    page.close()
    assert noise == []
