"""Findings as a compiler would print them: one block per cause and source line."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from graphlog.analysis import wording
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.findings import SEVERITIES, Group
from graphlog.analysis.rules import RULES
from graphlog.attributions import module_family
from graphlog.notices import printable

Paint = Callable[[str, str], str]  # text and the name of a style
_WIDTH = 110


def _plain(text: str, style: str) -> str:
    return text


def render(groups: Sequence[Group], coverage: Coverage, paint: Paint = _plain, *, notes: bool = False) -> str:
    lines: list[str] = []
    hushed: Counter[str] = Counter()
    for group in groups:
        if group.first["severity"] == "note" and not notes:
            hushed[group.first["rule"]] += group.count
        else:
            lines += [*_block(group, coverage, paint), ""]
    for rule, count in hushed.items():
        lines.append(f"{paint(f'note[{rule}]', 'note')}: {RULES[rule].title} ({wording.plural(count, 'node')})")
    lines += [printable(caveat) for caveat in coverage.caveats()]
    return "\n".join([*lines, paint(conclusion(groups, coverage), "bold")])


def conclusion(groups: Sequence[Group], coverage: Coverage) -> str:
    counts = []
    for severity in SEVERITIES[:2]:
        if same := [group for group in groups if group.first["severity"] == severity]:
            nodes = wording.plural(sum(group.count for group in same), "node")
            counts.append(f"{wording.plural(len(same), severity)} ({nodes})")
    if not counts and (reason := coverage.why_nothing()):
        return f"nothing to check: {reason}"
    scope = f"{wording.plural(coverage.nodes, 'node')} of {wording.plural(coverage.graphs, 'whole graph')}"
    on_ranks = f" on {wording.ranks(coverage.ranks)}" if len(coverage.ranks) > 1 else ""
    return f"{', '.join(counts) or 'no errors'} in {scope}{on_ranks}"


def _block(group: Group, coverage: Coverage, paint: Paint) -> Iterator[str]:
    first = group.first
    rule = RULES[first["rule"]]
    severity = first["severity"]
    yield f"{paint(f'{severity}[{rule.id}]', severity)}: {paint(rule.title, 'bold')}"
    number = str(first.get("line", ""))
    margin = " " * max(len(number), 2)
    if where := wording.line_of(first):
        yield f"{margin}{paint('-->', 'frame')} {printable(where)}"
    if "text" in first:
        yield f"{paint(f'{number:>{len(margin)}} |', 'frame')} {printable(first['text'])}"
    details = {"what": first["message"], "pass": first.get("pass", ""), "in": _modules(list(group.modules))}
    if group.nodes:
        kind = "compile" if first["compile_id"] else "graph"
        count = max(group.by_rank.values())
        names = list(group.nodes)[:6]
        more = f" ({count:,} in all)" if count > len(names) else ""
        details["nodes"] = f"{', '.join(names)}{more}, {kind} {wording.some(list(group.compiles), 4)}"
    if len(coverage.ranks) > 1:
        details["ranks"] = _ranks(group, coverage.ranks)
    for label, text in (details | {"help": rule.remedy_for(first["graph"])}).items():
        head = f"{margin} = {label}: "
        wrapped = textwrap.wrap(printable(text), _WIDTH - len(head), break_long_words=False, break_on_hyphens=False)
        yield from ((" " * len(head) if index else paint(head, "frame")) + line for index, line in enumerate(wrapped))


def _modules(modules: list[str]) -> str:
    """32 layers read as `layers.*.rope (32 modules)`."""
    families: dict[str, list[str]] = {}
    for module in modules:
        families.setdefault(module_family(module), []).append(module)
    return wording.some([f"{name} ({len(same)} modules)" if same[1:] else same[0] for name, same in families.items()])


def _ranks(group: Group, every_rank: set[int]) -> str:
    alike: dict[int, list[int]] = {}
    for rank in every_rank:
        alike.setdefault(group.by_rank[rank], []).append(rank)
    if len(alike) == 1:
        return f"the same on {wording.ranks(every_rank)}"
    rarest_first = sorted(alike.items(), key=lambda item: (len(item[1]), -item[0]))
    return "; ".join(f"{wording.plural(n, 'node') if n else 'none'} on {wording.ranks(r)}" for n, r in rarest_first)
