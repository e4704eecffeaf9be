"""What `memory` prints. The report shows the same sentences."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.memory.answer import MEASURE, Memory
from graphlog.analysis.memory.fit import Advice, Plan
from graphlog.analysis.memory.peak import KINDS, Allocation, Peak
from graphlog.analysis.memory.sizes import exact_size
from graphlog.format.attributions import module_family
from graphlog.reporters.text import breakdown, saved
from graphlog.reporters.text.breakdown import DEFAULT_LIMIT, duration
from graphlog.reporters.text.table import table
from graphlog.runtime.sizes import size
from graphlog.runtime.stderr import printable

_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_REMEDIES = {
    "optimizer": "a sharded or 8-bit optimizer keeps less state",
    "parameters": "shard them with FSDP, or keep them in lower precision",
    "gradients": "shard them with FSDP, or run the optimizer during the backward",
    "activations": "use a smaller micro-batch with gradient accumulation, or a chunked loss",
    "temporaries": "use a smaller micro-batch, a chunked loss for the logits, or a fused optimizer",
    "other": "free the tensors that the program keeps from before the step",
}


def render(
    memory: Memory, grouping: Grouping, against: Memory | None = None, limit: int = DEFAULT_LIMIT
) -> str:
    if memory.advice:
        return _text([headline(memory), *advice_blocks(memory.advice)])
    blocks: list[list[str]] = []
    if peak := memory.peak:
        before = memory.comparable_peak(against)
        rows_before = before.breakdown(grouping) if before else None
        blocks = [
            headline(memory, before),
            breakdown.render(peak.breakdown(grouping), size, rows_before, limit),
            _largest(peak, max(limit // 2, 1)),
            [f"note: {note}" for note in peak.notes],
        ]
    rest = saved.render(memory.saved, grouping, against.saved if against else None, limit)
    hint = [] if memory.step else [f"note: {MEASURE}"]
    return "\n\n".join(filter(None, [_text(blocks), "\n".join([rest, *hint])]))


def _text(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def headline(memory: Memory, before: Peak | None = None) -> list[str]:
    if (peak := memory.peak) is None:
        return []
    title = "Peak of a step" if peak.is_measured else "Predicted peak of forward and backward"
    where = wording.module_of(peak.running) if "module" in peak.running else ""
    where += f" at {line}" if (line := wording.line_of(peak.running)) else ""
    during = f"in the {peak.phase}"
    during += f" of {where}" if "module" in peak.running else where
    device = f" on {peak.device}" if peak.device else ""
    lines = [f"{title}: {exact_size(peak.bytes)}{device}, {during}"]
    if before:
        changes = {kind: peak.kinds[kind] - before.kinds[kind] for kind in KINDS}
        causes = sorted(filter(changes.get, KINDS), key=lambda kind: -abs(changes[kind]))
        listed = ", ".join(f"{kind} {_signed(changes[kind])}" for kind in causes)
        difference = peak.bytes - before.bytes
        verb = "rose" if difference > 0 else "fell"
        moved = f"{verb} by {size(abs(difference))}" if difference else "has not changed"
        lines.insert(
            0, f"The peak {moved} from {size(before.bytes)}" + (f": {listed}" if listed else "")
        )
    kinds = peak.kinds.largest_first()
    lines.append(", ".join(f"{kind} {size(count)}" for kind, count in kinds.items() if count))
    if len(memory.peaks) > 1:
        ranks = sorted(memory.peaks, key=lambda rank: -memory.peaks[rank])
        each = [f"rank {rank} {size(memory.peaks[rank])}" for rank in ranks]
        lines.append(f"This is rank {ranks[0]}, whose peak is the highest: {wording.some(each, 8)}")
    return lines


def _signed(count: float) -> str:
    return ("+" if count > 0 else "-") + size(abs(count))


def _largest(peak: Peak, limit: int) -> list[str]:
    """The same tensor of several layers takes one row."""
    groups: dict[tuple[int, str, str, str, str], list[Allocation]] = {}
    for each in peak.largest_first:
        line = wording.line_of(each.owner or {})
        key = (each.bytes, each.kind, each.description or each.op, module_family(each.module), line)
        groups.setdefault(key, []).append(each)
    rows = [["size", "count", "kind", "largest tensors", "module", "line"]]
    for key, group in list(groups.items())[:limit]:
        module = key[3] if len({each.module for each in group}) > 1 else group[0].module
        rows.append([size(group[0].bytes), *map(str, (len(group), *key[1:3], module, key[4]))])
    return list(table(rows, right_aligned=(0, 1)))


def advice_blocks(advice: Advice) -> list[list[str]]:
    rows = [["predicted peak", "added time", "checkpoint"]]
    rows += [[size(each.peak), _added(each), modules_of(each)] for each in advice.trade_off]
    code = code_for(advice.plan) if advice.plan and advice.plan.modules else []
    return [list(verdict(advice)), code, list(table(rows, right_aligned=(0, 1), max_width=72))]


def _added(plan: Plan) -> str:
    return duration(plan.added_time) if plan.modules else "-"


def modules_of(plan: Plan) -> str:
    """Such as `layers.0-3,7.mlp`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    names = []
    for module in plan.modules:
        parts = module.split(".")
        place = next((i for i, part in enumerate(parts) if part.isdecimal()), None)
        if place is None:
            names.append(module)
        else:
            around = (
                "".join(f"{p}." for p in parts[:place]),
                "".join(f".{p}" for p in parts[place + 1 :]),
            )
            numbers.setdefault(around, []).append(int(parts[place]))
    for (before, after), found in numbers.items():
        names.append(before + wording.ranks(found).partition(" ")[2] + after)
    return ", ".join(names) or "nothing"


def verdict(advice: Advice) -> Iterator[str]:
    if advice.limit is None:
        return
    limit, plan, lowest = size(advice.limit), advice.plan, advice.trade_off[-1]
    if plan and not plan.modules:
        yield f"The step already fits in {limit}."
    elif plan:
        yield (
            f"To fit in {limit}, checkpoint {modules_of(plan)}. The predicted peak is "
            f"{size(plan.peak)}, and a step takes about {duration(plan.added_time)} longer."
        )
        yield from warning_for(advice, plan)
    else:
        yield (
            f"Checkpointing cannot safely reach {limit}. The lowest predicted peak is "
            f"{size(lowest.peak)}, which holds:"
        )
        for kind, count in advice.remaining.largest_first().items():
            if count > lowest.peak / 50:
                yield f"  {size(count)} of {kind}: {_REMEDIES[kind]}"
        if largest := advice.largest:
            where = " at ".join(
                filter(None, (largest.module, wording.line_of(largest.owner or {})))
            )
            yield f"The largest tensor that stays is {size(largest.bytes)}, from {where}."


def warning_for(advice: Advice, plan: Plan) -> Iterator[str]:
    if unsafe := advice.unsafe_in(plan):
        yield (
            f"Take care: {wording.some(unsafe, 3)} update their buffers, as batch norm does, and "
            "would do so twice in a step."
        )


def code_for(plan: Plan) -> list[str]:
    return [
        "# Before the model is compiled, sharded or wrapped:",
        f"from {_WRAPPER} import checkpoint_wrapper",
        f"for name in {plan.modules!r}:",
        "    model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))",
    ]
