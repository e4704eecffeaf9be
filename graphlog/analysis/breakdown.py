"""Charges time or memory to the code that caused it, and adds it up by module, class, line, op,
kernel or label.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, cast

from graphlog.analysis import wording
from graphlog.format.attributions import Located, is_generated_file, value_text
from graphlog.format.events import Place
from graphlog.logs import lineage
from graphlog.logs.model import Node
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import did_you_mean

GROUPINGS = ("module", "class", "line", "op", "kernel")  # and label:KEY
TOP_LEVEL = "(top level)"  # the row of code that is in no submodule
UNKNOWN_OWNER = "(unknown owner)"

Values = Mapping[str, float]  # by column; a column that is left out is zero


def owner_of(node: Node) -> Place | None:
    """The forward code that really caused any node.

    None for gradient accumulation, and where it cannot be shown.

    If a pass made the node out of several, this is what their owners have in common.
    """
    return common_owner(traced_sources(node))


def common_owner(traced: Iterable[Node]) -> Place | None:
    """What the owners of some traced nodes have in common. None if one of the owners is unknown."""
    owners = [
        _owner_of_traced(node) for node in traced if node.traced.get("role") != "accumulation"
    ]
    if not owners or None in owners:
        return None
    return _in_common(cast(list[Place], owners)) or None


def traced_sources(node: Node) -> list[Node]:
    """The traced nodes whose work `node` does, through every pass and the partitioner.

    A traced node gives itself.

    Empty if the log does not show them all, as for a node that a pass added on its own account.
    """
    sources, seen, queue = [], {node}, [node]
    for each in queue:
        stands_for = _stands_for(each)
        if stands_for is None:
            sources.append(each)
            continue
        if not stands_for or None in stands_for:
            return []
        for other in filter(None, stands_for):
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return sources


def _stands_for(node: Node) -> list[Node | None] | None:
    """The nodes to ask in place of this one, with None for one that the log lacks.

    None if it answers for itself.
    """
    compile = node.graph.compile
    if node.graph.is_pattern:
        return []
    if "role" in node.traced:
        return None
    # A regenerated view has the module of the op that happens to use it.
    if replay := node.other("meta.copied"):
        return [compile.from_node(replay)]
    made = lineage.creation_by_pass(node) or next(
        (e for e in node.changes if e["event"] == "meta.lost"), None
    )
    if made is None:
        return None if node.was_traced else []
    if "replaced_count" in made:
        return []
    if "replaced" in made:
        return [compile.node(other.get("graph"), other.get("node")) for other in made["replaced"]]
    if "from_node" in made:
        return [compile.from_node(made)]
    return None if node.was_traced else []


def _owner_of_traced(node: Node) -> Place | None:
    traced = node.traced
    if "role" in traced:
        return traced.get("owner")
    if node.is_tagged_backward or (node.graph.compile_id or "").startswith("!"):
        # Backward code, also under compiled autograd, that has only PyTorch's own attribution.
        return None
    return place_in(node.created or traced)


def place_in(event: Located) -> Place | None:
    """The labels, module and line that an event has.

    A line of the code that FX generates is nobody's.
    """
    is_generated = is_generated_file(event.get("file", ""))
    keys = [key for key in Place.__annotations__ if not (is_generated and key in ("file", "line"))]
    return cast(Place, {key: event[key] for key in keys if key in event}) or None


def _in_common(owners: list[Place]) -> Place:
    first, common = owners[0], Place()
    if all(owner == first for owner in owners):
        return first
    levels = zip(*(owner.get("module", "").split(".") for owner in owners), strict=False)
    if module := ".".join(
        names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)
    ):
        common["module"] = module
    if kind := next((o.get("module_class") for o in owners if o.get("module", "") == module), None):
        common["module_class"] = kind
    if "line" in first and all(
        (o.get("file"), o.get("line")) == (first["file"], first["line"]) for o in owners
    ):
        common["file"], common["line"] = first["file"], first["line"]
    labels = first.get("custom", {}).items()
    if shared := {
        k: v
        for k, v in labels
        if all((k, v) in owner.get("custom", {}).items() for owner in owners)
    }:
        common["custom"] = shared
    return common


@dataclass(frozen=True)
class Item:
    """One cost, such as a kernel's share of a step or a saved tensor."""

    owner: Place | None
    values: Values
    op: str = ""
    kernel: str = ""


