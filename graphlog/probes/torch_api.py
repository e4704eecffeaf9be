"""What the probes assume about PyTorch's private code, apart from the functions that they patch.

The probes recognise much by name: a frame on the stack, a timer, an autograd node. If PyTorch
renames one, nothing raises, and events silently go missing. So every such name is here, and
`graphlog doctor` checks each of them. Most are checked by a program in `trials.py`. Those that only
a whole Inductor compile would reach are listed in `IN_SOURCE`.
"""

from __future__ import annotations

import os
import re
import sys
from types import BuiltinFunctionType, CodeType
from typing import Any

import torch
from torch.fx import traceback as fx_traceback

TORCH_DIR = os.path.dirname(torch.__file__) + os.sep
IN_SOURCE: list[tuple[str, str]] = []  # a file of PyTorch, and a text that must be in it


def _function(file: str, name: str) -> str:
    IN_SOURCE.append((file, f"def {name}("))
    return name


def _string(file: str, text: str) -> str:
    IN_SOURCE.append((file, f'"{text}"'))
    return text


# Autograd. Both functions answer for the calling thread.

next_sequence_nr = torch._C._autograd._get_sequence_nr
current_autograd_node = torch._C._current_autograd_node
NO_NUMBER = 2**63  # AccumulateGrad has no real sequence number, and reports one at least this large
# Python code that is called within this frame is a hook or a backward().
ENGINE_FRAME = "_engine_run_backward"


def forward_code_of(ctx: Any) -> object:
    """The code of the forward() of the autograd.Function that `ctx` is for, or None if that is not
    Python code.
    """
    return getattr(ctx._forward_cls.forward, "__code__", None)


def is_accumulate_grad(node_name: str) -> bool:
    return node_name.endswith("::AccumulateGrad")


def is_copy_slices(node_name: str) -> bool:
    return "CopySlices" in node_name


def is_as_strided_backward(node_name: str) -> bool:
    return node_name.startswith("AsStridedBackward")


def is_reentrant_checkpoint(node_name: str) -> bool:
    """Libraries that have a reentrant checkpoint of their own name it as PyTorch does."""
    return "CheckpointFunction" in node_name


def compiled_autograd_is_on() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return getattr(module, "compiled_autograd_enabled", False)


def aot_node_prefix(aot_id: int, reuse: int) -> str:
    """What compiled autograd puts before the name of each node that it takes from an AOT backward
    graph.
    """
    return f"aot{aot_id}_{reuse}_" if reuse else f"aot{aot_id}_"


# Tracing

INHERITED_FIELDS = frozenset(
    {"stack_trace", "autograd_backward", *torch.fx.proxy._COPY_META_FIELDS}
)
# 2.10 has no such source.
is_preserving_seq_nr = getattr(fx_traceback, "_is_preserving_node_seq_nr", lambda: False)
# A key in the `meta` of a view that functionalization made again.
REGENERATED = "is_functional_regenerated"
TRACE_FRAME = "trace"
INTERPRETER_FRAME = _function("fx/interpreter.py", "run_node")
COMPILED_AUTOGRAD_FRAME = "begin_capture"
DYNAMO_TRACER = "SubgraphTracer"
NN_DIR = TORCH_DIR + "nn" + os.sep

# The purpose of a graph, by the function that asks for the trace.
PURPOSE_BY_CALLER = {
    "aot_dispatch_autograd_graph": "joint",
    "aot_dispatch_base_graph": "inference",
    "_export_to_aten_ir_make_fx": "export",
    "trace_subgraph": "subgraph",
    "trace_subgraph_custom_decomp": "subgraph",  # in the newer versions only
}
# The files between Tracer.trace and the code that asked for the trace.
TRACER_FILES = tuple(
    TORCH_DIR + name for name in ("fx", "_compile.py", "_dynamo/eval_frame.py", "utils")
)


def is_pattern_matcher(code: CodeType) -> bool:
    return code.co_filename.endswith("pattern_matcher.py")


def is_tracer_trace(code: CodeType) -> bool:
    return code.co_name == TRACE_FRAME and code.co_filename.endswith("_symbolic_trace.py")


def is_varargs_shim(code: CodeType) -> bool:
    """make_fx wraps a function that takes `*args` in a lambda, which it makes with eval."""
    return code.co_filename == "<string>" and code.co_name == "<lambda>"


def is_backward_tag(meta: dict[str, Any]) -> bool:
    return meta.get("partitioner_tag") == "is_backward"


