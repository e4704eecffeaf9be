"""Finds the places in a trace where a compiled graph ran, from the ranges that PyTorch puts around
it.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from graphlog.format.events import CPP_TEMPLATE
from graphlog.format.trace_marks import CALLED_IN
from graphlog.logs.profiler_trace import Range, Trace
from graphlog.runtime.errors import GraphlogError

_REGION = "Torch-Compiled Region: "
_INDUCTOR = "## Call CompiledFxGraph "
# The ranges that `enrich_profiler_metadata` puts around a graph and each of its nodes.
_FX_MARK = "## "
_FORWARD, _BACKWARD = "CompiledFunction", "CompiledFunctionBackward"
_ENGINE = "autograd::engine::evaluate_function: "
_STEP, _OPTIMIZER_STEP = "ProfilerStep#", "Optimizer.step#"
_COLLECTIVES = (
    "c10d::",
    "_c10d_functional",
    "c10d_functional::",
    "record_param_comms",
    "gloo:",
    "nccl:",
)
_COLLECTIVE_KERNELS = ("nccl", "rccl", "void nccl", "msccl")
_CPP_PREFIX = re.compile(r"^graph_\d+_(?=cpp_)")
_CPP_TEMPLATE = re.compile(r"graph_\d+_(\w+_)?kernel")
_MAX_NESTING = 200


@dataclass
class Execution:
    """Operators that ran one after another, in one range of the trace."""

    # `inductor`; `autograd` for another backend's forward or backward; `region` or `eager` for the
    # rest.
    kind: str
    range: Range | None = None
    compile_id: str | None = None
    is_backward: bool | None = None  # None where the trace does not say which graph it is
    cache_key: str | None = None
    # Whether the autograd engine was running, as it is when it recomputes a forward.
    in_backward: bool = False
    sequence_nr: int | None = None  # links a backward to its forward
    # Names around it that may be a module's path; the innermost is last.
    marks: list[str] = field(default_factory=list)
    operators: list[Range] = field(default_factory=list)
    inner: list[Execution] = field(default_factory=list)


def operator_name(operator: Range) -> str:
    if not operator.name.startswith("graph_"):
        return operator.name
    return (
        CPP_TEMPLATE
        if _CPP_TEMPLATE.fullmatch(operator.name)
        else _CPP_PREFIX.sub("", operator.name)
    )


def is_collective(operator: Range) -> bool:
    return operator.name.startswith(_COLLECTIVES)


def is_collective_kernel(kernel: Range) -> bool:
    return kernel.name.startswith(_COLLECTIVE_KERNELS)


def is_graph_launch(operator: Range) -> bool:
    return operator.is_launch and "GraphLaunch" in operator.name


class Executions:
    """Every operator of a trace that no other operator called, in exactly one execution."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.all: list[Execution] = []
        self._steps: set[str] = set()  # the profiler's own marks, if it has a schedule
        self._optimizer_steps: Counter[str] = Counter()  # by optimizer
        for ranges in trace.threads:
            self._visit(ranges, self._begin(Execution("eager")), 0)
        forwards = {e.sequence_nr: e for e in self.all if e.is_backward is False}
        for execution in self.all:
            is_linked = execution.is_backward and execution.sequence_nr is not None
            if is_linked and (forward := forwards.get(execution.sequence_nr)):
                execution.compile_id, execution.marks = forward.compile_id, forward.marks

    @property
    def marked_steps(self) -> int:
        """0 if neither the profiler nor an optimizer has marked any."""
        return len(self._steps) or min(self._optimizer_steps.values(), default=0)

    def _note_step(self, mark: Range) -> None:
        if mark.name.startswith(_OPTIMIZER_STEP):
            self._optimizer_steps[mark.name] += 1
        elif mark.name.startswith(_STEP) and any(
            not each.is_launch or each.children for each in mark.children
        ):
            # A profiler that ends just after its step() leaves an empty one.
            self._steps.add(mark.name)

    def _begin(self, execution: Execution) -> Execution:
        self.all.append(execution)
        return execution

    def _visit(self, ranges: Sequence[Range], current: Execution, depth: int) -> None:
        if depth > _MAX_NESTING:
            raise GraphlogError(
                f"{self._trace.path} has ranges nested more than {_MAX_NESTING} deep"
            )
        for each in ranges:
            name = each.name
            if name.startswith("aten::") or is_collective(each):
                current.operators.append(each)
            elif name.startswith(CALLED_IN):
                current.marks = [name.removeprefix(CALLED_IN)]
            elif inner := _started_by(each, current):
                current.inner.append(inner)
                self._visit(each.children, self._begin(inner), depth + 1)
            elif each.is_annotation or name.startswith(_FX_MARK) or any(_holds_compiled_code(each)):
                self._note_step(each)
                marks, current.marks = current.marks, [*current.marks, name]
                self._visit(each.children, current, depth + 1)
                current.marks = marks
            elif not each.is_launch or each.children:
                current.operators.append(each)


def _started_by(each: Range, outer: Execution) -> Execution | None:
    name = each.name
    inner = Execution("eager", each, in_backward=outer.in_backward, marks=outer.marks)
    if name.startswith(_REGION):
        return replace(
            inner, kind="region", compile_id=name.removeprefix(_REGION).partition("_")[0]
        )
    if name.startswith(_ENGINE):
        return replace(inner, in_backward=True)
    if name in (_FORWARD, _BACKWARD):
        compile_id = outer.compile_id if name == _FORWARD else None
        inner = replace(
            inner, kind="autograd", compile_id=compile_id, sequence_nr=each.args.sequence_nr
        )
        return replace(inner, is_backward=name == _BACKWARD)
    if name.startswith(_INDUCTOR):
        key = name.removeprefix(_INDUCTOR).removesuffix(" ##")
        inner = replace(
            inner,
            kind="inductor",
            cache_key=None if key == "None" else key,
            compile_id=outer.compile_id,
        )
        return replace(inner, is_backward=outer.is_backward, sequence_nr=outer.sequence_nr)
    return None


def _holds_compiled_code(outer: Range) -> Iterator[bool]:
    """As an autograd.Function does that wraps a compiled one, or a checkpoint that runs
    one again.
    """
    waiting = list(outer.children)
    while waiting:
        each = waiting.pop()
        yield each.name.startswith((_REGION, _INDUCTOR, _FORWARD))
        if not each.name.startswith("aten::"):
            waiting += each.children
