"""Gives the gradient of a stale view back to the code that made the view.

Once a view's base has been changed in place, autograd rebuilds the view's grad_fn inside whichever op next asks
for it. It either replays the view ops on the base and throws the result away, or, for plain tensors, makes one
AsStridedBackward node. Asking a view for its grad_fn would itself trigger that, so this only watches dispatches.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import ref

import torch

from graphlog.probes.engine import counter
from graphlog.probes.evidence import Owner

_Seen = tuple[ref[Any], int, Any, Any, list[ref[Any]], Owner | None]  # the viewed, its id, op, arguments, results


class _Link:
    """One view op."""

    path: tuple[Any, ...]  # the same for every chain of equal ops from the same base
    version: int | None = None  # the base's, when the view's grad_fn was last built
    mutated_to: int | None = None  # the base's version after an op on the view itself, which rebuilds it at once
    consumed = False
    children: tuple[_Link, ...] = ()
    stale_twins: tuple[_Link, ...] = ()  # what this may be a replay of
    rebuilds: _Link | None = None  # what it is a replay of, if an op then used that one

    def __init__(self, parent: _Link | None, outputs: list[ref[Any]], owner: Owner | None) -> None:
        self.parent, self.outputs, self.owner = parent, outputs, owner

    def tensor(self) -> Any:
        return next((tensor for output in self.outputs if (tensor := output()) is not None), None)

    def is_used(self) -> bool:
        """A gradient that flows through a view which nothing used can only be flowing through a rebuilt one."""
        return self.consumed or self.tensor() is not None or any(child.is_used() for child in self.children)

    def is_held(self) -> bool:
        return self.tensor() is not None or any(child.is_held() for child in self.children)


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


def _version(tensor: Any, changed: Any = None) -> int | None:
    """For a view of `changed`, the version before that change."""
    with torch._C.DisableTorchFunction():  # a tracer's mode would count our reads as calls
        if tensor is None or tensor.is_inference():
            return None
        return int(tensor._version) - (changed is not None and _base(tensor) is changed)


def _makes_a_node(args: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _tensors(args))


def _base(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor._base if isinstance(tensor, torch.Tensor) and tensor._is_view() else tensor


class Views:
    def __init__(self) -> None:
        self.mutated = False
        self._early: list[_Seen] = []  # most traces mutate nothing, so the links wait for the first mutation
        self._by_reference: dict[int, _Link] = {}  # by the id of the one weak reference that a tensor has
        self._by_path: dict[tuple[Any, ...], list[_Link]] = {}
        self._by_number: dict[int, _Link] = {}
        self._as_strided: dict[int, _Link] = {}
        self._last_number = 0
        self._from_above = False

    def watch_from_above(self) -> None:
        """Ops are shown when autograd is done with them. A view's version cannot wait for the first mutation then."""
        self._from_above = self.mutated = True

    def _link_of(self, tensor: Any) -> _Link | None:
        return self._by_reference.get(id(ref(tensor))) if isinstance(tensor, torch.Tensor) else None

    def saw_view(self, op: Any, args: Any, result: Any, owner: Owner | None) -> None:
        viewed = args[0]
        if not isinstance(viewed, torch.Tensor):
            return  # a Python number that stands for a tensor, and that nothing can change
        if self._from_above and result is viewed:
            return  # such as `to`, with nothing to convert
        outputs = [*map(ref, result)] if type(result) in (list, tuple) else [ref(result)]
        seen = ref(viewed), id(viewed), op, args[1:], outputs, owner
        if not self.mutated:
            return self._early.append(seen)
        next_number = counter()
        own_number = next_number - 1
        if parent := self._link_of(viewed):
            self._find_rebuild([parent], next_number)
            if own_number in self._as_strided and own_number > self._last_number:
                own_number -= 1  # an op makes its own node first, and then rebuilds that of its input
        link = self._add(seen)
        link.version = _version(viewed)
        others = self._by_path[link.path][:-1]
        link.stale_twins = tuple(t for t in others if t.version != link.version and not t.rebuilds and t.is_held())
        has_one_node = not self._from_above or "as_strided" in op.__name__  # above autograd, most are made of others
        if has_one_node and _makes_a_node([viewed]):
            self._by_number.setdefault(own_number, link)
        self._last_number = next_number

    def _add(self, seen: _Seen) -> _Link:
        viewed, viewed_id, op, args, outputs, owner = seen
        link = _Link(self._by_reference.get(id(viewed)), outputs, owner)
        link.path = link.parent.path if link.parent else viewed_id, id(op), _key(args)
        self._by_path.setdefault(link.path, []).append(link)
        self._by_reference |= dict.fromkeys(map(id, outputs), link)
        if link.parent:
            link.parent.children += (link,)
        return link

    def saw_op(self, args: Any, *, mutates: bool) -> None:
        """Any other op. Before the first mutation no view is stale, and there is no need to call."""
        next_number = counter()
        if not self.mutated:
            self.mutated, self._last_number = True, next_number
            for early in map(self._add, self._early):  # autograd raises the version only after the op has returned
                early.version = _version(early.tensor())
        if links := [link for tensor in _tensors(args) if (link := self._link_of(tensor))]:
            target = self._link_of(args[0]) if mutates and _makes_a_node(args) else None
            # From above, go back to the moment when autograd passed the op on.
            changed = _base(args[0]) if mutates and self._from_above else None
            next_number -= 2 if target and self._from_above else 0
            self._find_rebuild(links, next_number, changed)
            for link in links:
                link.consumed = True
            if target:
                self._as_strided[next_number + 1] = target  # CopySlices comes first, and the rebuild straight after
                target.mutated_to = (_version(args[0], changed) or 0) + 1
        self._last_number = next_number

    def _find_rebuild(self, links: list[_Link], next_number: int, changed: Any = None) -> None:
        not_replayed = []
        for link in dict.fromkeys(links):
            if (version := _version(link.tensor(), changed)) == link.version:
                continue
            twin = self._by_path[link.path][-1]
            if twin is link or twin.version != version or twin.is_used():
                if version != link.mutated_to:
                    not_replayed.append(link)
            else:
                rebuilt: _Link | None = twin
                original: _Link | None = link
                while rebuilt and original:
                    rebuilt.rebuilds, rebuilt, original = original, rebuilt.parent, original.parent
            if torch.is_grad_enabled() and next_number > self._last_number:
                link.version = version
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
        if link.is_used() or not (link.rebuilds or link.stale_twins):
            return running_then
        if link.rebuilds:
            return link.rebuilds.owner
        # Rebuilt for something that is no op, such as an output of the graph.
        first, *others = (twin.owner for twin in link.stale_twins)
        return first if first and all(other and other.place == first.place for other in others) else None
