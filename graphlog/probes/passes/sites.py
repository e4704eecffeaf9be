"""Where PyTorch's stages and passes begin and end."""

from __future__ import annotations

import functools
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from graphlog.probes.passes import scopes, shadows
from graphlog.probes.passes.scopes import Scope, graphs_in
from graphlog.probes.patching import Patch
from graphlog.probes.places import OWN_DIR

_AOT = "torch._functorch._aot_autograd"
_COMPILE_FX = "torch._inductor.compile_fx"
_OBSERVER = "torch.fx.passes.graph_transform_observer"


class _Thread(threading.local):
    callable: tuple[str, bool] | None = None  # of the pass that an observer is about to run, and if it is a user's


_thread = _Thread()


def _name_of(function: Any) -> tuple[str, bool]:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if isinstance(function, types.FunctionType | types.MethodType) else type(function)
    module = getattr(named, "__module__", None) or ""
    return getattr(named, "__qualname__", "").rpartition("<locals>.")[2], module.partition(".")[0] != "torch"


def _failed(scope: Scope, error: BaseException) -> None:
    scope.leave((), error)


def _stage(module: str, path: str, name: str, stage: str, *, counted: bool = True) -> Patch:
    """A function that takes a graph, and changes it or returns another."""

    def start(*args: Any, **kwargs: Any) -> Scope:
        return Scope(name, stage).enter(graphs_in([*args[:1], *kwargs.values()], 1))

    def end(scope: Scope, result: Any) -> None:
        results = list(graphs_in(result)) or scope.holders
        scope.leave([(holder, "exported" if scope.keeps_traces else "rebuilt") for holder in results])
        if counted and results and not any(outer.name == name for outer in scopes.thread.open):
            scopes.reach(stage, results[0])

    return Patch(module, path, start, end, _failed)


def _backend_starts(output_graph: Any, gm: Any, *args: object, **kwargs: object) -> Scope:
    Scope("dynamo", "dynamo").enter(()).leave([(gm, None)])
    scopes.reach("dynamo", gm)
    backend = getattr(output_graph.compiler_fn, "__name__", None)
    return Scope("backend", "backend", backend if isinstance(backend, str) else None).enter([gm])


def _backend_ends(scope: Scope, result: object) -> None:
    scope.leave_in_place()


def _aot(path: str, stage: str) -> Patch:
    def start(*args: object, **kwargs: object) -> Scope:
        outer = scopes.thread.open[-1] if scopes.thread.open else None
        if outer and outer.keeps_traces:  # it is how that pass does its work
            return Scope(outer.name, outer.stage).enter(())
        return Scope("aot_autograd", stage).enter(outer.holders if outer and outer.name == "backend" else ())

    def end(scope: Scope, result: Any) -> None:
        scope.leave([(result[0], None)])
        if scope.stage == stage:
            scopes.reach(stage, result[0])
        elif scopes.thread.open:
            scopes.thread.open[-1].sources.append(result[0].graph)

    return Patch(f"{_AOT}.graph_capture", path, start, end, _failed, imported=True)


def _partition_starts(fx_g: Any, *args: object, **kwargs: object) -> Scope:
    return Scope("partitioner", "partition").enter([fx_g])


def _partition_ends(scope: Scope, result: Any) -> None:
    scope.leave([(scope.sources[0], None), (result[0], "forward"), (result[1], "backward")])
    scopes.reach("partition", result[0])
    scopes.reach("partition", result[1])


def _about_to_apply(observer: object, pass_fn: Callable[..., Any]) -> None:
    _thread.callable = _name_of(pass_fn)


def _observed_pass_starts(observer: Any) -> None:
    name, function = observer.passname, None
    given, _thread.callable = _thread.callable, None
    outer = scopes.thread.open[-1] if scopes.thread.open else None
    if given and given[1]:
        function = given[0]
    elif given and "custom" in name and given[0] == "group_batch_fusion_passes":
        name = given[0]  # PyTorch runs it under the name of the users' hook
    elif name == "pattern_matcher":
        if outer and (outer.owner is not None or outer.stage == "user"):
            return  # a nameless table of patterns, applied by a pass that has a name
        name = _applier() or name
    stage = outer.stage if outer else str(observer.subsystem or "unknown").removesuffix("_passes")
    Scope(name, stage, function, observer).enter(graphs_in(observer.gm))


def _applier() -> str | None:
    frame = sys._getframe(2)
    while frame.f_back and (frame.f_code.co_name == "apply" or frame.f_code.co_filename.startswith(OWN_DIR)):
        frame = frame.f_back
    return frame.f_code.co_name


def _observed_pass_ends(observer: Any, kind: object = None, error: BaseException | None = None, *_: object) -> None:
    for scope in scopes.thread.open:
        if scope.owner is observer:
            return scope.leave_in_place(error)


def _lowering_starts(lowering: Any, *args: object, **kwargs: object) -> None:
    """Inductor also lowers graphs of its own, to time them."""
    if (shadow := shadows.known.get(lowering.module.graph)) and shadow.traced:
        scopes.catch_up(graphs_in(lowering.module))


PATCHES = (
    Patch("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", _backend_starts, _backend_ends, _failed),
    _aot("aot_dispatch_autograd_graph", "joint"),
    _aot("aot_dispatch_base_graph", "inference"),
    Patch(f"{_AOT}.graph_compile", "_aot_stage2a_partition", _partition_starts, _partition_ends, _failed),
    _stage("torch.export._trace", "_export", "export", "export"),
    _stage("torch.export.exported_program", "ExportedProgram.run_decompositions", "run_decompositions",
           "run_decompositions"),
    _stage(_COMPILE_FX, "_recursive_pre_grad_passes", "pre_grad_passes", "pre_grad"),
    _stage(_COMPILE_FX, "_recursive_joint_graph_passes", "joint_graph_passes", "joint_passes"),
    _stage(_COMPILE_FX, "fx_codegen_and_compile", "inductor", "inductor", counted=False),
    _stage(_COMPILE_FX, "view_to_reshape", "view_to_reshape", "inductor", counted=False),
    _stage(_COMPILE_FX, "_recursive_post_grad_passes", "post_grad_passes", "post_grad"),
    Patch(_OBSERVER, "GraphTransformObserver.apply_gm_pass", _about_to_apply),
    Patch(_OBSERVER, "GraphTransformObserver.apply_graph_pass", _about_to_apply),
    Patch(_OBSERVER, "GraphTransformObserver.__enter__", _observed_pass_starts),
    Patch(_OBSERVER, "GraphTransformObserver.__exit__", _observed_pass_ends),
    Patch("torch._inductor.graph", "GraphLowering.run", _lowering_starts),
)  # fmt: skip
