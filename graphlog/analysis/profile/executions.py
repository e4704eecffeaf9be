"""Divides each thread of a trace by what was running: a module, a compiled graph, a node of the
backward, the optimizer and so on.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from graphlog.analysis.profile import shares
from graphlog.format import trace_marks
from graphlog.format.events import CPP_TEMPLATE, Owner
from graphlog.logs.profiler_trace import PYTHON_MODULE, Range, Trace
from graphlog.runtime.errors import GraphlogError

_REGION = "Torch-Compiled Region: "
_INDUCTOR = "## Call CompiledFxGraph "
_FX_MARK = "## "  # `enrich_profiler_metadata` puts these around a graph and each of its nodes
_FORWARD, _BACKWARD = "CompiledFunction", "CompiledFunctionBackward"
_ENGINE = "autograd::engine::evaluate_function: "
_ROWS = {
    trace_marks.OPTIMIZER: shares.OPTIMIZER,
    "Optimizer.zero_grad#": shares.OPTIMIZER,
    "TorchDynamo Cache Lookup": shares.GUARDS,
    "enumerate(DataLoader)#": shares.DATA_LOADER,
    "CachingAutotuner.": shares.AUTOTUNING,
    "InductorBenchmarker.": shares.AUTOTUNING,
    "TritonBenchmarker.": shares.AUTOTUNING,
    f"{_ENGINE}torch::autograd::AccumulateGrad": shares.ACCUMULATION,
}
_ROW_PREFIXES = tuple(_ROWS)
_STARTS = (_REGION, _INDUCTOR, _FORWARD, trace_marks.MODULE, PYTHON_MODULE)
_WRAPPERS = ("OptimizedModule", "GraphModule", "<lambda>", "DistributedDataParallel")
_COLLECTIVES = (
    *("c10d::", "_c10d_functional", "c10d_functional::", "symm_mem::"),
    *("record_param_comms", "gloo:", "nccl:", "xccl:"),
)
_COLLECTIVE_KERNELS = ("nccl", "rccl", "void nccl", "msccl")
_CPP_PREFIX = re.compile(r"^graph_\d+_(?=cpp_)")
_CPP_TEMPLATE = re.compile(r"graph_\d+_(\w+_)?kernel")
_MAX_NESTING = 200


@dataclass(eq=False)
class Execution:
    """Operators that ran one after another, in one range of the trace."""

    # `inductor`, or `autograd` for another backend's forward or backward; Dynamo's `region`; the
    # call of a `module`; a whole `backward`, or a `node` of one; an optimizer's `update`; `eager`.
    kind: str
    range: Range | None = None
    outer: Execution | None = None
    module: Owner | None = None  # the innermost one
    has_path: bool = False  # whether `module` is a path in the model, and not just `Linear_3`
    row: str | None = None  # if all its time goes to a row such as the optimizer's
    phase: str = shares.FORWARD
    compile_id: str | None = None
    is_backward: bool | None = None  # None where the trace does not say which graph it is
    cache_key: str | None = None
    # Names around it that may be a module's path; the innermost is last.
    marks: list[str] = field(default_factory=list)
    operators: list[Range] = field(default_factory=list)
    inner: list[Execution] = field(default_factory=list)
    forward: Execution | None = None  # for a node of the backward, what ran its forward
    forward_operator: Range | None = None
    optimizer: str = ""  # the class of the one that it is an update of

    @property
    def in_backward(self) -> bool:
        return self.phase != shares.FORWARD

    def within(self, kind: str, range: Range) -> Execution:
        return Execution(
            kind, range, self, self.module, self.has_path, self.row, self.phase, marks=self.marks
        )


def operator_name(operator: Range) -> str:
    """A launch that no operator holds goes by the name of its kernel."""
    if operator.is_launch and len(operator.children) == 1 and not is_graph_launch(operator):
        return operator.children[0].name
    if not operator.name.startswith("graph_"):
        return operator.name
    is_template = _CPP_TEMPLATE.fullmatch(operator.name)
    return CPP_TEMPLATE if is_template else _CPP_PREFIX.sub("", operator.name)


def is_collective(name: str) -> bool:
    return name.startswith(_COLLECTIVES)


def is_collective_kernel(name: str) -> bool:
    return name.startswith(_COLLECTIVE_KERNELS)


def is_graph_launch(operator: Range) -> bool:
    return operator.is_launch and "GraphLaunch" in operator.name


class Executions:
    """Every operator of a trace that no other operator called, in exactly one execution.

    `optimizers` has the class of each compiled optimizer, by compile id.
    """

    def __init__(self, trace: Trace, optimizers: Mapping[str, str]) -> None:
        self._trace, self._optimizers = trace, optimizers
        self.all: list[Execution] = []
        self.threads: list[Execution] = []
        self.profiler_steps: list[Range] = []
        # What ran each forward operator, by whether that was within a backward and by its number.
        self._forwards: dict[tuple[bool, int], tuple[Execution, Range]] = {}
        self._first_forward_thread: int | None = None
        # A forward comes before its backward, which may be on a thread that begins later.
        for ranges in sorted(trace.threads, key=_main_thread_first):
            self.threads.append(Execution("eager"))
            self.all.append(self.threads[-1])
            self._visit(ranges, self.threads[-1], 0)

    def _visit(self, ranges: Sequence[Range], current: Execution, depth: int) -> None:
        if depth > _MAX_NESTING:
            path = self._trace.path
            raise GraphlogError(f"{path} has ranges nested more than {_MAX_NESTING} deep")
        for each in ranges:
            name = each.name
            if name.startswith("aten::") or is_collective(name):
                self._add_operator(each, current)
            elif name.startswith(trace_marks.CALLED_IN):
                current.marks = [name.removeprefix(trace_marks.CALLED_IN)]
            elif inner := self._started_by(each, current):
                current.inner.append(inner)
                self.all.append(inner)
                self._note_forward(each, inner)
                self._visit(each.children, inner, depth + 1)
            elif _is_only_a_wrapper(each, current):
                if name.startswith(trace_marks.STEP):
                    self.profiler_steps.append(each)
                self._note_forward(each, current)
                marks, current.marks = current.marks, [*current.marks, name]
                self._visit(each.children, current, depth + 1)
                current.marks = marks
            elif not each.is_launch or each.children or "Synchronize" in name:
                self._add_operator(each, current)

    def _add_operator(self, operator: Range, execution: Execution) -> None:
        execution.operators.append(operator)
        if operator.args.sequence_nr is not None:
            for each in operator.with_descendants():
                self._note_forward(each, execution)

    def _note_forward(self, each: Range, execution: Execution) -> None:
        """Operators that need no gradient share the number of the next one, so the last counts."""
        is_forward = not each.args.forward_thread and not each.name.startswith((_ENGINE, _BACKWARD))
        if is_forward and each.args.sequence_nr is not None:
            self._forwards[execution.in_backward, each.args.sequence_nr] = execution, each

    def _forward_of(self, node: Range) -> tuple[Execution, Range] | None:
        """Each thread counts for itself, and a checkpoint's second forward may run on another."""
        # If a hook runs first, only the range of the node's own function has the number.
        name = node.name.removeprefix(_ENGINE)
        node = next((each for each in node.children if each.name == name), node)
        if (number := node.args.sequence_nr) is None:
            return None
        if self._first_forward_thread is None:
            self._first_forward_thread = node.args.forward_thread
        was_recomputed = node.args.forward_thread != self._first_forward_thread
        found = self._forwards.get((was_recomputed, number))
        return found or self._forwards.get((not was_recomputed, number))

    def _started_by(self, each: Range, outer: Execution) -> Execution | None:
        name = each.name
        if name.startswith(_ROW_PREFIXES):
            inner = outer.within("eager", each)
            inner.row = outer.row or next(_ROWS[key] for key in _ROWS if name.startswith(key))
            if name.startswith(_ENGINE):
                inner.kind, inner.phase = "node", shares.BACKWARD
            elif name.startswith(trace_marks.OPTIMIZER) and not outer.row:
                inner.kind, inner.optimizer = "update", name.partition("#")[2].partition(".")[0]
            return inner
        if name.startswith(_ENGINE):
            inner = replace(outer.within("node", each), phase=shares.BACKWARD, module=None)
            if found := self._forward_of(each):
                forward, inner.forward_operator = found
                inner.forward, inner.module, inner.has_path = (
                    forward,
                    forward.module,
                    forward.has_path,
                )
                inner.marks, inner.compile_id = forward.marks, forward.compile_id
            return inner
        if name == trace_marks.BACKWARD:
            return replace(outer.within("backward", each), phase=shares.BACKWARD)
        if name.startswith((trace_marks.MODULE, PYTHON_MODULE)):
            return _call_of_module(each, outer)
        if name.startswith(_REGION):
            inner = outer.within("region", each)
            inner.compile_id = name.removeprefix(_REGION).partition("_")[0]
            if not outer.row and (optimizer := self._optimizers.get(inner.compile_id)):
                inner.kind, inner.row, inner.optimizer = "update", shares.OPTIMIZER, optimizer
            return inner
        if name in (_FORWARD, _BACKWARD):
            inner = outer.within("autograd", each)
            inner.is_backward, inner.compile_id = name == _BACKWARD, outer.compile_id
            # A checkpoint runs a forward again, within another graph's backward.
            if name == _FORWARD and outer.kind == "node":
                inner.compile_id = None
            return inner
        if name.startswith(_INDUCTOR):
            inner = outer.within("inductor", each)
            key = name.removeprefix(_INDUCTOR).removesuffix(" ##")
            inner.cache_key = None if key == "None" else key
            inner.is_backward, inner.compile_id = outer.is_backward, outer.compile_id
            return inner
        return None


