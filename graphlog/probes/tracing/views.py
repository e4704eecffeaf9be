"""Finds the owner of a stale view's gradient, which is the code that made the view.

Once a view's base has been changed in place, autograd rebuilds the view's grad_fn inside whichever
op next asks for it. It either replays the view ops on the base and throws the result away, or, for
plain tensors, makes one AsStridedBackward node. Asking a view for its grad_fn would itself trigger
that, so this only watches dispatches.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from weakref import ref

import torch

from graphlog.probes.torch_api import is_as_strided_backward, next_sequence_nr
from graphlog.probes.tracing.evidence import Owner

# The tensor that is viewed and its id, the op, its other arguments, its results, and its owner.
_ViewCall = tuple[ref[Any], int, Any, Any, list[ref[Any]], Owner | None]


class _ViewOp:
    """One view op."""

    path: tuple[Any, ...]  # the same for every chain of equal ops from the same base
    version: int | None = None  # the base's, when the view's grad_fn was last built
    # The base's version after an op on the view itself, which rebuilds it at once.
    mutated_to: int | None = None
    consumed = False
    children: tuple[_ViewOp, ...] = ()
    stale_equals: tuple[_ViewOp, ...] = ()  # the stale views of which this op may be a replay
    # The view of which it is a replay, known once an op has used that view.
    rebuilds: _ViewOp | None = None

    def __init__(
        self, parent: _ViewOp | None, outputs: list[ref[Any]], owner: Owner | None
    ) -> None:
        self.parent, self.outputs, self.owner = parent, outputs, owner

    def tensor(self) -> Any:
        return next((tensor for output in self.outputs if (tensor := output()) is not None), None)

    def is_used(self) -> bool:
        """If a gradient flows through a view that nothing used, that view must be the replay of
        another.
        """
        return (
            self.consumed
            or self.tensor() is not None
            or any(child.is_used() for child in self.children)
        )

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
    """The view ops that one thread has run during a trace."""

    def __init__(self) -> None:
        self.mutated = False
        # Most traces mutate nothing and never need these.
        self._before_mutation: list[_ViewCall] = []
        # By the id of the one weak reference that a tensor has.
        self._by_reference: dict[int, _ViewOp] = {}
        self._by_path: dict[tuple[Any, ...], list[_ViewOp]] = {}
        self._by_number: dict[int, _ViewOp] = {}
        self._as_strided: dict[int, _ViewOp] = {}
        self._last_number = 0
        self._above_autograd = False

    def watch_from_above_autograd(self) -> None:
        """We then see each op after autograd has handled it, so versions must be read at once, and
        not later.
        """
        self._above_autograd = self.mutated = True

    def _view_op_of(self, tensor: Any) -> _ViewOp | None:
        return self._by_reference.get(id(ref(tensor))) if isinstance(tensor, torch.Tensor) else None

    def saw_view(self, op: Any, args: Any, result: Any, owner: Owner | None) -> None:
        viewed = args[0]
        if not isinstance(viewed, torch.Tensor):
            return  # a Python number that stands for a tensor, and that nothing can change
        if self._above_autograd and result is viewed:
            return  # such as `to`, with nothing to convert
        outputs = [*map(ref, result)] if type(result) in (list, tuple) else [ref(result)]
        call = ref(viewed), id(viewed), op, args[1:], outputs, owner
        if not self.mutated:
            return self._before_mutation.append(call)
        next_number = next_sequence_nr()
        own_number = next_number - 1
        if parent := self._view_op_of(viewed):
            self._find_rebuild([parent], next_number)
            if own_number in self._as_strided and own_number > self._last_number:
                # An op makes its own node first, and then rebuilds that of its input.
                own_number -= 1
        view = self._add(call)
        view.version = _version(viewed)
        others = self._by_path[view.path][:-1]
        view.stale_equals = tuple(
            t for t in others if t.version != view.version and not t.rebuilds and t.is_held()
        )
        # above, most are composite.
        has_one_node = not self._above_autograd or "as_strided" in op.__name__
        if has_one_node and _makes_a_node([viewed]):
            self._by_number.setdefault(own_number, view)
        self._last_number = next_number

    def _add(self, call: _ViewCall) -> _ViewOp:
        viewed, viewed_id, op, args, outputs, owner = call
        view = _ViewOp(self._by_reference.get(id(viewed)), outputs, owner)
        view.path = view.parent.path if view.parent else viewed_id, id(op), _key(args)
        self._by_path.setdefault(view.path, []).append(view)
        self._by_reference |= dict.fromkeys(map(id, outputs), view)
        if view.parent:
            view.parent.children += (view,)
        return view

    def saw_op(self, args: Any, *, mutates: bool) -> None:
        """For an op that is no view.

        It need not be called before the first mutation, when no view is stale.
        """
        next_number = next_sequence_nr()
        if not self.mutated:
            self.mutated, self._last_number = True, next_number
            # Autograd raises the version only after the op has returned.
            for earlier in map(self._add, self._before_mutation):
                earlier.version = _version(earlier.tensor())
        if views := [view for tensor in _tensors(args) if (view := self._view_op_of(tensor))]:
            target = self._view_op_of(args[0]) if mutates and _makes_a_node(args) else None
            # Above autograd, work out what the numbers and versions were when autograd passed the
            # op on.
            changed = _base(args[0]) if mutates and self._above_autograd else None
            next_number -= 2 if target and self._above_autograd else 0
            self._find_rebuild(views, next_number, changed)
            for view in views:
                view.consumed = True
            if target:
                # CopySlices comes first, and the rebuild straight after.
                self._as_strided[next_number + 1] = target
                target.mutated_to = (_version(args[0], changed) or 0) + 1
        self._last_number = next_number

    def _find_rebuild(self, views: list[_ViewOp], next_number: int, changed: Any = None) -> None:
        """Notes the autograd nodes that were just made in order to rebuild one of `views`, an op's
        inputs.
        """
        not_replayed = []
        for view in dict.fromkeys(views):
            if (version := _version(view.tensor(), changed)) == view.version:
                continue
            equal = self._by_path[view.path][-1]
            if equal is view or equal.version != version or equal.is_used():
                if version != view.mutated_to:
                    not_replayed.append(view)
            else:
                rebuilt: _ViewOp | None = equal
                original: _ViewOp | None = view
                while rebuilt and original:
                    rebuilt.rebuilds, rebuilt, original = original, rebuilt.parent, original.parent
            if torch.is_grad_enabled() and next_number > self._last_number:
                view.version = version
        numbers = range(self._last_number, next_number)[-32:]
        if len(not_replayed) == 1:
            not_replayed *= len(numbers)
        for number, view in zip(reversed(numbers), reversed(not_replayed), strict=False):
            self._as_strided.setdefault(number, view)

    def owner_of(self, name: str, number: int, default: Owner | None) -> Owner | None:
        """`default` is the code that was running when the autograd node was made."""
        view = self._by_number.get(number)
        if view is None:
            rebuilt = self._as_strided.get(number) if is_as_strided_backward(name) else None
            return rebuilt.owner if rebuilt else default
        if view.is_used() or not (view.rebuilds or view.stale_equals):
            return default
        if view.rebuilds:
            return view.rebuilds.owner
        # It was rebuilt for something other than an op, such as an output of the graph.
        first, *others = (equal.owner for equal in view.stale_equals)
        return (
            first
            if first and all(other and other.place == first.place for other in others)
            else None
        )
