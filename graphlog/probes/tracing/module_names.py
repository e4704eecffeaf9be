"""Finds the path that a module has in the user's model.

Dynamo records how the frame that it compiles reaches a module, such as `L['self'].mlp`. That is the
path in the model only if the frame is the model's own forward. Here the model is the outermost
module that is being called. Modules are read only through their `__dict__`, so none of the user's
code runs.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from graphlog.format.events import Event, Place
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.tracing import places
from graphlog.probes.tracing.frames import callers

_MAX_LISTED = 1000
_CALL_FRAME = torch.nn.Module._wrapped_call_impl.__code__
_COMPILE_WRAPPER = "_orig_mod"
# The wrappers that PyTorch puts around a whole model, each with the name under which it holds the
# model.
_WRAPPERS = {
    "OptimizedModule": _COMPILE_WRAPPER,
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
# By id, each model that a compiled function reached through a variable, with that name and that
# function. After a graph break the model's forward is compiled by itself, and its paths must still
# begin with the
# same name.
_variables: dict[int, tuple[weakref.ref[Any], str, tuple[str, str]]] = {}


def is_module(value: object) -> bool:
    return issubclass(type(value), torch.nn.Module)


def attributes(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


def children(module: object) -> dict[str, Any]:
    return attributes(module).get("_modules") or {}


def unwrapped(module: Any) -> Any:
    while (inner := children(module).get(_WRAPPERS.get(type(module).__name__, ""))) is not None:
        module = inner
    return module


def modules_being_called() -> list[Any]:
    """The outermost comes first."""
    return [
        unwrapped(frame.f_locals["self"]) for frame in callers() if frame.f_code is _CALL_FRAME
    ][::-1]


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _shapes(module: object, depth: int = 4) -> Iterator[tuple[str, object]]:
    """Tells apart modules of one class whose parameters differ.

    A tensor subclass may run code, so it is not asked.
    """
    for name, parameter in (attributes(module).get("_parameters") or {}).items():
        yield name, parameter.shape if type(parameter) is torch.nn.Parameter else type(parameter)
    for name, child in children(module).items():
        yield (
            name,
            (type(child), [*_shapes(child, depth - 1)] if depth and child is not None else None),
        )


class ModuleNames:
    """The paths of the modules that one compile can reach.

    It holds them, so it must end with the compile.
    """

    def __init__(self, code: CodeType, called: list[Any]) -> None:
        self._function = (code.co_filename, code.co_name)
        self._called = called
        # By id; a module that is registered twice has its first path.
        self._paths: dict[int, tuple[Any, str]] = {}
        self._compiled_alone: set[int] = set()
        self._other_paths: dict[int, list[str]] = {}
        for module in called:
            if id(module) not in self._paths:
                self._add(module, variable_name(module))

    def _add(self, module: Any, path: str) -> None:
        self._paths[id(module)] = module, path
        if attributes(module).get("_compiled_call_impl") is not None:
            self._compiled_alone.add(id(module))
        for name, child in children(module).items():
            if name == _COMPILE_WRAPPER:
                self._compiled_alone.add(id(child))
            child_path = path if name == _COMPILE_WRAPPER else _join(path, name)
            if child is not None and id(child) not in self._paths:
                self._add(child, child_path)
            elif child is not None and child_path != self._paths[id(child)][1]:
                self._other_paths.setdefault(id(child), []).append(child_path)

    def aliases(self) -> Event:
        """For `compile.finished`. Dynamo records one path for a module, however it was reached."""
        groups = [[self._paths[key][1], *others] for key, others in self._other_paths.items()]
        groups = [list(map(sanitize_text, group[:_MAX_LISTED])) for group in groups if group[0]]
        return {"module_aliases": groups[:_MAX_LISTED]} if groups else {}

    def called_by_name(self, translator: Any, module_stack: Any) -> Place:
        """The module whose `forward` Dynamo is inlining, if the call went around `__call__`."""
        while translator.parent is not None and translator.f_code.co_name != "forward":
            translator = translator.parent
        if translator.parent is None:
            return {}
        # Asking a lazy variable for an attribute would add guards.
        variable = getattr(translator.symbolic_locals.get("self"), "__dict__", {})
        if "_cache" in variable:
            variable = getattr(variable["_cache"].vt, "__dict__", {})
        module = variable.get("value")
        if (key := str(id(module))) in module_stack or id(module) not in self._paths:
            return {}
        is_called_again = any(each.startswith(f"{key}@") for each in module_stack)
        if is_called_again or (self._called and module is self._called[-1]):
            return {}
        path = sanitize_text(self._paths[id(module)][1])
        return {"module": path, "module_class": type(module).__name__} if path else {}

    def note_call(self, key: str, recorded: str, module: Any, has_caller: bool) -> None:
        """Dynamo is about to put `module` into `nn_module_stack` under `key`, with the path
        `recorded`.
        """
        reached_by = places.module_path(recorded)
        if id(module) not in self._paths:
            if has_caller and _is_used_as_a_function(module, recorded):
                return places.set_path_in_model(key, reached_by, None)
            self._add(module, reached_by)
            _remember_variable(unwrapped(module), reached_by, self._function)
        path = self._paths[id(module)][1]
        # It may be registered under two names.
        if self._called and _follow(self._called[-1], reached_by) is module:
            path = _join(self._paths[id(self._called[-1])][1], reached_by)
        places.set_path_in_model(key, reached_by, sanitize_text(path))

    def fields(self) -> Event:
        """For `compile.started`: the module in which the frame runs, unless that is the whole
        model.
        """
        if not self._called or not (path := self._paths[id(self._called[-1])][1]):
            return {}
        module = self._called[-1]
        fields: Event = {"compiled_module": sanitize_text(path)}
        with torch._C.DisableTorchFunction():  # or a mode of the user's would see us ask for shapes
            others = [sanitize_text(other) for other in self._paths_of_like(module)]
        if others:
            fields["reusable_by"] = others[:_MAX_LISTED]
        return fields

    def _paths_of_like(self, module: Any) -> Iterator[str]:
        """Dynamo keeps compiled code with the function, and its guards test a module's class and
        not its identity.
        """
        shapes = list(_shapes(module))
        block = next(
            (each for each in self._called[::-1] if id(each) in self._compiled_alone), None
        )
        blocks = (
            tuple(f"{self._paths[each][1]}." for each in self._compiled_alone)
            if block is not None
            else ""
        )
        for other, path in self._paths.values():
            is_like = (
                type(other) is type(module)
                and other is not module
                and list(_shapes(other)) == shapes
            )
            if is_like and f"{path}.".startswith(blocks):
                yield path


def _is_used_as_a_function(module: Any, recorded: str) -> bool:
    """A global or a closure's module without parameters or children.

    Transformers wraps some functions in one.
    """
    return (recorded.startswith("G[") or ".__closure__" in recorded) and not (
        children(module) or attributes(module).get("_parameters")
    )


def _follow(module: Any, path: str) -> Any:
    for name in path.split("."):
        if (module := children(module).get(name)) is None:
            return None
    return module


def _remember_variable(model: Any, name: str, function: tuple[str, str]) -> None:
    key = id(model)
    _variables[key] = weakref.ref(model, lambda _: _variables.pop(key, None)), name, function


def variable_name(model: Any) -> str:
    """What the compiled function that is calling `model` named it, if there is such a function."""
    if not (known := _variables.get(id(model))):
        return ""
    is_calling = any(
        (frame.f_code.co_filename, frame.f_code.co_name) == known[2] for frame in callers()
    )
    return known[1] if is_calling else ""