def _call_of_module(each: Range, outer: Execution) -> Execution | None:
    inner = outer.within("module", each)
    inner.phase = shares.RECOMPUTE if outer.in_backward else shares.FORWARD
    if each.name.startswith(trace_marks.MODULE):
        path, _, kind = each.name.removeprefix(trace_marks.MODULE).rpartition(" (")
        inner.module = Owner(module=path) if path else Owner()
        inner.module["module_class"], inner.has_path = kind.removesuffix(")"), True
        return inner
    name = each.name.removeprefix(PYTHON_MODULE)
    if name.startswith(_WRAPPERS) or outer.kind in ("autograd", "inductor"):
        return None
    inner.module = Owner(module=name, module_class=name.rpartition("_")[0] or name)
    return inner


def _is_only_a_wrapper(each: Range, current: Execution) -> bool:
    """Whether the operators within a range count, and not the range itself."""
    if each.is_annotation or each.name.startswith((_FX_MARK, PYTHON_MODULE)):
        return True
    # Such as `AddmmBackward0`, or an autograd.Function.
    is_eager = current.kind not in ("autograd", "inductor")
    if is_eager and "::" not in each.name.removeprefix("torch::autograd::"):
        return any(
            child.cat == "cpu_op" or child.name.startswith(_STARTS) for child in each.children
        )
    return any(inner.name.startswith(_STARTS) for inner in each.with_descendants())


def _main_thread_first(thread: Sequence[Range]) -> tuple[bool, float]:
    own = [each for each in thread if not each.name.startswith((_ENGINE, *_COLLECTIVES))]
    has_steps = any(each.name.startswith(trace_marks.STEP) for each in own)
    return not has_steps, -sum(each.dur for each in own if not each.is_launch)
