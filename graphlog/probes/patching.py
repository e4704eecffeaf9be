"""The one mechanism that wraps parts of PyTorch, keeps our faults out of them, and undoes it all."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graphlog import hub, imports, loggers, signals
from graphlog.notices import describe
from graphlog.probes import managers

Hook = Callable[..., Any]
_eval_frame = torch._C._dynamo.eval_frame
_FAILED = object()


@dataclass(frozen=True)
class Patch:
    """Watches the function or method `path` of `module`.

    `before(*args, **kwargs)` returns a token; without it the token is the positional arguments. Then either
    `after(token, result)` or `failed(token, error)` runs, or else `finish(token, error or None)`. A token of
    None skips them.
    """

    module: str
    path: str
    before: Hook | None = None
    after: Hook | None = None
    failed: Hook | None = None
    finish: Hook | None = None
    # The one kind of hook that changes behaviour: `adjust(result, args)` returns what the caller gets.
    adjust: Hook | None = None
    # For a @contextmanager: `before` runs ahead of its entry and `finish` ahead of its exit. The function keeps
    # its identity, which Dynamo goes by, and references imported earlier are watched too.
    context: bool = False
    # Users also decorate functions with that manager. Those keep the original, and are not watched.
    decorator: bool = False
    # Other modules import this function by name, so their references are replaced as well.
    imported: bool = False
    # Some supported versions lack it, and its absence loses nothing.
    optional: bool = False

    @property
    def name(self) -> str:
        return f"{self.module}.{self.path}"


def hide_from_dynamo(function: Hook, *, callees_too: bool = True) -> None:
    """Our code can run in a compiled region's eager parts, where Dynamo would compile it and shift compile ids."""
    actions = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT)
    if code := getattr(function, "__code__", None):
        _eval_frame.set_code_exec_strategy(code, strategy)


def shielded(where: str, hook: Hook, *args: Any) -> Any:
    try:
        return hook(*args)
    except BaseException as error:
        return _fault(where, error)


def _fault(where: str, error: BaseException) -> object:
    """Reports `error`, and swallows it unless it is meant for the job."""
    is_the_jobs = not isinstance(error, Exception) or signals.interrupted(error)
    what = "was interrupted, so events may be" if is_the_jobs else "failed, so events are"
    with signals.suppress(Exception):
        hub.report_fault(where, f"the probe on {where} {what} missing: {describe(error)}")
    if is_the_jobs:
        raise error
    return _FAILED


hide_from_dynamo(shielded)
hide_from_dynamo(_fault)
hide_from_dynamo(managers.Unfinished.__setattr__)
hide_from_dynamo(loggers._deliver)


def catch_up() -> None:
    if missed := imports.catch_up():
        hub.report_fault("imports", f"another import hook loaded {missed[0]} unnoticed, so events may be missing")


