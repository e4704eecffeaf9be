"""Runs programs on the pretend CUDA device. pretend_cuda/README.md says what is real about it."""

import importlib.metadata
import importlib.util
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, python

PROGRAMS = ROOT / "tests/pretend_cuda"


def on_pretend_cuda(folder, *args, **env):
    """As `support.python`, for a program whose first import is `pretend_cuda`.

    Each process costs several seconds, so give it several cases.
    """
    if reason := _why_unavailable():
        pytest.skip(f"the pretend CUDA device needs {reason}")
    # Its kernels are never compiled, so nothing may reach a cache that other programs read.
    cache = Path(folder, "inductor-cache")
    return python(folder, *args, PYTHONPATH=PROGRAMS, TORCHINDUCTOR_CACHE_DIR=cache, **env)


def _why_unavailable():
    if sys.platform != "linux" or not shutil.which("g++"):
        return "Linux and g++"
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    is_cpu_only = not (torch_folder / "lib/libtorch_cuda.so").exists()
    if not (is_cpu_only and importlib.metadata.version("torch").startswith("2.13.")):
        return "a CPU-only torch 2.13"
    if not (Path(sys.prefix, "triton").is_dir() or importlib.util.find_spec("triton")):
        return "Triton 3.7, which `make test` installs"
    return None
