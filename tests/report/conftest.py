import shutil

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


def recorded(folder, source, artifacts):
    """The events of a run. Its source is gone afterwards, as on another machine."""
    program = folder / "train.py"
    program.write_text(source)
    done = python(folder, program.name, GRAPHLOG=artifacts)
    assert done.returncode == 0, done.stderr
    program.unlink()
    return read_log(folder)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("demo"), (ROOT / "examples" / "demo.py").read_text(), "annotation,passes")


@pytest.fixture(scope="session")
def assorted(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("assorted"), PROGRAM, "annotation")


@pytest.fixture(scope="session")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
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
    """Writes and opens the report of some events. The test fails on any console message, dialog or request."""
    page = browser.new_page(viewport={"width": 1400, "height": 900})
    html = tmp_path / "report.html"
    noise = []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda what: noise.append(str(what)))
    page.on("request", lambda request: request.url.startswith(html.as_uri()) or noise.append(request.url))

    def write_and_open(events, *options, at=""):
        done = cli("report", write_log(log, events), "-o", html, *options)
        assert done.returncode == 0, done.stderr
        page.goto(html.as_uri() + at)
        page.wait_for_selector("main:not([hidden])")
        return page

    yield write_and_open
    page.close()
    assert noise == []
