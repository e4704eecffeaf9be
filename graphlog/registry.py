"""The artifacts that exist. A recording's settings decide which of them are on."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

TORCH_PREFIX = "torch:"
_NAME = re.compile(r"[a-z_][a-z0-9_.-]{0,63}")
_WORDS = frozenset({"all", "help", "run", "repair", "on", "off", "true", "false", "yes", "no"})


@dataclass(frozen=True)
class Artifact:
    name: str
    description: str
    off_by_default: bool = False
    needs: tuple[str, ...] = ()


BUILT_IN = (
    Artifact(
        "annotation",
        "Every seq_nr assignment, metadata copy and skip, with each backward node's true owner",
    ),
    Artifact(
        "grad_fn",
        "Each entry to and exit from an autograd node while tracing",
        True,
        needs=("annotation",),
    ),
    Artifact(
        "passes",
        "What each pass does to nodes and their metadata, down to kernels",
        True,
        needs=("annotation",),
    ),
)
artifacts: dict[str, Artifact] = {artifact.name: artifact for artifact in BUILT_IN}


def add(name: str, description: str, off_by_default: bool) -> None:
    name = name.lower()
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"artifact name {name!r} must be up to 64 letters, digits, '_', '.' or '-', a "
            "letter first"
        )
    if name in _WORDS or any(name == artifact.name for artifact in BUILT_IN):
        raise ValueError(f"artifact name {name!r} is taken by graphlog")
    artifacts[name] = Artifact(name, description, off_by_default)


def select(words: Iterable[str]) -> frozenset[str]:
    """The artifacts that the words of `GRAPHLOG` turn on, given those registered so far."""
    words = [word for word in words if word != "help"]
    left_out = {word[1:] for word in words if word.startswith("-")}
    chosen: set[str] = set()
    for word in [word for word in words if not word.startswith("-")] or (["1"] if left_out else []):
        if word in ("1", "all"):
            chosen.update(a.name for a in artifacts.values() if not a.off_by_default)
        if word == "all":
            chosen.update(a.name for a in BUILT_IN)
        if word in artifacts or word.startswith(TORCH_PREFIX):
            chosen.add(word)
    chosen -= left_out
    chosen.update(
        need for name in list(chosen) if name in artifacts for need in artifacts[name].needs
    )
    return frozenset(chosen - left_out)


def unknown(words: Iterable[str]) -> list[str]:
    names = (word.removeprefix("-") for word in words)
    return [
        n
        for n in names
        if n not in artifacts and n not in ("1", "all", "help") and not n.startswith(TORCH_PREFIX)
    ]


def help_text() -> str:
    rows = [
        (a.name, a.description + (" (off by default)" if a.off_by_default else ""))
        for a in artifacts.values()
    ]
    rows += [
        ("torch:NAME", "One of PyTorch's own artifacts, such as torch:graph_breaks"),
        ("1", "Every artifact that is not off by default"),
        ("all", "Those, and every built-in one"),
        ("-NAME", "Leaves one out"),
    ]
    width = max(len(name) for name, _ in rows)
    return "GRAPHLOG takes these, separated by commas:\n" + "".join(
        f"  {n:{width}}  {text}\n" for n, text in rows
    )
