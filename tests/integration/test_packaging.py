"""The package as it is installed."""

import subprocess
import sys
import zipfile

import pytest

from support import ROOT, python


@pytest.mark.slow
def test_the_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
    sources = [(ROOT, "graphlog"), (ROOT / "exporters", "graphlog_exporters")]
    files = {
        file.relative_to(base)
        for base, package in sources
        for file in (base / package).rglob("*")
        if file.is_file()
    }
    assert packed == {file.as_posix() for file in files if "__pycache__" not in file.parts}

    code = (
        "import graphlog, torch; torch.fx.symbolic_trace(torch.nn.ReLU()); print(graphlog.__file__)"
    )
    done = python(tmp_path, "-c", code, PYTHONPATH=tmp_path / "site", GRAPHLOG=1)
    assert done.stdout.startswith(str(tmp_path / "site"))
    assert "events written" in done.stderr
