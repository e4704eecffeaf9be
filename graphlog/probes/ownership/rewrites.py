"""Decides what it means when code outside PyTorch changes a backward node's labels after the trace.

A copy from the forward can be wrong. But a pass may also set keys of its own, or relabel some code
as a whole, forward and backward alike. The evidence is updated so that `check` and repair accept
those changes, and only those.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

from graphlog.format.attributions import value_text
from graphlog.format.events import Labels
from graphlog.format.labels import users_labels
from graphlog.format.sanitize import sanitize_labels
from graphlog.probes.tracing.evidence import Evidence, Owner
from graphlog.probes.tracing.followed import FollowedModule, NodeRecord


def _logged(custom: Any) -> Labels:
    """Labels are compared as they are logged, because a copy step makes deep copies of them."""
    return users_labels(sanitize_labels(custom)) if custom else {}


def with_foreign_labels(
    evidence: Evidence, custom: Any, keys: Container[str] | None = None
) -> Evidence:
    """For gradient accumulation: it may have the labels of the code that made or used the tensor,
    and no others.
    """
    allowed = [
        _logged(evidence.around),
        *(o.place.get("custom", {}) for group in evidence.related for o in group if o),
    ]
    foreign = [
        key
        for key, value in _logged(custom).items()
        if (keys is None or key in keys)
        and not any((key, value) in labels.items() for labels in allowed)
    ]
    return replace(
        evidence,
        foreign=foreign + [key for key in evidence.foreign if key in (evidence.around or ())],
    )


class Rewrites:
    """What the forward code of a graph was labelled with when it was traced, and what has become of
    those labels.
    """

    def __init__(self, module: FollowedModule) -> None:
        self._keys: set[str] = set()  # those that forward code with a gradient has
        self._keys_by_number: dict[Any, set[str]] = {}
        # By the text of the labels then, and of the labels now.
        self._relabelled: dict[str, dict[str, Labels]] = {}
        for part in module.parts:
            for evidence in part.state.evidence.values():
                self._keys.update(evidence.owner.place.get("custom", ()) if evidence.owner else ())
            for key, traced in part.as_traced.items():
                now = part.records.get(key)
                if now and now.name not in part.state.evidence:
                    self._add_forward_node(traced, now)

    def _add_forward_node(self, traced: NodeRecord, record: NodeRecord) -> None:
        then, now = _logged(traced.custom), _logged(record.custom)
        self._keys_by_number.setdefault(traced.meta.get("seq_nr"), set()).update(then)
        if then != now:
            self._relabelled.setdefault(value_text(then), {})[value_text(now)] = now

    def updated(self, evidence: Evidence, node: NodeRecord) -> Evidence:
        """The evidence for a node whose labels have changed."""
        could_be_copied = self._keys | self._keys_by_number.get(node.meta.get("seq_nr"), set())
        if evidence.role == "accumulation":
            return with_foreign_labels(evidence, node.custom, could_be_copied)
        if evidence.owner is None or type(node.custom or {}) is not dict:
            return evidence
        owner = self._relabelled_like(evidence.owner, users_labels(node.custom))
        explained = {*owner.labels, *evidence.written, *evidence.kept}
        extra = [key for key in users_labels(node.custom) if key not in explained]
        kept = [*evidence.kept, *(key for key in extra if key not in could_be_copied)]
        return replace(
            evidence,
            owner=owner,
            kept=kept,
            foreign=[key for key in extra if key in could_be_copied],
        )

    def _relabelled_like(self, owner: Owner, labels: dict[Any, Any]) -> Owner:
        """The owner with those changes to its labels that both this node and a node of the owner's
        have had.
        """
        then, now, result = owner.place.get("custom", {}), _logged(labels), dict(owner.labels)
        forwards = self._relabelled.get(value_text(then), {}).values()
        for key in then.keys() | now.keys():
            value = now.get(key, ...)
            if value == then.get(key, ...) or not any(
                value == forward.get(key, ...) for forward in forwards
            ):
                continue
            result.pop(key, None)
            result |= {key: labels[key]} if key in labels else {}
        return owner.relabelled(result)
