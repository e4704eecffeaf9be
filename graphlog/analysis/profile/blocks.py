"""Charges a graph that serves several blocks to the block that ran it, or else to all of them
together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphlog.analysis import wording
from graphlog.analysis.profile.shares import Call, Share
from graphlog.format.attributions import module_family


@dataclass
class Blocks:
    """The modules that can run the graphs of one compile."""

    traced_for: str  # its nodes have this block's paths; empty for the whole model
    others: list[str]
    _moved: dict[tuple[Call, str], Call] = field(default_factory=dict)

    @property
    def together(self) -> str:
        """Such as `layers.*`."""
        families = list(dict.fromkeys(map(module_family, [self.traced_for, *self.others])))
        return (
            families[0]
            if len(families) == 1
            else f"({wording.some(families, 3).replace('.', '/')})"
        )

    def named_by(self, marks: Sequence[str]) -> str | None:
        """The one block that is, or lies within, a module that the trace names around the call."""
        if not self.others:
            return self.traced_for
        for mark in reversed(marks):
            named = [
                block
                for block in (self.traced_for, *self.others)
                if f"{block}.".startswith(f"{mark}.")
            ]
            if len(named) == 1:
                return named[0]
        return None

    def as_run_by(self, block: str, call: Call) -> Call:
        if block == self.traced_for:
            return call
        if (call, block) not in self._moved:
            self._moved[call, block] = replace(
                call, shares=[self._move(share, block) for share in call.shares]
            )
        return self._moved[call, block]

    def _move(self, share: Share, block: str) -> Share:
        if share.owner is None:
            return share
        module = share.owner.get("module", "")
        if self.traced_for and not f"{module}.".startswith(f"{self.traced_for}."):
            return share
        path = f"{block}.{module.removeprefix(self.traced_for).lstrip('.')}".strip(".")
        return replace(share, owner=share.owner | {"module": path})
