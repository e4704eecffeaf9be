"""The records that say which forward code a node belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from graphlog.format.attributions import is_compiled_autograds_file
from graphlog.format.events import Event, Labels, Place
from graphlog.format.labels import users_labels
from graphlog.format.sanitize import sanitize_labels
from graphlog.probes.tracing.places import labels_of, line_in, module_in


@dataclass(eq=False, slots=True)
class Owner:
    """A place in forward code.

    `place` is what the log says of it, and repair needs PyTorch's own objects too.
    """

    place: Place
    labels: dict[Any, Any]  # the user's
    module_stack: Any
    source_fn_stack: Any
    module_stack_from: Literal["node", "tracer", "graphlog"] = "node"

    @classmethod
    def of(cls, custom: Any, module_stack: Any, source_fn_stack: Any, line: Place) -> Owner:
        labels = users_labels(custom) if type(custom) is dict else {}
        if line and is_compiled_autograds_file(line["file"]):
            line = {}
        return cls(
            {**module_in(module_stack), **line, **labels_of(labels)},
            labels,
            module_stack,
            source_fn_stack,
        )

    @classmethod
    def of_meta(cls, meta: dict[str, Any]) -> Owner:
        line = line_in(meta.get("stack_trace"))
        return cls.of(
            meta.get("custom"), meta.get("nn_module_stack"), meta.get("source_fn_stack"), line
        )

    def with_labels(self, more: dict[Any, Any]) -> Owner:
        labels = self.labels | more
        return replace(self, labels=labels, place=self.place | labels_of(labels)) if more else self

    def relabelled(self, labels: dict[Any, Any]) -> Owner:
        place = self.place.copy()
        place.pop("custom", None)
        return replace(self, labels=labels, place=place | labels_of(labels))

    def with_current_values(self, live: dict[Any, Any], recorded: Labels) -> Owner:
        """A label's value may be an object that has changed since the forward, which makes no node
        wrong.

        `live` are the labels that a node was given, and `recorded` is what the log says of them
        now.
        """
        same = {
            key: recorded[key]
            for key, v in self.labels.items()
            if key in recorded and live.get(key, self) is v
        }
        return (
            replace(self, place=self.place | {"custom": self.place["custom"] | same})
            if same
            else self
        )


@dataclass(eq=False, slots=True)
class Evidence:
    """What was going on when a node was made during a backward.

    None of it comes from `seq_nr` or from a tag.
    """

    role: str
    owner: Owner | None
    grad_fn: Event  # the fields that name the autograd node which was running
    # The labels that the backward code set itself.
    written: dict[Any, Any] = field(default_factory=dict)
    kept: Sequence[Any] = ()  # the keys of the labels that were set around the whole backward
    # The keys of the labels that came from code which the node is no part of.
    foreign: Sequence[Any] = ()
    # These two say which labels gradient accumulation may have: those set around the backward, and
    # these owners'.
    around: dict[Any, Any] | None = None
    related: Sequence[Sequence[Owner | None]] = ()
    # The other fields for the log, as they were at that moment.
    ownership: Event = field(init=False)

    def __post_init__(self) -> None:
        self.ownership = (
            {"role": self.role, "owner": self.owner.place} if self.owner else {"role": self.role}
        )
        if self.written:
            self.ownership["written"] = sanitize_labels(self.written)
        if self.kept:
            self.ownership["kept"] = list(sanitize_labels(dict.fromkeys(self.kept, 0)))
        if self.foreign:
            self.ownership["foreign_labels"] = list(sanitize_labels(dict.fromkeys(self.foreign, 0)))

    @property
    def fields(self) -> Event:
        return self.grad_fn | self.ownership
