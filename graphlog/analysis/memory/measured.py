"""Every allocation of a profiled step, with its lifetime, its owner and its kind."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Mapping
from math import inf
from typing import NamedTuple, cast

from graphlog.analysis.memory.peak import INPUTS, Allocation, Peak, totals_over_time
from graphlog.analysis.memory.sizes import tensor_type
from graphlog.analysis.memory.tensors import Tensor
from graphlog.analysis.profile import shares
from graphlog.analysis.profile.executions import Execution
from graphlog.analysis.profile.join import BETWEEN_OPERATORS, Charge, Join
from graphlog.format import trace_marks
from graphlog.format.events import Owner, Place
from graphlog.logs.profiler_trace import Range
from graphlog.runtime.errors import ExitStatus, GraphlogError

_DEVICES = {0: "cpu", 1: "cuda", 6: "cuda", 12: "xpu"}  # by c10's number; 6 is HIP
_OLDER, _OUTSIDE = "(allocated before the step)", "(outside the model)"
_CUDA_BLOCK = 512  # the caching allocator rounds each size up to this

# By compile id, the saved tensors of its forward in their order.
SavedByCompile = Mapping[str | None, list[Tensor]]


class Mark(NamedTuple):
    range: Range
    role: str
    allocations: list[Allocation | None]  # None for an address on another device
    whose: str


class MeasuredStep:
    """It covers all the steps of a user's trace, and gives the largest."""

    def __init__(self, join: Join, saved_by_compile: SavedByCompile) -> None:
        self.join, trace = join, join.trace
        if not trace.allocations:
            message = f"{trace.path} has no allocations. Profile with profile_memory=True."
            raise GraphlogError(message, ExitStatus.NO_ANSWER)
        self.allocations: list[Allocation] = []
        self.marks: list[Mark] = []
        self.made_in: dict[Allocation, Charge] = {}
        self._charges: dict[int | str, list[Charge]] = {}
        for charge in sorted(join.on_cpu, key=lambda charge: charge.range.ts):
            self._charges.setdefault(charge.range.tid, []).append(charge)
        self._backwards = join.steps.backwards
        self._follow(self._events_of_the_device())
        self._classify()
        self._name_saved_tensors(saved_by_compile)
        self.totals = totals_over_time(self.allocations)

    def _events_of_the_device(self) -> list[Range]:
        """The model's device is the accelerator, or else the CPU, that allocates most."""
        sizes: Counter[tuple[int, int]] = Counter()
        for event in self.join.trace.allocations:
            sizes[event.args.device_type, event.args.device_id] += abs(event.args.size)
        kind, index = max(sizes, key=lambda device: (device[0] != 0, sizes[device]))
        self.device = _DEVICES.get(kind, "accelerator") + (f":{index}" if kind else "")
        events = self.join.trace.allocations
        return [e for e in events if (e.args.device_type, e.args.device_id) == (kind, index)]

    def _follow(self, events: list[Range]) -> None:
        live = self._older_tensors()
        # On an accelerator, each event has the allocator's total.
        before = events[0].args.total_allocated - events[0].args.size if self.device != "cpu" else 0
        unlisted = before - sum(each.bytes for each in live.values())
        self.allocations += live.values()
        for event in sorted([*events, *self.join.trace.tensor_marks], key=lambda each: each.ts):
            size, address = event.args.size, event.args.address
            if event.name.startswith(trace_marks.TENSORS):
                self._add_mark(event, live)
                continue
            if freed := live.pop(address, None):
                freed.end = event.ts
            elif size < 0 and unlisted >= -size:
                self.allocations.append(Allocation(-size, row=_OLDER, end=event.ts))
                unlisted += size
            if size > 0:
                live[address] = self._allocation(event)
                self.allocations.append(live[address])
        if unlisted > 0:
            self.allocations.append(Allocation(unlisted, row=_OLDER))

    def _older_tensors(self) -> dict[int, Allocation]:
        found = {}
        for tensor in self.join.trace.metadata.get("tensors", ()):
            if tensor["device"] != self.device:
                continue
            size, module = tensor["bytes"], tensor["module"]
            size = size if self.device == "cpu" else -(-size // _CUDA_BLOCK) * _CUDA_BLOCK
            kind = tensor["kind"]
            found[tensor["address"]] = older = Allocation(
                size, kind, description=tensor["description"]
            )
            if module is None:
                older.row = _OLDER
            else:
                older.owner = Owner(module=module) if module else Owner()
        return found

    def _add_mark(self, event: Range, live: dict[int, Allocation]) -> None:
        role, _, rest = event.name.removeprefix(trace_marks.TENSORS).partition(" ")
        listed, _, whose = rest.partition(" ")
        addresses = [int(each) for each in listed.split(",") if each.isdecimal()]
        if role != "freed":
            self.marks.append(Mark(event, role, [live.get(each) for each in addresses], whose))
        elif self.device == "cpu":
            for address in addresses:
                if address in live and live[address].start == -inf:
                    live.pop(address).end = event.ts

    def charge_at(self, thread: int | str, time: float) -> Charge | None:
        """Inductor allocates a kernel's results just before it, so they belong to that kernel."""
        charges = self._charges.get(thread, [])
        index = bisect_right(charges, time, key=lambda charge: charge.range.ts) - 1
        if index < 0 or charges[index].range.end + 1 < time:
            return None
        found = charges[index]
        if found.execution.kind == "inductor":
            later = (c for c in charges[index : index + 50] if c.execution is found.execution)
            return next((charge for charge in later if charge.call.shares[0].graph), found)
        return found

    def _allocation(self, event: Range) -> Allocation:
        allocation = Allocation(event.args.size, row=_OUTSIDE, start=event.ts)
        if (charge := self.charge_at(event.tid, event.ts)) is None:
            return allocation
        self.made_in[allocation] = charge
        share = charge.call.shares[-1]  # a fused kernel stores the result of its last node
        allocation.op = share.op or charge.range.name.replace(BETWEEN_OPERATORS, "")
        allocation.graph, allocation.node = share.graph, share.node
        allocation.owner = (
            cast(Owner, self._place(charge, event)) if share.owner is not None else None
        )
        if share.row != shares.OUTSIDE:
            allocation.row = share.row and f"({share.row.strip('()')})"
        elif line := self.join.trace.line_at(event.tid, event.ts):
            allocation.owner = cast(Owner, line)
        return allocation

    def _place(self, charge: Charge, event: Range) -> Place:
        """The log has the lines of compiled code. An eager backward has the line of its forward."""
        share, node = charge.call.shares[-1], charge.execution
        place: Place = share.owner or {}
        if share.graph:
            return place
        at = node.forward_operator if node.phase == shares.BACKWARD else event
        return place | self.join.trace.line_at(at.tid, at.ts) if at else place

    def _classify(self) -> None:
        has_marks = bool(self.join.trace.metadata)
        starts = [start for start, _ in self._backwards]
        for allocation, charge in self.made_in.items():
            execution, index = charge.execution, bisect_right(starts, allocation.start)
            step = self.join.steps.index_at(allocation.start)
            step_end = self.join.steps.kept[step].end if step is not None else inf
            if execution.row == shares.OPTIMIZER:
                kind = "optimizer" if allocation.end > step_end else "temporaries"
            elif (
                execution.phase == shares.RECOMPUTE
                or charge.call.shares[-1].phase == shares.RECOMPUTE
            ):
                kind = "activations"
            elif execution.in_backward:
                outlives = index and allocation.end > self._backwards[index - 1][1]
                kind = "gradients" if outlives and not has_marks else "temporaries"
            elif self._is_an_input(charge, index):
                kind = "other"
            else:
                is_kept = index < len(starts) and allocation.end > starts[index]
                kind = "activations" if is_kept else "temporaries"
            allocation.kind = kind
        for mark in self.marks:
            for given in filter(None, mark.allocations if mark.role == "inputs" else []):
                if given.kind == "other":
                    given.row = INPUTS
            for gradient in filter(None, mark.allocations if mark.role == "gradients" else []):
                gradient.kind, gradient.row = "gradients", None
                gradient.owner = (gradient.owner or Owner()) | {"module": mark.whose}

    def _is_an_input(self, charge: Charge, backwards_before: int) -> bool:
        """Whether it ran outside the model, before the model was called for this pass."""
        if charge.call.shares[0].row not in (shares.OUTSIDE, shares.DATA_LOADER):
            return False
        since = self._backwards[backwards_before - 1][1] if backwards_before else -inf
        calls = self.join.steps.calls
        return bool(calls) and bisect_left(calls, since) == bisect_left(calls, charge.range.ts)

    def _name_saved_tensors(self, saved_by_compile: SavedByCompile) -> None:
        """Inductor reuses memory without an event, so only the log knows what a buffer holds."""
        forwards: dict[str, Execution] = {
            str(each.range.args.sequence_nr): each
            for each in self.join.executions.all
            if each.range and each.kind == "autograd" and not each.is_backward
        }
        for mark in self.marks:
            forward = forwards.get(mark.whose) if mark.role == "saved" else None
            tensors = saved_by_compile.get(forward.compile_id, []) if forward else []
            if not forward or not forward.range or len(tensors) != len(mark.allocations):
                continue
            # Of several views of one buffer, the first names it.
            for allocation, tensor in reversed(list(zip(mark.allocations, tensors, strict=True))):
                if allocation and forward.range.ts <= allocation.start <= forward.range.end:
                    allocation.description = tensor_type(tensor.dtype, tensor.shape)
                    allocation.graph, allocation.node = tensor.graph, tensor.node
                    if tensor.owner:
                        owner = self.join.as_run_in(forward, cast(Owner, tensor.owner))
                        allocation.owner, allocation.row, allocation.op = owner, None, tensor.op

    def live_at(self, time: float) -> list[Allocation]:
        return [each for each in self.allocations if each.start <= time < each.end]

    def peak(self) -> Peak:
        steps, trace = self.join.steps, self.join.trace
        in_steps = [each for each in self.totals if steps.index_at(each[0]) is not None]
        time, _ = max(in_steps or self.totals, key=lambda each: each[1])
        peak = Peak(self.live_at(time), True, shares.FORWARD, {}, self.device, time)
        last = max(peak.live, key=lambda each: each.start, default=None)
        if last and (charge := self.made_in.get(last)):
            event = Range(ts=last.start, tid=charge.range.tid)
            peak.running = self._place(charge, event)
            if charge.execution.row == shares.OPTIMIZER:
                peak.phase = shares.OPTIMIZER
            elif charge.execution.in_backward or charge.call.shares[-1].phase != shares.FORWARD:
                peak.phase = shares.BACKWARD
        if self.device == "cpu" and not trace.metadata:
            peak.why_too_low = "a CPU trace lacks what was allocated before the profiler started"
            peak.notes.append(f"{peak.why_too_low}, such as the parameters")
        return peak

    def saved(self) -> list[Allocation]:
        """What the forward keeps for the backward, in the pass that keeps most."""
        marked = {each for m in self.marks if m.role == "saved" for each in m.allocations if each}
        activations = [each for each in self.made_in if each.kind == "activations"]
        passes = (
            [a for a in activations if a.start < start < a.end and (a.end <= end or a in marked)]
            for start, end in self._backwards
        )
        return max(passes, key=lambda found: sum(each.bytes for each in found), default=[])
