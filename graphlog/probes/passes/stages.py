"""Where PyTorch's stages and passes begin and end."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

from graphlog.probes import torch_api
from graphlog.probes.passes import runs, snapshots, users
from graphlog.probes.passes.runs import PassRun, graphs_in
from graphlog.probes.patching.patch import Patch
from graphlog.probes.tracing.frames import callers
from graphlog.probes.tracing.places import OWN_DIR

_AOT = "torch._functorch._aot_autograd"
_COMPILE_FX = "torch._inductor.compile_fx"
_OBSERVER = "torch.fx.passes.graph_transform_observer"
# Inductor numbers the tables of patterns in each stage, and does not name them.
_NUMBERED_PATTERNS = "pass_pattern_"


def _name_of(function: Any) -> tuple[str, bool]:
    """The name of a pass, and whether it is the user's."""
    while isinstance(function, functools.partial):
        function = function.func
    named = (
        function if isinstance(function, types.FunctionType | types.MethodType) else type(function)
    )
    module = getattr(named, "__module__", None) or ""
    return getattr(named, "__qualname__", "").rpartition("<locals>.")[2], module.partition(".")[
        0
    ] != "torch"


def _stage(module: str, path: str, name: str, stage: str, *, counted: bool = True) -> Patch:
    """Watches a function that takes a graph, and changes it or returns another."""

    def start(*args: Any, **kwargs: Any) -> PassRun:
        return PassRun(name, stage).enter(graphs_in([*args[:1], *kwargs.values()], 1))

    def end(run: PassRun, result: Any) -> None:
        results = list(graphs_in(result)) or run.roots
        run.leave(
            [(root, "exported" if run.keeps_traced_graphs else "rebuilt") for root in results]
        )
        if counted and results and not any(outer.name == name for outer in runs.under_way.stack):
            runs.report_stage(stage, results[0])

    return Patch(module, path, start, end, PassRun.fail)


def _backend_starts(output_graph: Any, gm: Any, *args: object, **kwargs: object) -> PassRun:
    PassRun("dynamo", "dynamo").enter(()).leave([(gm, None)])
    runs.report_stage("dynamo", gm)
    backend = getattr(output_graph.compiler_fn, "__name__", None)
    return PassRun("backend", "backend", backend if isinstance(backend, str) else None).enter([gm])


def _backend_ends(run: PassRun, result: object) -> None:
    run.leave_in_place()


def _aot(path: str, stage: str) -> Patch:
    def start(*args: object, **kwargs: object) -> PassRun:
        outer = runs.under_way.stack[-1] if runs.under_way.stack else None
        if outer and outer.keeps_traced_graphs:  # AOTAutograd is how that pass does its work
            return PassRun(outer.name, outer.stage).enter(())
        return PassRun("aot_autograd", stage).enter(
            outer.roots if outer and outer.name == "backend" else ()
        )

    def end(run: PassRun, result: Any) -> None:
        run.leave([(result[0], None)])
        if run.stage == stage:
            runs.report_stage(stage, result[0])
        elif runs.under_way.stack:
            runs.under_way.stack[-1].sources.append(result[0].graph)

    return Patch(f"{_AOT}.graph_capture", path, start, end, PassRun.fail, imported=True)


def _partition_starts(fx_g: Any, *args: object, **kwargs: object) -> PassRun:
    return PassRun("partitioner", "partition").enter([fx_g])


def _partition_ends(run: PassRun, result: Any) -> None:
    run.leave([(run.sources[0], None), (result[0], "forward"), (result[1], "backward")])
    runs.report_stage("partition", result[0])
    runs.report_stage("partition", result[1])


def _about_to_apply(observer: object, pass_fn: Callable[..., Any]) -> None:
    runs.under_way.next_function = _name_of(pass_fn)


def _observed_pass_starts(observer: Any) -> None:
    name, function = observer.passname, None
    (function_name, is_users), runs.under_way.next_function = (
        runs.under_way.next_function or ("", False),
        None,
    )
    outer = runs.under_way.stack[-1] if runs.under_way.stack else None
    if is_users:
        function = function_name
    elif "custom" in name and function_name == torch_api.GROUP_BATCH_FUSION:
        name = function_name
    elif name == torch_api.UNNAMED_PATTERNS:
        if outer and (outer.observer is not None or outer.stage == "user"):
            return  # it is a part of the pass around it, which has a name
        name = _function_that_applies_patterns()
    stage = outer.stage if outer else str(observer.subsystem or "unknown").removesuffix("_passes")
    if name.startswith(_NUMBERED_PATTERNS):
        name = f"{stage.removesuffix('_passes')}_patterns"
    PassRun(name, stage, function, observer).enter(graphs_in(observer.gm))


def _function_that_applies_patterns() -> str:
    outside = (
        frame.f_code for frame in callers() if not frame.f_code.co_filename.startswith(OWN_DIR)
    )
    return next(code.co_name for code in outside if code.co_name != torch_api.APPLY_PATTERNS_FRAME)


def _observed_pass_ends(
    observer: Any, kind: object = None, error: BaseException | None = None, *_: object
) -> None:
    for run in runs.under_way.stack:
        if run.observer is observer:
            return run.leave_in_place(error)


def _lowering_starts(lowering: Any, *args: object, **kwargs: object) -> None:
    """Inductor also lowers graphs of its own, in order to time them. Those have no snapshot."""
    if (snapshot := snapshots.known.get(lowering.module.graph)) and snapshot.state:
        runs.compare_now(graphs_in(lowering.module))


PATCHES = (
    Patch(
        "torch.fx.subgraph_rewriter",
        "_replace_pattern",
        lambda gm, *args, **kwargs: users.start("replace_pattern", [gm]),
        lambda run, matches: users.end(run, run.roots, None),
        PassRun.fail,
    ),
    Patch(
        "torch._dynamo.output_graph",
        "OutputGraph.call_user_compiler",
        _backend_starts,
        _backend_ends,
        PassRun.fail,
    ),
    _aot("aot_dispatch_autograd_graph", "joint"),
    _aot("aot_dispatch_base_graph", "inference"),
    Patch(
        f"{_AOT}.graph_compile",
        "_aot_stage2a_partition",
        _partition_starts,
        _partition_ends,
        PassRun.fail,
    ),
    _stage("torch.export._trace", "_export", "export", "export"),
    _stage(
        "torch.export.exported_program",
        "ExportedProgram.run_decompositions",
        "run_decompositions",
        "run_decompositions",
    ),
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
)
