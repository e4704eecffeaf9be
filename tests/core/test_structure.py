"""The import rules of docs/architecture.md, the public surface, and the package as it is installed."""

import ast
import subprocess
import sys
import zipfile

import pytest

import graphlog
from support import ROOT, python

# What each part must not import, at any depth of its code.
FORBIDDEN = {
    "graphlog/probes": ("graphlog.analysis", "graphlog.cli", "graphlog.report", "graphlog_exporters"),
    "graphlog/analysis": ("torch", "graphlog.probes", "graphlog.cli", "graphlog.report", "graphlog_exporters"),
    "graphlog/report": ("torch", "graphlog.probes", "graphlog.cli", "graphlog_exporters"),
    "graphlog/cli": ("torch",),
    "exporters": ("torch", "graphlog.probes", "graphlog.analysis", "graphlog.cli", "graphlog.report"),
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def offences(files, forbidden):
    assert files
    return [
        (f.name, name) for f in files for name in imports(f) if f"{name}.".startswith(tuple(f"{x}." for x in forbidden))
    ]


@pytest.mark.parametrize("part", FORBIDDEN)
def test_data_flows_one_way(part):
    assert offences(list((ROOT / part).rglob("*.py")), FORBIDDEN[part]) == []


def test_the_top_level_imports_no_torch_and_no_exporter():
    assert offences(list((ROOT / "graphlog").glob("*.py")), ("torch", "graphlog_exporters")) == []


def test_the_public_surface():
    public = """Exporter RunInfo __version__ capture disable enable get_artifact_logger register_artifact repair
    repairing watch_pass"""
    assert sorted(graphlog.__all__) == public.split()
    assert all(callable(getattr(graphlog, name)) for name in graphlog.__all__ if name != "__version__")


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    sources = [(ROOT, "graphlog"), (ROOT / "exporters", "graphlog_exporters")]
    files = {
        file.relative_to(base) for base, package in sources for file in (base / package).rglob("*") if file.is_file()
    }
    assert packed == {file.as_posix() for file in files if "__pycache__" not in file.parts}

    code = "import graphlog, torch; torch.fx.symbolic_trace(torch.nn.ReLU()); print(graphlog.__file__)"
    done = python(tmp_path, "-c", code, PYTHONPATH=tmp_path / "site", GRAPHLOG=1)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "events written" in done.stderr
