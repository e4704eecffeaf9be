"""Findings as a compiler would print them: an error is a block for its cause and source line, a
warning is a line.
"""

from __future__ import annotations

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from graphlog.analysis import wording
from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Finding, Group
from graphlog.analysis.check.rules import RULES
from graphlog.analysis.check.rules.passes import advice
from graphlog.analysis.coverage import Coverage
from graphlog.format.attributions import module_family
from graphlog.reporters.text.conclusion import closing_lines
from graphlog.reporters.text.terminal import Paint, plain
from graphlog.runtime.stderr import printable

_WIDTH = 110
_MAX_MESSAGE = 200


def render(
    groups: Sequence[Group],
    check: Check,
    coverage: Coverage,
    paint: Paint = plain,
    *,
    notes: bool = False,
) -> str:
    """With `notes`, warnings and notes are shown in full, as errors always are."""
    lines: list[str] = []
    warnings: list[Group] = []
    note_counts: Counter[str] = Counter()
    for group in groups:
        if notes or group.first["severity"] == "error":
            lines += [*_block(group, coverage, paint), ""]
        elif group.first["severity"] == "warning":
            warnings.append(group)
        else:
            note_counts[group.first["rule"]] += group.count
    lines += [_one_line(group, coverage, paint) for group in warnings]
    if warnings:
        remedies = [
            *dict.fromkeys(advice(group.first) for group in warnings),
            "`check --notes` shows these in full.",
        ]
        lines += [paint("help: ", "frame") + printable(remedy) for remedy in remedies]
    for rule, count in note_counts.items():
        lines.append(
            f"{paint(f'note[{rule}]', 'note')}: {RULES[rule].title} "
            f"({wording.plural(count, 'node')})"
        )
    return "\n".join([*lines, *closing_lines(groups, check, coverage, paint)])


def print_json(findings: Iterator[Finding], totals: Callable[[], dict[str, object]]) -> None:
    """Prints the findings as they come, because there can be more than fit in memory.

    The totals follow.
    """
    first = next(findings, None)  # a file that is not a log fails here, before anything is printed
    print('{"findings": [' + (f"\n{json.dumps(first)}" if first else ""), end="")
    for found in findings:
        print(",\n" + json.dumps(found), end="")
    print("\n], " + json.dumps(totals())[1:])


def _one_line(group: Group, coverage: Coverage, paint: Paint) -> str:
    first = group.first
    where = wording.line_of(first)
    message = first["message"].replace(f" at {where})", ")") if where else first["message"]
    message = textwrap.shorten(message, _MAX_MESSAGE, placeholder=" …", break_on_hyphens=False)
    extent = [wording.plural(group.count, "node")] if group.count > 1 else []
    if len(coverage.ranks) > 1:
        extent.append(f"on {wording.ranks(group.by_rank)}")
    text = (f"{where}: " if where else "") + message + (f" ({' '.join(extent)})" if extent else "")
    heading = f"warning[{first['rule']}]"
    return f"{paint(heading, 'warning')}: {printable(text)}"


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
    details = {
        "what": first["message"],
        "pass": first.get("pass", ""),
        "in": _modules(list(group.modules)),
    }
    if group.nodes:
        kind = "compile" if first["compile_id"] else "graph"
        count = max(group.by_rank.values())
        names = list(group.nodes)[:6]
        more = f" ({count:,} in all)" if count > len(names) else ""
        details["nodes"] = (
            f"{', '.join(names)}{more}, {kind} {wording.some(list(group.compiles), 4)}"
        )
    if len(coverage.ranks) > 1:
        details["ranks"] = _ranks(group, coverage.ranks)
    for label, text in (details | {"help": advice(first)}).items():
        head = f"{margin} = {label}: "
        wrapped = textwrap.wrap(
            printable(text), _WIDTH - len(head), break_long_words=False, break_on_hyphens=False
        )
        yield from (
            (" " * len(head) if index else paint(head, "frame")) + line
            for index, line in enumerate(wrapped)
        )


def _modules(modules: list[str]) -> str:
    """Numbered layers are shown together, as in `layers.*.rope (32 modules)`."""
    families: dict[str, list[str]] = {}
    for module in modules:
        families.setdefault(module_family(module), []).append(module)
    return wording.some(
        [
            f"{name} ({len(same)} modules)" if same[1:] else same[0]
            for name, same in families.items()
        ]
    )


def _ranks(group: Group, every_rank: set[int]) -> str:
    alike: dict[int, list[int]] = {}
    for rank in every_rank:
        alike.setdefault(group.by_rank[rank], []).append(rank)
    if len(alike) == 1:
        return f"the same on {wording.ranks(every_rank)}"
    rarest_first = sorted(alike.items(), key=lambda item: (len(item[1]), -item[0]))
    return "; ".join(
        f"{wording.plural(n, 'node') if n else 'none'} on {wording.ranks(r)}"
        for n, r in rarest_first
    )
