"""Arranges the rows of a breakdown as a tree of modules, in which identical layers are folded into
one.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from graphlog.analysis.breakdown import FLOPS, NOISE, Breakdown, Sums, Values

AGAINST = "against"  # the column that holds the total of the other run
# A layer below this share of the whole has to differ as much as one of this size to stand out.
_SMALL_SHARE = 0.01
_MAX_DEPTH = 50  # the rest of a longer path stays in one piece


@dataclass
class Branch:
    """A line of the tree.

    Its values include its children's, and those of all the layers that it folds.
    """

    name: str  # the whole path, such as `layers.*.mlp`
    values: Values
    module_class: str = ""
    layers: list[int] = field(default_factory=list)  # the numbers that its last `*` stands for
    children: list[Branch] = field(default_factory=list)
    is_own_share: bool = False  # it is what its parent holds apart from the other children


@dataclass(eq=False)
class _Module:
    own: Values = field(default_factory=dict)
    module_class: str = ""
    children: dict[str, _Module] = field(default_factory=dict)

    @cached_property
    def values(self) -> Values:
        return add_up([self.own, *(child.values for child in self.children.values())])


def add_up(rows: Iterable[Values]) -> Values:
    total = Sums()
    for row in rows:
        total.add(row)
    return total


def tree(breakdown: Breakdown, against: Breakdown | None = None) -> list[Branch]:
    """The top branches, largest first.

    Against another run, the largest change is first. Only modules are nested.
    """
    root = _Module()
    classes = (against.classes if against else {}) | breakdown.classes
    is_nested = breakdown.grouping.by == "module"
    for name in breakdown.rows | (against.rows if against else {}):
        module, parts = root, name.split(".", _MAX_DEPTH) if is_nested else [name]
        for count, part in enumerate(parts, 1):
            module = module.children.setdefault(part, _Module())
            module.module_class = classes.get(".".join(parts[:count]), "") if is_nested else ""
        before = {AGAINST: against.measure.total(against.rows.get(name, {}))} if against else {}
        module.own = {**breakdown.rows.get(name, {}), **before}
        if noise := breakdown.noise_with(against, name):
            module.own = {**module.own, NOISE: noise}
    return _Folder(breakdown, against is not None).children_of(root, "")


class _Folder:
    def __init__(self, breakdown: Breakdown, is_compared: bool) -> None:
        self._measure, self._is_compared = breakdown.measure, is_compared
        self._is_nested = breakdown.grouping.by == "module"
        self._small = breakdown.total * _SMALL_SHARE

    def children_of(self, parent: _Module, prefix: str) -> list[Branch]:
        numbered = {
            int(part): child for part, child in parent.children.items() if self._is_number(part)
        }
        branches = [
            self._branch(prefix + p, child)
            for p, child in parent.children.items()
            if not self._is_number(p)
        ]
        for numbers in self._identical_layers(numbered):
            if len(numbers) == 1:
                branches.append(self._branch(f"{prefix}{numbers[0]}", numbered[numbers[0]]))
            else:
                branches.append(
                    self._branch(f"{prefix}*", _merged([numbered[n] for n in numbers]), numbers)
                )
        if branches and any(parent.own.values()):
            branches.append(Branch(prefix.removesuffix("."), parent.own, is_own_share=True))
        return sorted(branches, key=self._weight, reverse=True)

    def _is_number(self, part: str) -> bool:
        return self._is_nested and part.isdecimal() and len(part) < 10 and str(int(part)) == part

    def _branch(self, name: str, module: _Module, layers: list[int] | None = None) -> Branch:
        children = self.children_of(module, f"{name}.")
        if len(children) == 1 and not layers:  # the line would only repeat its child's
            return children[0]
        return Branch(name, module.values, module.module_class, layers or [], children)

    def _weight(self, branch: Branch) -> tuple[float, ...]:
        total = self._measure.total(branch.values)
        change = abs(total - branch.values.get(AGAINST, 0)) if self._is_compared else 0
        return change, total, sum(branch.values.values())

    def _identical_layers(self, layers: dict[int, _Module]) -> Iterable[list[int]]:
        """Takes the layer of median size with all that are like it, and then does the same with the
        rest.
        """
        left = sorted(layers, key=lambda number: self._measure.total(layers[number].values))
        while left:
            usual = layers[left[len(left) // 2]]
            tolerance = self._measure.noise * max(self._measure.total(usual.values), self._small)
            alike = {number for number in left if self._are_alike(layers[number], usual, tolerance)}
            left = [number for number in left if number not in alike]
            yield sorted(alike)

    def _are_alike(self, one: _Module, other: _Module, tolerance: float) -> bool:
        if one.module_class and other.module_class and one.module_class != other.module_class:
            return False
        columns = {*one.values, *other.values} - {FLOPS, NOISE, "shared"}
        differences = {c: one.values.get(c, 0) - other.values.get(c, 0) for c in columns}
        largest = max(map(abs, (*differences.values(), self._measure.total(differences))))
        if largest > tolerance + one.values.get(NOISE, 0) + other.values.get(NOISE, 0):
            return False
        return all(
            self._are_alike(
                one.children.get(part, _Module()), other.children.get(part, _Module()), tolerance
            )
            for part in one.children | other.children
        )


def _merged(modules: list[_Module]) -> _Module:
    parts = dict.fromkeys(part for module in modules for part in module.children)
    children = {
        part: _merged([each.children[part] for each in modules if part in each.children])
        for part in parts
    }
    return _Module(
        add_up(module.own for module in modules),
        max(each.module_class for each in modules),
        children,
    )
