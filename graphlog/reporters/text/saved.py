"""What `graphlog memory` prints: the tree, the largest tensors, and what the total leaves out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Grouping
from graphlog.analysis.memory.saved import Saved
from graphlog.analysis.memory.sizes import COPIES, exact_size, tensor_type
from graphlog.analysis.memory.step import GraphMemory
from graphlog.analysis.memory.tensors import Tensor
from graphlog.format.attributions import module_family
from graphlog.reporters.text import breakdown
from graphlog.reporters.text.breakdown import DEFAULT_LIMIT
from graphlog.reporters.text.table import table
from graphlog.runtime.sizes import size
from graphlog.runtime.stderr import printable

_MAX_CODE = 72
_KINDS = {
    "weight_cast": "Cast copies of weights, which are in the total",
    "weight_copy": "Inductor's copies of weights in another layout, which are in the total",
    "input_copy": "Inductor's copies of inputs in another layout, which are in the total",
    "parameter": "Parameters and buffers, which are saved at no cost",
    "offloaded": "Offloaded to the CPU, and not in the total",
    "input": "Inputs, which are saved at no cost",
}


def render(
    memory: Saved, grouping: Grouping, against: Saved | None = None, limit: int = DEFAULT_LIMIT
) -> str:
    saved = [tensor for tensor in memory.tensors if not tensor.is_recomputed]
    costly = [tensor for tensor in saved if not tensor.is_free]
    rows, before = memory.breakdown(grouping), against.breakdown(grouping) if against else None
    blocks = [
        _headline(memory, costly),
        breakdown.render(rows, size, before, limit) if rows.rows or before else [],
        _largest(costly, max(limit // 2, 1))
        if costly and memory.measured is None
        else [],  # each takes two lines
        _graphs(memory, limit) if memory.measured is None else [],
        [*_kinds(saved), *(f"note: {note}" for note in memory.notes())],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in blocks if lines)


def _headline(memory: Saved, tensors: Sequence[Tensor]) -> list[str]:
    where = (
        _title(memory.counted[0])
        if len(memory.counted) == 1
        else wording.plural(len(memory.counted), "graph")
    )
    if memory.measured is not None:
        count = wording.plural(len(memory.measured), "tensor")
        return [f"Saved for backward: {exact_size(memory.total)} in {count}, measured"]
    lines = [
        f"Saved for backward: {exact_size(memory.total)} in "
        f"{wording.plural(len(tensors), 'tensor')}, by {where}"
    ]
    devices: Counter[str] = Counter()
    for tensor in tensors:
        devices[tensor.device] += tensor.bytes or 0
    if len(devices) > 1:
        lines.append(
            "By device: "
            + ", ".join(f"{size(count)} on {device}" for device, count in devices.most_common())
        )
    if len(memory.by_rank) > 1:
        least = min(memory.by_rank, key=lambda rank: memory.by_rank[rank])
        others = f"rank {least} saves least, {size(memory.by_rank[least])}"
        others = "all save the same" if memory.by_rank[least] == memory.total else others
        lines.append(
            f"This is rank {memory.rank} of {wording.ranks(memory.by_rank)}; {others}. --rank "
            "picks another."
        )
    return lines


def _title(graph: GraphMemory) -> str:
    listing = graph.listing
    if "pass" in listing.event:
        return f"{listing.name} (after the pass {listing.event['pass']})"
    names = (listing.started.get("function"), listing.started.get("compiled_module"))
    detail = "a whole step" if listing.is_whole_step else " of ".join(filter(None, names))
    return f"{listing.name} ({detail})" if detail else listing.name


def _largest(tensors: Sequence[Tensor], limit: int) -> list[str]:
    """The same tensor of several layers takes one row."""
    groups: dict[tuple[object, ...], list[Tensor]] = {}
    for tensor in tensors:
        place = (
            (module_family(tensor.owner.get("module", "")), wording.line_of(tensor.owner))
            if tensor.owner
            else ()
        )
        groups.setdefault(
            (*place, tensor.op, tensor.kind, tensor.dtype, *tensor.shape, tensor.bytes), []
        ).append(tensor)
    shown = list(groups.values())[:limit]
    heading = ["size", "count", "largest tensors", "node", "module"]
    lines = list(table([heading, *map(_tensor_row, shown)], right_aligned=(0, 1)))
    indent = " " * lines[0].index(heading[2])
    details = [[indent + detail for detail in _details(group[0])] for group in shown]
    return [
        lines[0],
        *(each for line, more in zip(lines[1:], details, strict=True) for each in (line, *more)),
    ]


def _tensor_row(group: list[Tensor]) -> list[str]:
    first = group[0]
    modules = {Grouping().name_of(tensor.item()) for tensor in group}
    module = module_family(min(modules)) if len(modules) > 1 else min(modules)
    what = tensor_type(first.dtype, first.shape)
    return [
        "unknown" if first.bytes is None else size(first.bytes),
        str(len(group)),
        what,
        first.node,
        module,
    ]


def _details(tensor: Tensor) -> Iterator[str]:
    if tensor.owner and (line := wording.line_of(tensor.owner)):
        code = tensor.code if len(tensor.code) <= _MAX_CODE else tensor.code[: _MAX_CODE - 1] + "…"
        yield f"  {line}  {code}".rstrip()
    if tensor.kind in COPIES:
        yield f"  {COPIES[tensor.kind]}"
    if tensor.expression:
        yield f"  {tensor.expression} bytes"


def _graphs(memory: Saved, limit: int) -> list[str]:
    graphs = [*sorted(memory.counted, key=lambda graph: -graph.saved), *memory.alternatives]
    if len(graphs) < 2:
        return []
    rows = [
        [_title(g), size(g.saved), "" if g in memory.counted else "not counted"]
        for g in graphs[:limit]
    ]
    lines = list(table([["graph", "per call", ""], *rows], right_aligned=(1,)))
    if graphs[limit:]:
        lines.append(f"({len(graphs) - limit:,} more; see --limit)")
    if memory.alternatives:
        lines.append(
            "Of graphs that replace each other, as recompiles do, the largest counts. --graph "
            "picks another."
        )
    return lines


def _kinds(saved: Sequence[Tensor]) -> Iterator[str]:
    for kind, name in _KINDS.items():
        if sizes := [tensor.bytes or 0 for tensor in saved if tensor.kind == kind]:
            yield f"{name}: {size(sum(sizes))} in {wording.plural(len(sizes), 'tensor')}"
