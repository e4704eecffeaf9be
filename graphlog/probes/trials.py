"""Tiny programs for `graphlog doctor`, each with the events that it must give if `torch_api.py` is
still right.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta
from torch.utils.checkpoint import checkpoint


class Trial(NamedTuple):
    name: str
    program: Callable[[], object]
    expected: list[dict[str, Any]]  # for each, some event must have all of these fields


def _leaf() -> torch.Tensor:
    return torch.ones(4, requires_grad=True)


def _owned_by(code: str) -> dict[str, Any]:
    return {"owner": {"custom": {"code": code}}}


class _Labelled(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList([torch.nn.Tanh()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x * 2
        with annotate({"code": "view"}):
            view = y[:2]
        with annotate({"code": "layer"}):
            z = self.layers[0](x)
        y.mul_(2)
        return view.sum() + z.sum()


def _training_compile() -> None:
    torch.compile(_Labelled(), backend="aot_eager")(_leaf()).backward()


def _inference_compile() -> None:
    def branch(x: torch.Tensor) -> torch.Tensor:
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    torch.compile(branch, backend="aot_eager")(torch.ones(2))


def _export() -> None:
    torch.export.export(torch.nn.Tanh(), (torch.ones(2),))


def _compiled_autograd() -> None:
    loss = torch.compile(lambda x: x.sin().sum(), backend="aot_eager")(_leaf())
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        loss.backward()


def _inductor_pattern() -> None:
    from torch._inductor.pattern_matcher import fwd_only

    fwd_only(lambda x: x.sin(), [torch.ones(2)])


@torch.compiler.allow_in_graph
class _Double(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad * 2


def _autograd_function() -> None:
    torch.compile(lambda x: _Double.apply(x), backend="aot_eager")(_leaf())


class _InPlace(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> None:
        x.mul_(2)


def _whole_step() -> None:
    def step(x: torch.Tensor) -> None:
        y = x * 2
        with annotate({"code": "view"}):
            view = y[:2]
        _InPlace()(y[2:])
        used = view.sum()
        with annotate({"code": "checkpoint"}):
            z = checkpoint(torch.cos, x, use_reentrant=True)
        (used + z.sum() + y.sum()).backward()

    with preserve_node_meta():
        make_fx(step)(_leaf())


def _phases(*names: str) -> list[dict[str, Any]]:
    return [{"event": "phase.finished", "phase": name} for name in names]


def _graphs(*purposes: str) -> list[dict[str, Any]]:
    return [{"event": "graph.started", "purpose": purpose} for purpose in purposes]


TRIALS = (
    Trial(
        "a training compile",
        _training_compile,
        [
            *_phases("dynamo", "backend", "aot_autograd", "partition", "guards", "backward"),
            *_graphs("dynamo", "joint"),
            {
                "event": "seq_nr.assigned",
                "source": "counter",
                "purpose": "joint",
                "module": "layers.0",
            },
            {"event": "seq_nr.assigned", "source": "grad_fn", "role": "backward"},
            {"event": "meta.copied", "source": "replay_node"},
            {
                "event": "meta.copied",
                "source": "forward_node",
                "tag": "is_backward",
                **_owned_by("layer"),
            },
            {"event": "meta.skipped", "reason": "gradient_accumulation", "role": "accumulation"},
        ],
    ),
    Trial(
        "an inference compile",
        _inference_compile,
        _graphs("inference", "dynamo_subgraph", "subgraph"),
    ),
    Trial("an export", _export, _graphs("export")),
    Trial(
        "compiled autograd",
        _compiled_autograd,
        [
            *_phases("compiled_autograd"),
            *_graphs("compiled_autograd"),
            {"event": "node.renamed"},
        ],
    ),
    Trial("an Inductor pattern", _inductor_pattern, _graphs("pattern")),
    Trial(
        "an autograd.Function", _autograd_function, [{"event": "meta.copied", "in_function": True}]
    ),
    Trial(
        "a whole step under make_fx",
        _whole_step,
        [
            *_graphs("make_fx"),
            {"grad_fn": "AsStridedBackward0", **_owned_by("view")},
            {"grad_fn": "torch::autograd::CopySlices", "owner": {"module_class": "_InPlace"}},
            {"role": "recompute", **_owned_by("checkpoint")},
        ],
    ),
)
