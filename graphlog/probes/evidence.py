"""The records that say which forward code a node belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphlog.events import Event, Place
from graphlog.labels import users_labels
from graphlog.probes.places import NO_LINE, attribution, line_of
from graphlog.values import clean_labels

NOTHING: dict[Any, Any] = {}


class Owner:
    """A place in forward code: `place` for the log, and PyTorch's own objects for repair."""

    __slots__ = ("custom", "module_stack", "modules_from", "place", "source_fn_stack")

    def __init__(self, custom: Any, module_stack: Any, source_fn_stack: Any, stack_trace: object) -> None:
        self.custom: dict[Any, Any] = users_labels(custom) if custom and type(custom) is dict else {}
        self.module_stack = module_stack
        self.modules_from = "node"  # or "tracer", or "us" where PyTorch keeps no module stack
        self.source_fn_stack = source_fn_stack
        self.place: Place = attribution({}, self.custom or None, module_stack, stack_trace)

    @classmethod
    def of_meta(cls, meta: dict[str, Any]) -> Owner:
        stacks = meta.get("nn_module_stack"), meta.get("source_fn_stack")
        return cls(meta.get("custom"), *stacks, meta.get("stack_trace"))

    def at(self, line: object) -> Owner:
        if isinstance(line, tuple):
            self.place["file"], self.place["line"] = line
        return self

    def as_of_now(self, live: Any, recorded: dict[str, Any] | None) -> Place:
        """`place`, for a node that took the labels `live`. An object among them may have changed since the forward."""
        if not live or not recorded or not self.custom:
            return self.place
        shared = [key for key, value in self.custom.items() if key in recorded and live.get(key, self) is value]
        return {**self.place, "custom": self.place["custom"] | {key: recorded[key] for key in shared}}

    def with_labels(self, labels: dict[Any, Any]) -> Owner:
        if not labels:
            return self
        other = Owner(self.custom | labels, self.module_stack, self.source_fn_stack, None)
        other.place = self.place | other.place
        other.modules_from = self.modules_from
        return other


class Evidence:
    """What was going on when a node was made during a backward. None of it comes from `seq_nr` or a tag."""

    __slots__ = ("fields", "kept", "line", "owner", "role", "written")

    def __init__(
        self, role: str, owner: Owner | None, written: dict[Any, Any], kept: Sequence[Any], grad_fn: Event
    ) -> None:
        self.role = role
        self.owner = owner
        self.written = written
        self.kept = kept
        self.fields = fields = grad_fn | {"role": role}
        self.line = NO_LINE
        if owner:
            fields["owner"] = owner.place
            self.line = line_of(owner.place)
        if written:
            fields["written"] = clean_labels(written)
        if kept:
            fields["kept"] = list(clean_labels(dict.fromkeys(kept, 0)))
