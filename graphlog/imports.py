"""Importing without side effects: waiting for a module, and loading one unnoticed."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[], None]]] = {}
_finding: set[str] = set()  # another hook may ask all the finders, and so come back to ours


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if name not in _waiting or name in _finding or _FINDER not in finders:
            return None
        later = [finder for finder in finders[finders.index(_FINDER) + 1 :] if hasattr(finder, "find_spec")]
        _finding.add(name)
        try:
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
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
        for callback in list(_waiting.get(name, ())):
            cancel(name, callback)
            callback()


_FINDER = _Finder()


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """For importing libraries: some draw a number as they load, as `rich` does under structlog."""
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
        sys.meta_path = [_FINDER, *sys.meta_path]  # a new list: an import under way may be looping over the old


def cancel(name: str, callback: Callable[[], None]) -> None:
    with contextlib.suppress(KeyError, ValueError):
        _waiting[name].remove(callback)
        if not _waiting[name]:
            del _waiting[name]
    if not _waiting and _FINDER in sys.meta_path:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _FINDER]
