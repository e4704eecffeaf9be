"""Names the function that Dynamo compiles.

A decorator's wrapper is named after the function that it wraps.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from graphlog.format.events import Event
from graphlog.format.sanitize import sanitize_text
from graphlog.probes.torch_api import TORCH_DIR
from graphlog.probes.tracing.module_names import attributes, is_module

_MAX_DECORATORS = 50
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)(?:_at_\d+)+")
# Its frame stands in for a module or function of PyTorch.
_INLINE_WRAPPER = TORCH_DIR + "_dynamo/external_utils.py"


class CompiledFrame:
    def __init__(
        self, code: CodeType, frame_globals: dict[str, Any], frame_locals: Any, closure: Any
    ) -> None:
        self._code, self._globals, self._locals, self._closure = (
            code,
            frame_globals,
            frame_locals,
            closure or (),
        )

    def module(self) -> Any:
        """The nn.Module whose method this is, or None."""
        code = self._code
        if code.co_filename == _INLINE_WRAPPER:
            wrapped = self._locals.get("fn")
            wrapped = wrapped.__self__ if type(wrapped) is MethodType else wrapped
            return wrapped if is_module(wrapped) else None
        first = self._locals.get(code.co_varnames[0]) if code.co_argcount else None
        if not code.co_argcount and code.co_flags & inspect.CO_VARARGS:
            arguments = self._locals.get(code.co_varnames[code.co_kwonlyargcount])
            first = arguments[0] if type(arguments) is tuple and arguments else None
        return first if is_module(first) and self._method_of(first) else None

    def fields(self, module: Any) -> Event:
        """`module` is the innermost one that is being called, or None."""
        code = self._code
        name, python_module = (
            getattr(code, "co_qualname", code.co_name),
            self._globals.get("__name__"),
        )
        if module is not None and (method := self._method_of(module)):
            holder, attribute, function = method
            # Before Python 3.11, code has no qualified name.
            if function.__code__ is not code or "." not in name:
                kind = holder if function.__code__ is code else type(module)
                name, python_module, code = (
                    f"{kind.__qualname__}.{attribute}",
                    kind.__module__,
                    function.__code__,
                )
        elif module is not None and self._resumes_a_decorator_of(module):
            name, python_module = (
                f"{type(module).__qualname__}.{code.co_name}",
                type(module).__module__,
            )
        elif wrapped := self._decorated_function():
            name, python_module, code = wrapped.__qualname__, wrapped.__module__, wrapped.__code__
        fields: Event = {"function": sanitize_text(name)}
        if isinstance(python_module, str):
            fields["function_module"] = sanitize_text(python_module)
        return fields | {"file": sanitize_text(code.co_filename), "line": code.co_firstlineno}

    def _is_among(self, functions: list[FunctionType]) -> bool:
        """One decorator gives all its wrappers the same code, so only their closures tell them
        apart.
        """
        cells = [id(cell) for cell in self._closure]
        return any(
            f.__code__ is self._code and [id(c) for c in f.__closure__ or ()] == cells
            for f in functions
        )

    def _method_of(self, module: Any) -> tuple[type, str, FunctionType] | None:
        """The class and the name of the method that this frame runs, and that method without its
        decorators.
        """
        stands_in = self._code.co_filename == _INLINE_WRAPPER
        for holder, name, functions in _methods(module):
            if name == "forward" if stands_in else self._is_among(functions):
                return holder, name, functions[-1]
        return None

    def _resumes_a_decorator_of(self, module: Any) -> bool:
        if not (resumed := _RESUMED.fullmatch(self._code.co_name)):
            return False
        wrappers = [
            f.__code__
            for _, name, functions in _methods(module)
            if name == "forward"
            for f in functions[:-1]
        ]
        return any(
            (code.co_filename, code.co_name) == (self._code.co_filename, resumed[1])
            for code in wrappers
        )

    def _decorated_function(self) -> FunctionType | None:
        """A function in the closure whose own name now leads to this frame."""
        for name in self._code.co_freevars:
            if functions := _layers(self._locals.get(name)):
                public = functions[-1].__globals__.get(functions[-1].__name__)
                if self._code.co_filename == _INLINE_WRAPPER or self._is_among(_layers(public)):
                    return functions[-1]
        return None


def _methods(module: Any) -> Iterator[tuple[type, str, list[FunctionType]]]:
    # Libraries replace it on the instance.
    if functions := _layers(attributes(module).get("forward")):
        yield type(module), "forward", functions
    for holder in type(module).__mro__:
        for name, value in vars(holder).items():
            if type(value) is FunctionType:
                yield holder, name, _layers(value)


def _layers(value: object) -> list[FunctionType]:
    """A function's decorators from the outside in, and then the function itself."""
    found = []
    for _ in range(_MAX_DECORATORS):
        if type(value) is FunctionType:
            found.append(value)
            value = value.__dict__.get("__wrapped__")
        elif type(value) is MethodType:
            value = value.__func__
        elif type(value) is functools.partial:
            value = value.func
        else:
            break
    return found