class _Site:
    """One patch in place. If someone has wrapped our wrapper, undoing leaves theirs and makes ours inert."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.active = True
        *parents, self._attribute = patch.path.split(".")
        self._holder: Any = functools.reduce(getattr, parents, sys.modules[patch.module])
        if patch.context:
            self._holder = managers.cell_of(getattr(self._holder, self._attribute))
            self._attribute = "cell_contents"
        function = getattr(self._holder, self._attribute)
        self._inherited = not patch.context and self._attribute not in vars(self._holder)
        self._original = function if patch.context else inspect.getattr_static(self._holder, self._attribute)
        wrapper = self._wrap_context(function) if patch.context else self._wrap_call(function)
        if patch.decorator:
            hide_from_dynamo(wrapper, callees_too=False)
            wrapper = managers.never_kept(wrapper)
        hide_from_dynamo(functools.update_wrapper(wrapper, function), callees_too=False)
        # What a class holds gets `self` only if it is a descriptor, which someone's mock, for one, is not.
        binds = hasattr(type(self._original), "__get__") and not isinstance(self._original, staticmethod)
        self._wrapper = staticmethod(wrapper) if isinstance(self._holder, type) and not binds else wrapper

    def place(self) -> None:
        setattr(self._holder, self._attribute, self._wrapper)
        self._rebind(self._original, self._wrapper)

    def undo(self) -> None:
        self.active = False
        holder, attribute = self._holder, self._attribute
        if (holder.cell_contents if self.patch.context else vars(holder).get(attribute)) is self._wrapper:
            if self._inherited:
                delattr(holder, attribute)
            else:
                setattr(holder, attribute, self._original)
        self._rebind(self._wrapper, self._original)

    def _rebind(self, old: object, new: object) -> None:
        if self.patch.imported:
            for module in list(sys.modules.values()):
                if type(module) is type(sys) and vars(module).get(self._attribute) is old:
                    setattr(module, self._attribute, new)

    def _wrap_call(self, original: Hook) -> Hook:
        patch, where = self.patch, self.patch.name
        before, after, finish, adjust = patch.before, patch.after, patch.finish, patch.adjust
        failed = patch.failed or finish

        def short_wrapper(*args: Any, **kwargs: Any) -> Any:  # for the sites that every traced op passes
            result = original(*args, **kwargs)
            try:
                if self.active and after:
                    after(args, result)
            except BaseException as error:
                _fault(where, error)
            return result

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            token: Any = args if self.active else None
            if before and token is not None:
                try:
                    token = before(*args, **kwargs)
                except BaseException as error:
                    token = None
                    _fault(where, error)
            if token is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                if failed:
                    shielded(where, failed, token, error)
                raise
            try:
                if after:
                    after(token, result)
                elif finish:
                    finish(token, None)
                elif adjust:
                    return adjust(result, token)
            except BaseException as error:
                _fault(where, error)
            return result

        return short_wrapper if after and not (before or failed) else wrapper

    def _wrap_context(self, original: Hook) -> Hook:
        before, finish, where = self.patch.before, self.patch.finish, self.patch.name
        assert before and finish

        def wrapper(*args: Any, **kwargs: Any) -> Iterator[Any]:
            steps = original(*args, **kwargs)
            try:
                token = before(*args, **kwargs) if self.active else None
            except BaseException as error:
                token = None
                _fault(where, error)
            try:
                try:
                    yield next(steps)
                finally:
                    try:
                        if token is not None:
                            finish(token, None)
                    except BaseException as error:
                        _fault(where, error)
            except BaseException as error:
                with contextlib.suppress(StopIteration):
                    steps.throw(error)
            else:
                next(steps, None)

        return wrapper


class PatchSet:
    """Patches that go on and come off together. One whose module is not loaded yet waits for it."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self.patches = patches
        self.problems: dict[str, str] = {}
        self.applied = False
        self._sites: list[_Site] = []
        self._waiting: list[tuple[str, Callable[[], None]]] = []
        for patch in patches:
            for hook in filter(None, (patch.before, patch.after, patch.failed, patch.finish, patch.adjust)):
                hide_from_dynamo(hook)

    def apply(self) -> None:
        if self.applied:
            return
        self.applied = True
        for patch in self.patches:
            if patch.module in sys.modules:
                self._place(patch)
            else:
                self._waiting.append((patch.module, functools.partial(self._place, patch)))
                imports.when_imported(*self._waiting[-1])

    def _place(self, patch: Patch) -> None:
        try:
            self._sites.append(site := _Site(patch))  # first, so that it is undone even if Ctrl-C comes in between
            site.place()
        except Exception as error:
            signals.pass_on(error)
            if not (patch.optional and isinstance(error, AttributeError)):
                self.problems[patch.name] = describe(error)
                message = f"cannot attach to {patch.name}, so events are missing: {describe(error)}"
                hub.report_fault(patch.name, message)

    def undo(self) -> None:
        self.applied = False
        while self._waiting:
            imports.cancel(*self._waiting.pop())
        while self._sites:
            self._sites[-1].undo()
            self._sites.pop()
