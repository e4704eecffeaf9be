"""The records that say which forward code a node belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphlog.encoding import Part, fields_in, part_of
from graphlog.events import Event
from graphlog.probes import parts
from graphlog.values import clean_labels

NOTHING: dict[Any, Any] = {}


class Owner:
    """A place in forward code: `module`, `line` and `labels` for the log, and PyTorch's own objects for repair."""

    __slots__ = ("custom", "labels", "line", "module", "module_stack", "modules_from", "source_fn_stack")

    def __init__(self, custom: Any, module_stack: Any, source_fn_stack: Any, stack_trace: str | None) -> None:
        labels = parts.labels_of(custom)
        self.custom = labels.users  # shared: do not change it
        self.labels = labels.users_part
        self.module_stack = module_stack
        self.modules_from = "node"  # or "tracer", or "us" where PyTorch keeps no module stack
        self.source_fn_stack = source_fn_stack
        self.module = ""
        if module_stack:
            for innermost in module_stack.values():  # noqa: B007
                pass
            self.module = (parts.modules.get(innermost) or parts.module_of(innermost))[1]
        self.line = (parts.lines.get(stack_trace) or parts.line_of(stack_trace)) if stack_trace else ""

    @classmethod
    def of_meta(cls, meta: dict[str, Any]) -> Owner:
        stacks = meta.get("nn_module_stack"), meta.get("source_fn_stack")
        return cls(meta.get("custom"), *stacks, meta.get("stack_trace"))

    @property
    def place(self) -> Part:
        return f"{self.module}{self.line}{self.labels}"

    def at(self, line: object) -> Owner:
        if isinstance(line, tuple):
            self.line = parts.line_part(line)
        return self

    def as_of_now(self, live: Any, recorded: Part) -> Owner:
        """For a node that took the labels `live`. An object among them may have changed since the forward."""
        if not live or not recorded or not self.labels:
            return self
        now = fields_in(recorded)["custom"]
        shared = {key: now[key] for key, value in self.custom.items() if key in now and live.get(key, self) is value}
        other = self._like(None)
        other.labels = part_of({"custom": fields_in(self.labels)["custom"] | shared})
        return other

    def with_labels(self, labels: dict[Any, Any]) -> Owner:
        return self._like(self.custom | labels) if labels else self

    def _like(self, custom: Any) -> Owner:
        other = Owner(custom, self.module_stack, self.source_fn_stack, None)
        other.line, other.modules_from = self.line, self.modules_from
        return other


class Evidence:
    """What was going on when a node was made during a backward. None of it comes from `seq_nr` or a tag."""

    __slots__ = ("grad_fn", "kept", "line", "owner", "part", "role", "written")

    def __init__(
        self, role: str, owner: Owner | None, written: dict[Any, Any], kept: Sequence[Any], grad_fn: Part
    ) -> None:
        self.role = role
        self.owner = owner
        self.written = written
        self.kept = kept
        self.grad_fn = grad_fn
        if owner:
            self.line = owner.line
            self.part = f'{grad_fn},"role":"{role}","owner":{{{owner.place[1:]}}}'
        else:
            self.line = ""
            self.part = f'{grad_fn},"role":"{role}"'
        if written:
            self.part += part_of({"written": clean_labels(written)})
        if kept:
            self.part += part_of({"kept": list(clean_labels(dict.fromkeys(kept, 0)))})

    @property
    def fields(self) -> Event:
        return fields_in(self.part)

    def with_owner(self, owner: Owner) -> Evidence:
        return Evidence(self.role, owner, self.written, self.kept, self.grad_fn)
