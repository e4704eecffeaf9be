"""A patch names a function of PyTorch and our hooks around it.

The wrapper always calls the original.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graphlog.probes.patching import context_managers
from graphlog.probes.patching.guard import Hook, call_guarded, handle_fault, hide_from_dynamo


@dataclass(frozen=True)
class Patch:
    """Watches the function or method `path` of `module`.

    `before(*args, **kwargs)` returns a token for the other hooks, or None to skip them. Without
    `before`, the token is the tuple of positional arguments. When the call ends, `after(token,
    result)` or `failed(token, error)` runs. `finish(token, error or None)` can stand for both.
    """

    module: str
    path: str
    before: Hook | None = None
    after: Hook | None = None
    failed: Hook | None = None
    finish: Hook | None = None
    # The one kind of hook that changes behaviour: `adjust(result, args)` returns what the caller
    # gets.
    adjust: Hook | None = None
    # The function is a @contextmanager. `before` then runs before it is entered, and `finish`
    # before it is left.
    context: bool = False
    # Users also decorate functions with that context manager. Those uses keep the original, and are
    # not watched.
    decorator: bool = False
    # Other modules import the function by name, so their references are replaced as well.
    imported: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"


# Wrappers that were undone while another wrapper was around them, each with the function that it
# had wrapped.
_undone: dict[object, object] = {}


class AppliedPatch:
    """One patch in place.

    If someone has wrapped our wrapper, `undo` leaves theirs and makes ours do nothing.
    """

    def __init__(self, patch: Patch) -> None:
        self._patch = patch
        self._active = True
        *parents, self._attribute = patch.path.split(".")
        self._holder: Any = functools.reduce(getattr, parents, sys.modules[patch.module])
        if patch.context:
            self._holder = context_managers.cell_of(getattr(self._holder, self._attribute))
            self._attribute = "cell_contents"
        function = getattr(self._holder, self._attribute)
        self._is_inherited = not patch.context and self._attribute not in vars(self._holder)
        self._original = (
            function if patch.context else inspect.getattr_static(self._holder, self._attribute)
        )
        wrapper = self._wrap_generator(function) if patch.context else self._wrap_function(function)
        if patch.decorator:
            hide_from_dynamo(wrapper, callees_too=False)
            wrapper = context_managers.except_as_decorator(wrapper)
        hide_from_dynamo(functools.update_wrapper(wrapper, function), callees_too=False)
        # A class attribute is passed `self` only if it is a descriptor. Someone's mock, for
        # example, is not.
        takes_self = hasattr(type(self._original), "__get__") and not isinstance(
            self._original, staticmethod
        )
        self._wrapper = (
            staticmethod(wrapper) if isinstance(self._holder, type) and not takes_self else wrapper
        )

    def install(self) -> None:
        setattr(self._holder, self._attribute, self._wrapper)
        self._replace_imported(self._original, self._wrapper)

    def undo(self) -> None:
        self._active = False
        holder, attribute = self._holder, self._attribute
        if (
            holder.cell_contents if self._patch.context else vars(holder).get(attribute)
        ) is not self._wrapper:
            _undone[self._wrapper] = self._original
        elif self._is_inherited:
            delattr(holder, attribute)
        else:
            original = self._original
            while original in _undone:
                original = _undone.pop(original)
            setattr(holder, attribute, original)
        self._replace_imported(self._wrapper, self._original)

    def _replace_imported(self, old: object, new: object) -> None:
        for module in list(sys.modules.values()) if self._patch.imported else ():
            if type(module) is type(sys) and vars(module).get(self._attribute) is old:
                setattr(module, self._attribute, new)

    def _wrap_function(self, original: Hook) -> Hook:
        patch, where = self._patch, self._patch.name
        before, after, finish, adjust = patch.before, patch.after, patch.finish, patch.adjust
        failed = patch.failed or finish

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            token: Any = args if self._active else None
            if before and token is not None:
                try:
                    token = before(*args, **kwargs)
                except BaseException as error:
                    token = None
                    handle_fault(where, error)
            if token is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if failed:
                    call_guarded(where, failed, token, error)
                raise
            try:
                if after:
                    after(token, result)
                elif finish:
                    finish(token, None)
                elif adjust:
                    return adjust(result, token)
            except BaseException as error:
                handle_fault(where, error)
            return result

        return wrapper

    def _wrap_generator(self, original: Hook) -> Hook:
        before, finish, where = self._patch.before, self._patch.finish, self._patch.name
        assert before and finish

        def wrapper(*args: Any, **kwargs: Any) -> Iterator[Any]:
            steps = original(*args, **kwargs)
            try:
                token = before(*args, **kwargs) if self._active else None
            except BaseException as error:
                token = None
                handle_fault(where, error)
            try:
                try:
                    yield next(steps)
                finally:
                    try:
                        if token is not None:
                            finish(token, None)
                    except BaseException as error:
                        handle_fault(where, error)
            except BaseException as error:
                with contextlib.suppress(StopIteration):
                    steps.throw(error)
            else:
                next(steps, None)

        return wrapper
