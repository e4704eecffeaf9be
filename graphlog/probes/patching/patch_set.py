"""Groups of patches that are applied and undone together."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence

from graphlog.probes.patching.guard import hide_from_dynamo
from graphlog.probes.patching.patch import AppliedPatch, Patch
from graphlog.recording import dispatcher
from graphlog.runtime import import_hook, signals
from graphlog.runtime.stderr import describe
from graphlog.settings import is_debugging


class PatchSet:
    """A patch whose module is not imported yet waits for that import.

    Patches are undone in reverse order.
    """

    def __init__(self, patches: Sequence[Patch]) -> None:
        self.patches = patches
        self.problems: dict[str, str] = {}  # why a patch could not be applied, by its name
        self.is_applied = False
        self._applied: list[AppliedPatch] = []
        self._waiting: list[tuple[str, Callable[[], None]]] = []
        for patch in patches:
            for hook in filter(
                None, (patch.before, patch.after, patch.failed, patch.finish, patch.adjust)
            ):
                hide_from_dynamo(hook)

    def apply(self) -> None:
        if self.is_applied:
            return
        self.is_applied = True
        self.problems.clear()
        for patch in self.patches:
            if patch.module in sys.modules:
                self._install(patch)
            else:
                self._waiting.append((patch.module, functools.partial(self._install, patch)))
                import_hook.when_imported(*self._waiting[-1])

    def _install(self, patch: Patch) -> None:
        try:
            # first, so that it is undone even after Ctrl-C.
            self._applied.append(applied := AppliedPatch(patch))
            applied.install()
        except Exception as error:
            signals.reraise_if_interrupt(error)
            self.problems[patch.name] = describe(error)
            message = f"cannot attach to {patch.name}, so events are missing: {describe(error)}"
            dispatcher.report_fault(patch.name, message)
            if is_debugging():
                raise

    def undo(self) -> None:
        self.is_applied = False
        while self._waiting:
            import_hook.cancel(*self._waiting.pop())
        while self._applied:
            self._applied[-1].undo()
            self._applied.pop()

    def set_applied(self, wanted: bool) -> None:
        if wanted:
            self.apply()
        else:
            self.undo()


class ScopedPatches(PatchSet):
    """Patches that are in place only while a trace or compile runs, so that a training step runs
    none of our code.
    """

    def __init__(self, *patches: Patch) -> None:
        super().__init__(patches)
        self._users: set[object] = set()
        self._lock = threading.RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def enter(self, user: object) -> None:
        with self._lock:
            self._users.add(user)
            self.apply()

    def leave(self, user: object) -> None:
        with self._lock:
            if self._users == {user}:
                self.undo()
            self._users.discard(user)


def attach_to_unnoticed_imports() -> None:
    """Applies the patches that still wait for a module which another import hook has loaded, and
    says so.
    """
    if missed := import_hook.call_back_for_missed_imports():
        message = f"another import hook loaded {missed[0]} unnoticed, so events may be missing"
        dispatcher.report_fault("imports", message)