def is_builtin_op(node: Any) -> bool:
    """Whether the node is one op that runs none of the user's code, as a custom op or a
    module may.
    """
    if type(node.target) in (str, BuiltinFunctionType):
        return bool(node.op != "call_module")
    return getattr(node.target, "__module__", None) in (
        "torch.nn.functional",
        "torch._ops.aten",
        "torch._ops.prims",
    )


_CALLBACK_FLAG = "callback_set"
IN_SOURCE.append(("_functorch/_aot_autograd/logging_utils.py", f"global {_CALLBACK_FLAG}"))


def backward_state_that_is_set() -> list[str]:
    """The global state that should be set only while a backward is being traced."""
    context = fx_traceback.current_meta
    found = [
        key
        for key in ("grad_fn_seq_nr", "partitioner_tag", "autograd_backward")
        if context.get(key)
    ]
    if fx_traceback.GRADIENT_ACC_SPECIAL_STACK in (context.get("stack_trace") or ""):
        found.append("stack_trace")
    if fx_traceback.current_replay_node is not None:
        found.append("current_replay_node")
    if getattr(
        sys.modules.get("torch._functorch._aot_autograd.logging_utils"), _CALLBACK_FLAG, False
    ):
        found.append(_CALLBACK_FLAG)
    return found


# How Dynamo starts the path of a module, and how that path passes through a wrapper around a
# module's forward.
MODULE_PATH_PREFIXES = re.compile(
    r"^(?:L\['(?:self|fn)'\]|L\['args'\]\[0\]|[LG](?=\[))"
    r"|\.forward(?:\.(?:__closure__(?:\[\d+\]|\.\d+)\.cell_contents|__wrapped__|func))*\.__self__"
)

# Compiles

# Our name for a phase, by the name under which PyTorch times it.
PHASE_BY_TIMER = {
    "bytecode_tracing": "dynamo",
    "backend_compile": "backend",
    "create_aot_dispatcher_function": "aot_autograd",
    "build_guards": "guards",
    "entire_backward_compile": "backward",
    "compiled_autograd": "compiled_autograd",
    _string("_inductor/compile_fx.py", "_recursive_pre_grad_passes"): "pre_grad_passes",
    _string("_inductor/compile_fx.py", "_recursive_joint_graph_passes"): "joint_passes",
    _string("_inductor/compile_fx.py", "inductor_compile"): "inductor",
    _string("_inductor/compile_fx.py", "_recursive_post_grad_passes"): "post_grad_passes",
    _string("_inductor/graph.py", "GraphLowering.run"): "lowering",
    _string("_inductor/graph.py", "GraphLowering.codegen"): "codegen",
    _string("_inductor/graph.py", "PyCodeCache.load_by_key_path"): "build_kernels",
}
_BYPASS_COUNTER = _string("_functorch/_aot_autograd/autograd_cache.py", "autograd_cache_bypass")
_RESTART = "RestartAnalysis"
IN_SOURCE.append(("_dynamo/exc.py", f"class {_RESTART}("))


# The config options that turn on a cache of whole compiles. Kernels that were built before are
# still reused.
CACHE_OPTIONS = (
    ("torch._dynamo.config", "caching_precompile"),
    ("torch._functorch.config", "enable_autograd_cache"),
    ("torch._functorch.config", "enable_remote_autograd_cache"),
    ("torch._inductor.config", "fx_graph_cache"),
    ("torch._inductor.config", "fx_graph_remote_cache"),
)
IN_SOURCE += [
    (f"{module.split('.')[1]}/config.py", f"\n{option}") for module, option in CACHE_OPTIONS
]
IN_SOURCE.append(("utils/_config_module.py", "return config.env_value_force"))
# Among the options of an Inductor compile.
IS_BACKWARD_OPTION = _string("_inductor/compile_fx.py", "is_backward")


def force_config(config: Any, option: str, value: object) -> object:
    """Overrides whatever the program sets.

    Returns the former override, which can be given here to undo this one.
    """
    entry = config._config[option]
    before, entry.env_value_force = entry.env_value_force, value
    return before


def dynamo_cache_is_on() -> bool:
    return getattr(sys.modules.get("torch._dynamo.config"), "caching_precompile", False)


def aot_cache_bypasses() -> int:
    return int(
        sys.modules["torch._dynamo.utils"].counters.get("aot_autograd", {}).get(_BYPASS_COUNTER, 0)
    )


