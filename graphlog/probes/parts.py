"""What a line says about a node, as JSON text. Most of it is shared with other nodes, and is encoded once.

Each table is a plain dict, read as `table.get(key) or function(key)`. A hit then costs no call, and touches far
less memory than one of `lru_cache`.
"""

from __future__ import annotations

from typing import Any, TypeVar

from graphlog.encoding import Part, part_of, quoted
from graphlog.labels import users_labels
from graphlog.probes.places import lives_for_ever, location, module_names, target_name
from graphlog.values import clean_labels, clean_text

_Value = TypeVar("_Value")
_REMEMBERED = 8192
_IMMUTABLE = frozenset({str, int, bool, float, type(None)})
_ABSENT = object()
memos: list[dict[Any, Any]] = []


def new_memo() -> dict[Any, Any]:
    memos.append({})
    return memos[-1]


def remember(memo: dict[Any, _Value], key: Any, value: _Value) -> _Value:
    if len(memo) >= _REMEMBERED:
        memo.clear()
    memo[key] = value
    return value


modules: dict[Any, tuple[str, Part]] = new_memo()
lines: dict[str, Part] = new_memo()
calls: dict[int, Part] = {}  # by the id of a target, which only `call_function` can have


def module_of(entry: Any) -> tuple[str, Part]:
    """The path and the fields for an entry of `nn_module_stack`."""
    if not entry:
        return "", ""
    path, kind = module_names(entry)
    named = f',"module":{quoted(path)}' if path else ""
    return remember(modules, entry, (path, f'{named},"module_class":{quoted(kind)}'))


def module_in(stack: Any) -> tuple[str, Part]:
    """The same for the last entry of a stack."""
    innermost = None
    for innermost in stack.values() if stack else ():  # noqa: B007  the quickest way there
        pass
    return modules.get(innermost) or module_of(innermost)


def line_part(where: tuple[str, int] | None) -> Part:
    return f',"file":{quoted(where[0])},"line":{where[1] or 0}' if where else ""


def line_of(stack_trace: str) -> Part:
    return remember(lines, stack_trace, line_part(location(stack_trace)))


def call_of(node: Any) -> Part:
    target = node.target
    if type(target) is str:
        return f',"op":"{node.op}","target":{quoted(target if target.isascii() else clean_text(target))}'
    part = f',"op":"{node.op}","target":{quoted(target_name(target))}'
    if lives_for_ever(target):
        calls[id(target)] = part
    return part


def name_part(node: Any) -> Part:
    call = calls.get(id(node.target)) or call_of(node)
    if type(number := node.meta.get("seq_nr")) is int:
        return f',"node":{quoted(node.name)}{call},"seq_nr":{number}'
    return f',"node":{quoted(node.name)}{call}'


class Labels:
    """A snapshot of a `custom` dict: `part` has all its keys, and `users` and `users_part` leave out PyTorch's."""

    __slots__ = ("part", "users", "users_part")

    def __init__(self, custom: object) -> None:
        self.part = _labels_part(custom)
        self.users = users_labels(custom) if type(custom) is dict else {}
        is_whole = type(custom) is dict and len(custom) == len(self.users)
        self.users_part = self.part if is_whole else _labels_part(self.users)


def _labels_part(custom: object) -> Part:
    return part_of({"custom": labels}) if (labels := clean_labels(custom)) else ""


_NO_LABELS = Labels({})
_last: tuple[tuple[tuple[str, Any], ...], Labels] = ((), _NO_LABELS)  # of immutable values only, so it is never stale


def labels_of(custom: Any) -> Labels:
    """Neighbouring nodes mostly have the same labels. `==` cannot tell: it could run tensor code."""
    global _last
    if type(custom) is not dict:
        return _NO_LABELS if custom is None else Labels(custom)
    items, labels = _last
    if len(custom) == len(items):
        for key, value in items:
            if custom.get(key, _ABSENT) is not value:
                break
        else:
            return labels
    labels = Labels(custom := custom.copy())
    if all(type(key) is str and type(value) in _IMMUTABLE for key, value in custom.items()):
        _last = tuple(custom.items()), labels
    return labels
