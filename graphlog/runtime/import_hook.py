"""Waits for a module to be imported, so that we need not import it ourselves."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from graphlog.runtime import signals

_waiting: dict[str, list[Callable[[], None]]] = {}
_finding: set[str] = set()  # another hook may ask all the finders, and so come back to ours


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = sys.meta_path
        if name not in _waiting or name in _finding or _FINDER not in finders:
            return None
        later = [
            finder
            for finder in finders[finders.index(_FINDER) + 1 :]
            if hasattr(finder, "find_spec")
        ]
        _finding.add(name)
        try:
            spec = next(
                filter(None, (finder.find_spec(name, path, target) for finder in later)), None
            )
        finally:
            _finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for the real loader until the module starts to run."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        name = module.__name__
        self._loader.exec_module(module)
        _call_back(name)


def _call_back(name: str) -> None:
    for callback in list(_waiting.get(name, ())):
        cancel(name, callback)
        callback()


_FINDER = _Finder()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Some libraries draw a random number while they are imported, as `rich` does when structlog
    loads it.
    """
    state = random.getstate()
    try:
        yield
    finally:
        if random.getstate() != state:
            random.setstate(state)


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Calls at once if the module is there already. The callback must not raise."""
    if name in sys.modules:
        return callback()
    if callback not in _waiting.setdefault(name, []):
        _waiting[name].append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(_position(), _FINDER)


def _position() -> int:
    """Just ahead of the finder that finds torch.

    People put their own hooks at either end, and pop them again.
    """
    inside = getattr(sys.modules.get("torch"), "__path__", None)
    for position, finder in enumerate(sys.meta_path):
        with signals.suppress(Exception):
            if finder.find_spec("torch", None) or (inside and finder.find_spec("torch.fx", inside)):
                return position
    return 0


def call_back_for_missed_imports() -> list[str]:
    """Calls back for the modules that a finder ahead of ours has loaded, and returns
    their names.
    """
    missed = [name for name in list(_waiting) if name in sys.modules and not is_loading(name)]
    for name in missed:
        _call_back(name)
    return missed


def is_loading(name: str) -> bool:
    return getattr(getattr(sys.modules[name], "__spec__", None), "_initializing", False)


def cancel(name: str, callback: Callable[[], None]) -> None:
    with contextlib.suppress(KeyError, ValueError):
        _waiting[name].remove(callback)
        if not _waiting[name]:
            del _waiting[name]


def withdraw() -> None:
    """Removes our finder, unless another thread is alive.

    Its import could then skip the finder after ours.
    """
    if not _waiting and _FINDER in sys.meta_path and len(sys._current_frames()) == 1:
        sys.meta_path.remove(_FINDER)