def is_dynamo_restart(error: BaseException | None) -> bool:
    return _RESTART in type(error).__name__


# Saved tensors

# It returns a view, although its schema does not say so.
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
# make_fx numbers them.
PARAMETER_ATTRIBUTE = _string("fx/experimental/proxy_tensor.py", "_param_constant")
# Takes a graph, a name, operands.
NESTED_REGION = _string("_higher_order_ops/invoke_subgraph.py", "invoke_subgraph")
IN_SOURCE += [
    ("_functorch/_aot_autograd/schemas.py", "static_input_indices: list[int]"),
    ("_inductor/graph.py", "def get_allocation_storage_size("),
    ("_inductor/ir.py", "class InvokeSubgraph("),
    ("_inductor/ir.py", "def get_inputs_that_alias_output("),
    ("_inductor/codegen/wrapper.py", "reused_as: BufferLike"),
]


def storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def traced_values(shape_env: Any) -> Any:
    """By symbol, for the dynamic sizes that do not depend on data. Reading them adds no guard."""
    return (
        shape_env.backed_var_to_val
        if hasattr(shape_env, "backed_var_to_val")
        else shape_env.var_to_val
    )


def has_saved_tensor_hooks_outside_graph() -> bool:
    """AOTAutograd puts hooks that are graph modules into the graph.

    Any others run after the compiled forward.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and not isinstance(hooks[0], torch.fx.GraphModule)


# Passes

TRACER_FILE = torch.fx.proxy.__file__
NODE_COPY_FRAME = _function("fx/graph.py", "node_copy")
# A pass makes a node through these files and functions. The frame that comes next is the pass
# itself.
GRAPH_EDITING_FILES = tuple(
    f"{TORCH_DIR}fx/{name}.py" for name in ("graph", "proxy", "node", "interpreter")
)
GRAPH_EDITING_FRAMES = frozenset({
    INTERPRETER_FRAME,
    "tracked_create_node",  # in the newer versions only
    _function("_inductor/pattern_matcher.py", "replace_with_graph"),
    _function("_inductor/pattern_matcher.py", "replace_by_example"),
    _function("_inductor/fx_passes/reinplace.py", "graph_call_function"),
})  # fmt: skip
# How such a table is observed.
UNNAMED_PATTERNS = _string("_inductor/pattern_matcher.py", "pattern_matcher")
APPLY_PATTERNS_FRAME = _function("_inductor/pattern_matcher.py", "apply")
# PyTorch runs this pass of its own under the name of the users' hook.
GROUP_BATCH_FUSION = _function(
    "_inductor/fx_passes/group_batch_fusion.py", "group_batch_fusion_passes"
)


def is_write_back(target: str) -> bool:
    """Whether AOTAutograd uses this op to write a changed value back into an input."""
    return target.startswith(("aten.copy_.", "aten.copy.", "aten.set_.")) or "_scatter." in target


# Generated code


def _class(file: str, name: str) -> str:
    IN_SOURCE.append((file, f"class {name}("))
    return name


# Inductor's external kernels that call no operator, and the one that runs a subgraph exactly once.
SILENT_EXTERN_KERNELS = frozenset(
    _class("_inductor/ir.py", name) for name in ("MultiOutput", "AssertScalar")
)
INVOKE_SUBGRAPH = _class("_inductor/ir.py", "InvokeSubgraph")
# The wrapper finishes this kernel's reduction with ordinary operators.
MIX_ORDER_REDUCTION = _class("_inductor/scheduler.py", "FusedMixOrderReductions")
MULTI_KERNEL_PREFIX = "multi_kernel_"  # it picks one of several kernels when it first runs
IN_SOURCE.append(("_inductor/codegen/multi_kernel.py", f'f"{MULTI_KERNEL_PREFIX}'))
# The functions in `extern_kernels` that are not named after the operator that they call.
OPERATOR_BY_EXTERN_KERNEL = {_function("_inductor/kernel/mm.py", "bias_addmm"): "addmm"}
# The ranges that `graphlog profile` looks for in a profiler trace.
IN_SOURCE.append(("_inductor/output_code.py", "## Call CompiledFxGraph "))
IN_SOURCE.append(("_dynamo/convert_frame.py", "Torch-Compiled Region: "))
# How `run --profile` sees a compile.
IN_SOURCE.append(("_dynamo/utils.py", "compilation_time_metrics[key] = []"))