@dataclass(frozen=True)
class Measure:
    """What the values of items mean."""

    columns: tuple[str, ...]
    added: tuple[str, ...]  # the columns that make up a total
    noise: float = 0.0  # the fraction by which layers may differ and still count as identical

    def total(self, values: Values) -> float:
        return sum(values.get(column, 0) for column in self.added)


@dataclass(frozen=True)
class Grouping:
    """What `--by` and `--depth` ask for."""

    by: str = "module"
    depth: int | None = None

    def __post_init__(self) -> None:
        if self.by not in GROUPINGS and not (self.by.startswith("label:") and self.by != "label:"):
            choices = f"Choose one of {', '.join(GROUPINGS)} or label:KEY."
            raise GraphlogError(
                f"cannot group by {self.by!r}.{did_you_mean(self.by, GROUPINGS)} {choices}"
            )
        if self.depth is not None and self.by != "module":
            raise GraphlogError(
                f"a depth cuts module paths, so it does not apply to grouping by {self.by}"
            )
        if self.depth is not None and self.depth < 1:
            raise GraphlogError(f"the depth must be at least 1, not {self.depth}")

    def name_of(self, item: Item) -> str:
        """The row that an item belongs to."""
        if self.by in ("op", "kernel"):
            return getattr(item, self.by) or f"(no {self.by})"
        owner = item.owner
        if owner is None:
            return UNKNOWN_OWNER
        if self.by == "module":
            return ".".join(owner.get("module", "").split(".")[: self.depth]) or TOP_LEVEL
        if self.by == "class":
            return owner.get("module_class") or (
                "(unknown class)" if "module" in owner else TOP_LEVEL
            )
        if self.by == "line":
            return wording.line_of(owner) or "(unknown line)"
        key, labels = self.by.removeprefix("label:"), owner.get("custom", {})
        if key not in labels:
            return f"(no label {key})"
        return f"{key}={labels[key] if isinstance(labels[key], str) else value_text(labels[key])}"


@dataclass
class Breakdown:
    """Rows that do not overlap.

    By module, a row holds the module's own share, without its children's.
    """

    measure: Measure
    grouping: Grouping
    rows: dict[str, Values] = field(default_factory=dict)  # the largest comes first
    # Parts of the total that are in no row, such as `outside`.
    extras: dict[str, float] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)  # by module path, where known

    @classmethod
    def of(
        cls,
        items: Iterable[Item],
        measure: Measure,
        grouping: Grouping,
        extras: Values | None = None,
    ) -> Breakdown:
        rows: dict[str, Counter[str]] = {}
        classes = {}
        for item in items:
            rows.setdefault(grouping.name_of(item), Counter()).update(item.values)
            if item.owner and "module" in item.owner and "module_class" in item.owner:
                classes[item.owner["module"]] = item.owner["module_class"]
        ordered = sorted(rows.items(), key=lambda row: -measure.total(row[1]))
        return cls(measure, grouping, dict(ordered), dict(extras or {}), classes)

    @property
    def total(self) -> float:
        return sum(map(self.measure.total, self.rows.values())) + sum(self.extras.values())

    def divided_by(self, count: float) -> Breakdown:
        """For example per step, so that traces of different lengths can be compared."""
        rows: dict[str, Values] = {
            n: {c: value / count for c, value in row.items()} for n, row in self.rows.items()
        }
        return replace(
            self, rows=rows, extras={name: value / count for name, value in self.extras.items()}
        )

    def data(self, against: Breakdown | None = None) -> dict[str, Any]:
        """For `--json`.

        With another run, the whole and each row also have its values and the change since then.
        """
        data: dict[str, Any] = {"total": self.total, **self.extras}
        if against is None:
            return data | {"rows": [{"name": name, **self._row(name)} for name in self.rows]}
        rows = []
        for name in self.rows | against.rows:
            now, before = self._row(name), against._row(name)
            change = self.measure.total(now) - self.measure.total(before)
            rows.append({"name": name, **now, "against": before, "change": change})
        data["against"] = {"total": against.total, **against.extras}
        return data | {"change": self.total - against.total, "rows": rows}

    def _row(self, name: str) -> Values:
        return {column: self.rows.get(name, {}).get(column, 0) for column in self.measure.columns}
