"""Gives the gradient of a stale view back to the code that made the view.

Once a view's base has been changed in place, autograd rebuilds the view's grad_fn inside whichever op next asks
for it. It either replays the view ops on the base and throws the result away, or, for plain tensors, makes one
AsStridedBackward node. Asking a view for its grad_fn would itself trigger that, so this only watches dispatches.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from graphlog.probes.evidence import Owner


class _Link:
    """One view op. `path` is the same for every chain of equal ops from the same base."""

    __slots__ = ("children", "consumed", "outputs", "owner", "parent", "path", "rebuilds", "version")

    def __init__(self, path: tuple[Any, ...], parent: _Link | None, version: int, owner: Owner | None) -> None:
        self.path, self.parent, self.version, self.owner = path, parent, version, owner
        self.outputs: list[weakref.ref[Any]] = []
        self.children: list[_Link] = []
        self.consumed = False
        self.rebuilds: _Link | None = None

    def is_used(self) -> bool:
        """A gradient that flows through a view which nothing used can only be flowing through a rebuilt one."""
        alive = any(output() is not None for output in self.outputs)
        return self.consumed or alive or any(child.is_used() for child in self.children)


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from _tensors(value)


def _key(value: Any) -> Any:
    """An argument in a form that compares without a guard."""
    if isinstance(value, list | tuple):
        return tuple([_key(item) for item in value])
    if isinstance(value, torch.SymInt):
        return getattr(value.node, "_expr", None)
    return value if isinstance(value, int | torch.dtype) else None


class Views:
    """Call with torch functions disabled: a tracer's mode would count our reads of a tensor as calls."""

    def __init__(self) -> None:
        self.mutated = False
        self._by_tensor: dict[int, tuple[weakref.ref[Any], _Link]] = {}
        self._by_path: dict[tuple[Any, ...], list[_Link]] = {}
        self._by_number: dict[int, _Link] = {}
        self._as_strided: dict[int, _Link] = {}
        self._last_number = 0

    def _link_of(self, tensor: Any) -> _Link | None:
        entry = self._by_tensor.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def saw_view(self, op: Any, args: Any, result: Any, next_number: int, owner: Callable[[], Owner | None]) -> None:
        viewed = args[0]
        parent = self._link_of(viewed)
        path = (parent.path if parent else id(viewed), id(op), _key(args[1:]))
        if parent and self.mutated:
            self._find_rebuild([parent], next_number)
        link = _Link(path, parent, viewed._version, owner())
        if parent:
            parent.children.append(link)
        for output in _tensors((result,)):
            link.outputs.append(weakref.ref(output))
            self._by_tensor[id(output)] = (link.outputs[-1], link)
        self._by_path.setdefault(path, []).append(link)
        if viewed.requires_grad and torch.is_grad_enabled():
            self._by_number.setdefault(next_number - 1, link)
        self._last_number = next_number

    def saw_op(self, args: Any, next_number: int, *, mutates: bool) -> None:
        """Any other op. Before the first mutation no view is stale, and there is no need to call."""
        self.mutated = True
        links = [link for tensor in _tensors(args) if (link := self._link_of(tensor))]
        self._find_rebuild(links, next_number)
        for link in links:
            link.consumed = True
        if mutates and args and (target := self._link_of(args[0])):
            self._as_strided[next_number + 1] = target  # CopySlices comes first, and the rebuild at once after it
        self._last_number = next_number

    def _find_rebuild(self, links: list[_Link], next_number: int) -> None:
        not_replayed = []
        for link in dict.fromkeys(links):
            view = next(tensor for output in link.outputs if (tensor := output()) is not None)
            if view._version == link.version:
                continue
            twin = self._by_path[link.path][-1]
            if twin is link or twin.version != view._version or twin.is_used():
                not_replayed.append(link)
            else:
                rebuilt: _Link | None = twin
                original: _Link | None = link
                while rebuilt and original:
                    rebuilt.rebuilds, rebuilt, original = original, rebuilt.parent, original.parent
            if torch.is_grad_enabled() and next_number > self._last_number:
                link.version = view._version
        numbers = range(self._last_number, next_number)[-32:]
        if len(not_replayed) == 1:
            not_replayed *= len(numbers)
        for number, link in zip(reversed(numbers), reversed(not_replayed), strict=False):
            self._as_strided.setdefault(number, link)

    def owner_of(self, name: str, number: int, running_then: Owner | None) -> Owner | None:
        link = self._by_number.get(number)
        if link is None:
            rebuilt = self._as_strided.get(number) if name.startswith("AsStridedBackward") else None
            return rebuilt.owner if rebuilt else running_then
        if not self.mutated or link.is_used():
            return running_then
        if link.rebuilds:
            return link.rebuilds.owner
        # Rebuilt for something that is no op, such as an autograd.Function or an output of the graph.
        twins = self._by_path[link.path]
        owners = [twin.owner for twin in twins[: twins.index(link)] if twin.is_used() and not twin.rebuilds]
        if not owners:
            return running_then
        first = owners[0]
        return first if first and all(owner and owner.place == first.place for owner in owners) else None
