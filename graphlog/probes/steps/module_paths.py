"""The path of each module that a program calls, as `named_modules` of its model gives it."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

from graphlog.probes.tracing import module_names
from graphlog.probes.tracing.frames import callers


class ModulePaths:
    """It keeps no module alive."""

    def __init__(self) -> None:
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._names: Counter[str] = Counter()

    def of(self, module: Any, caller: str | None = None) -> str:
        """`caller` is the path of the module that is calling it, if there is one."""
        if (path := self._known(module)) is not None:
            return path
        if caller is not None and not [*module.parameters(), *module.children()]:
            return caller  # such as an activation that `forward` makes on the spot
        model = _model_around(module)
        self._add(model, module_names.variable_name(model) or self._name_of(model))
        return self._known(module) or ""

    def modules(self) -> Iterator[tuple[str, Any]]:
        for reference, path in list(self._paths.values()):
            if (module := reference()) is not None:
                yield path, module

    def _known(self, module: Any) -> str | None:
        known = self._paths.get(id(module))
        return known[1] if known and known[0]() is module else None

    def _name_of(self, model: Any) -> str:
        """The first model's paths have no prefix. Any other model is called by its class."""
        has_children = bool(module_names.children(module_names.unwrapped(model)))
        if has_children and all(path for path, _ in self.modules()):
            return ""
        name = type(module_names.unwrapped(model)).__name__
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name}_{self._names[name] - 1}"

    def _add(self, module: Any, path: str) -> None:
        self._paths[id(module)] = weakref.ref(module), path
        is_wrapper = module_names.unwrapped(module) is not module
        for name, child in module_names.children(module).items():
            if child is not None and self._known(child) is None:
                self._add(child, path if is_wrapper else f"{path}.{name}".lstrip("."))


def _model_around(module: Any) -> Any:
    """A method such as `generate` or `training_step` calls parts of a model, and not the model."""
    model = module
    for frame in callers():
        if frame.f_code.co_varnames[:1] == ("self",):
            owner: Any = frame.f_locals.get("self")
            if module_names.is_module(owner) and any(m is model for m in owner.modules()):
                model = owner
    return model
