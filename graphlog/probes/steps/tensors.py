"""Tells the trace of the memory step what its allocations alone do not: which memory was there
before, and which addresses are gradients, a module's inputs or saved for the backward.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphlog.format import trace_marks
from graphlog.format.trace_marks import Metadata, OlderTensor
from graphlog.probes.patching.guard import hide_from_dynamo
from graphlog.probes.steps.module_paths import ModulePaths

_AS_PLAIN_TEXT = str.maketrans('"\\\n\r\t', "'/   ")  # some versions of Kineto escape nothing


def begin_range(name: str) -> Any:
    """End it with `end_range`. It costs a twentieth of a `record_function`."""
    opened = torch._C._profiler._RecordFunctionFast(name.translate(_AS_PLAIN_TEXT))
    opened.__enter__()
    return opened


def end_range(opened: Any) -> None:
    opened.__exit__(None, None, None)


def mark(role: str, values: Iterable[object], module: str = "") -> None:
    addresses = dict.fromkeys(storage.data_ptr() for _, storage in _storages(values))
    _mark_addresses(role, addresses, module)


def _mark_addresses(role: str, addresses: Iterable[int], module: str = "") -> None:
    end_range(begin_range(f"{trace_marks.TENSORS}{role} {','.join(map(str, addresses))} {module}"))


def mark_gradients(paths: ModulePaths) -> None:
    for path, module in paths.modules():
        if gradients := _gradients(module):
            mark("gradients", gradients, path)


def mark_saved(roots: Iterable[object]) -> None:
    """Walks the autograd graph without unpacking anything, which could run a checkpoint again."""
    seen = {root.grad_fn for root in roots if isinstance(root, torch.Tensor) and root.grad_fn}
    queue = list(seen)
    for node in queue:
        kind: Any = type(node)
        saved = []
        for name in _names_of_saved(kind):
            with suppress(RuntimeError):  # an earlier backward may have freed them
                saved += [getattr(each, "data", None) for each in tree_leaves(getattr(node, name))]
        # Each keeps its position, by which a compiled graph's saved tensors are known.
        addresses = [next((s.data_ptr() for _, s in _storages([each])), 0) for each in saved]
        if any(addresses):
            _mark_addresses("saved", addresses, str(node._sequence_nr()))
        following = {other for other, _ in node.next_functions if other} - seen
        seen |= following
        queue += following


@cache
def _names_of_saved(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _gradients(module: Any) -> list[Any]:
    parameters = filter(lambda each: each is not None and each.is_leaf, module._parameters.values())
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _storages(values: Iterable[object]) -> Iterator[tuple[Any, Any]]:
    """Each plain tensor within `values` that has memory, and its storage."""
    for value in tree_leaves(list(values)):
        if not issubclass(type(value), torch.Tensor):
            continue
        if type(value) not in (torch.Tensor, torch.nn.Parameter):
            if hasattr(type(value), "__tensor_flatten__"):  # such as a DTensor
                inner = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
                yield from _storages(inner)
            continue
        with torch._C.DisableTorchFunction():
            has_memory = value.layout == torch.strided and torch._C._has_storage(value)
            if not has_memory or value.is_meta or torch._is_functional_tensor(value):
                continue
            storage = value.untyped_storage()
        if storage.nbytes():
            yield value, storage


class Watch:
    """Made just before the step. On the CPU the profiler does not see older memory being freed."""

    def __init__(self, paths: ModulePaths) -> None:
        self._paths = paths
        self._tensors: dict[int, OlderTensor] = {}
        self._finalizers: list[Any] = []
        self._buffers = self._buffer_versions()
        gc.collect()  # garbage of the steps before would count or not, by chance
        objects = gc.get_objects()
        optimizers = [each for each in objects if issubclass(type(each), torch.optim.Optimizer)]
        owners: dict[int, str] = {}
        for path, module in paths.modules():
            owners |= dict.fromkeys(map(id, module._parameters.values()), path)
            self._add("parameters", path, [*module._parameters.values(), *module._buffers.values()])
            self._add("gradients", path, _gradients(module))
        for optimizer in optimizers:
            for group in vars(optimizer).get("param_groups", ()):
                self._add("parameters", None, group["params"])
            for parameter, state in vars(optimizer).get("state", {}).items():
                self._add("optimizer", owners.get(id(parameter)), [state])
        self._add(
            "parameters", None, [each for each in objects if type(each) is torch.nn.Parameter]
        )
        self._add("other", None, [each for each in objects if type(each) is torch.Tensor])

    def _add(self, kind: str, module: str | None, values: Iterable[object]) -> None:
        for tensor, storage in _storages(values):
            if (address := storage.data_ptr()) not in self._tensors:
                self._tensors[address] = OlderTensor(
                    address=address,
                    bytes=storage.nbytes(),
                    device=str(storage.device),
                    kind=kind,
                    module=module,
                    description=f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}",
                )
                self._finalizers.append(weakref.ref(storage, _reporter_of_freed(address)))

    def _buffer_versions(self) -> dict[str, list[object]]:
        return {
            path: [(id(each), each._version) for each in buffers if not each.is_inference()]
            for path, module in self._paths.modules()
            if (buffers := [each for each in module._buffers.values() if each is not None])
        }

    def finish(self) -> Metadata:
        self._finalizers.clear()
        now = self._buffer_versions()
        changed = [path for path, before in self._buffers.items() if now.get(path) != before]
        return Metadata(tensors=list(self._tensors.values()), updates_buffers=changed)


def _reporter_of_freed(address: int) -> Any:
    def report(reference: object) -> None:
        _mark_addresses("freed", [address])

    hide_from_dynamo(report)
    return report
