"""Which labels a backward node should carry.

`check` and repair both ask here, so they cannot disagree.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

# PyTorch keeps these in `custom` and acts on them. They differ between a node and its owner by
# design.
_TORCH_KEYS = frozenset({"call_id", "nested_region_config", "stream"})
_TORCH_PREFIXES = ("_torchdynamo_", "_region_activation_memory_budget")


def is_users(key: object) -> bool:
    return not (isinstance(key, str) and (key in _TORCH_KEYS or key.startswith(_TORCH_PREFIXES)))


def users_labels(custom: Mapping[Any, Any] | None) -> dict[Any, Any]:
    return {key: value for key, value in custom.items() if is_users(key)} if custom else {}


def same(one: Any, other: Any, depth: int = 6) -> bool:
    """Whether two live label values are surely equal.

    `==` is used on plain data only: it could run tensor code.
    """
    if one is other:
        return True
    kind = type(one)
    if kind is not type(other) or not depth:
        return False
    if kind is dict:
        return same([*one], [*other], depth - 1) and same([*one.values()], [*other.values()], depth)
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(
            same(a, b, depth - 1) for a, b in zip(one, other, strict=True)
        )
    return kind in (str, int, float, bytes) and one == other


def expected_labels(
    has: Mapping[Any, Any] | None,
    owners: Mapping[Any, Any] | None,
    written: Mapping[Any, Any] | None,
    kept: Collection[Any],
) -> dict[Any, Any]:
    """The user's labels that a node should have: those of its owner, overridden by those that the
    backward wrote.

    `kept` has the keys of other labels that the node may keep, such as those set around the whole
    step.
    """
    besides = {key: value for key, value in has.items() if key in kept} if has and kept else {}
    return users_labels({**besides, **(owners or {}), **(written or {})})
