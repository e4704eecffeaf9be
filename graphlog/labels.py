"""Which labels a backward node should carry. `check` and repair both ask here, so they cannot disagree."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

# PyTorch keeps these in `custom` and acts on them. They differ between a node and its owner by design.
_TORCH_KEYS = frozenset({"call_id", "nested_region_config", "stream"})
_TORCH_PREFIXES = ("_torchdynamo_", "_region_activation_memory_budget")
_seen: set[str] = set()  # users' keys, of which a program has few


def is_users(key: object) -> bool:
    return not (isinstance(key, str) and (key in _TORCH_KEYS or key.startswith(_TORCH_PREFIXES)))


def users_labels(custom: Mapping[Any, Any] | None) -> dict[Any, Any]:
    if not custom or _seen.issuperset(custom):
        return dict(custom or ())
    labels = {key: value for key, value in custom.items() if is_users(key)}
    if len(_seen) < 1000:
        _seen.update(key for key in labels if type(key) is str)
    return labels


def same(one: Any, other: Any, depth: int = 6) -> bool:
    """Whether two live label values are surely equal. `==` is used on plain data only: it could run tensor code."""
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other) or not depth:
        return False
    if kind is dict:
        return same([*one], [*other], depth - 1) and same([*one.values()], [*other.values()], depth)
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(same(a, b, depth - 1) for a, b in zip(one, other, strict=True))
    return kind in (str, int, float, bytes) and one == other


def rightful(
    has: Mapping[Any, Any] | None,
    owners: Mapping[Any, Any] | None,
    written: Mapping[Any, Any] | None,
    kept: Collection[Any],
) -> dict[Any, Any]:
    """The user's labels that a node should have: its owner's, under those that the backward code wrote.

    `kept` names labels that the node may hold besides, such as those set around the whole step.
    """
    besides = {key: value for key, value in has.items() if key in kept} if has and kept else {}
    return users_labels({**besides, **(owners or {}), **(written or {})})
