"""GRAPHLOG_FRESH: PyTorch's compile caches are neither read nor written, so they stay as
they are.
"""

from __future__ import annotations

import functools
import sys

from graphlog.probes import torch_api
from graphlog.probes.patching.guard import call_guarded
from graphlog.runtime import import_hook


class _CacheSwitch:
    """Forces one of PyTorch's config options off, on all threads, as its environment variable
    would.
    """

    def __init__(self, module: str, option: str) -> None:
        self._module, self._option = module, option
        self._was_forced_to: list[object] = []  # holds one value while the option is forced off
        self._when_imported = functools.partial(call_guarded, f"{module}.{option}", self._force_off)

    def _force_off(self) -> None:
        if not self._was_forced_to:
            self._was_forced_to.append(
                torch_api.force_config(sys.modules[self._module], self._option, False)
            )

    def bypass(self, wanted: bool) -> None:
        if wanted:
            return import_hook.when_imported(self._module, self._when_imported)
        import_hook.cancel(self._module, self._when_imported)
        if self._was_forced_to:
            torch_api.force_config(
                sys.modules[self._module], self._option, self._was_forced_to.pop()
            )


_SWITCHES = [_CacheSwitch(module, option) for module, option in torch_api.CACHE_OPTIONS]


def bypass_caches(wanted: bool) -> None:
    for switch in _SWITCHES:
        switch.bypass(wanted)
