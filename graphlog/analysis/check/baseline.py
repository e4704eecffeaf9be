"""Known findings, kept in a file so that CI fails only on new ones.

An entry names a rule, a file and the text of a line. It holds no line number, folder or node name,
so it survives edits elsewhere in the file, another checkout and another model size.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator

from graphlog.analysis.check.findings import Finding
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.output import BASELINE, replacing
from graphlog.settings import read_text

VERSION = 1
MAX_BYTES = 16 * 2**20
_FIELDS = ("rule", "file", "code", "pass")
Key = tuple[str, ...]


def key_of(found: Finding) -> Key:
    code = " ".join(found.get("text", "").split()) or found.get("target", "")
    return found["rule"], re.split(r"[/\\]", found.get("file", ""))[-1], code, found.get("pass", "")


def _spellings(key: Key) -> list[Key]:
    """Earlier versions called every functools.partial pass "partial", and Inductor's pattern tables
    by a number.
    """
    names = (
        [f"pass_pattern_{number}" for number in range(3)]
        if key[-1].endswith("_patterns")
        else ["partial"]
    )
    return [key, *((*key[:-1], name) for name in names if key[-1])]


class NewFindings:
    """Leaves out the known findings, and counts them and the errors that remain."""

    def __init__(self, known: set[Key]) -> None:
        self._known = known
        self.errors = self.baselined = 0

    def filter(self, findings: Iterable[Finding]) -> Iterator[Finding]:
        for found in findings:
            if self._known and not self._known.isdisjoint(_spellings(key_of(found))):
                self.baselined += 1
            else:
                self.errors += found["severity"] == "error"
                yield found


def read(path: str) -> set[Key]:
    try:
        data = json.loads(read_text(path, MAX_BYTES))
    except OSError as error:
        raise GraphlogError(
            f"cannot read the baseline {path}: {error.strerror}; --write-baseline makes one"
        ) from None
    except (ValueError, RecursionError) as error:
        raise GraphlogError(f"cannot read the baseline {path}: {error}") from None
    version = data.get("graphlog_baseline") if isinstance(data, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise GraphlogError(
            f"the baseline {path} has version {version}, and this graphlog reads up to {VERSION}"
        )
    if version != VERSION or not isinstance(entries := data.get("known"), list):
        raise GraphlogError(f"{path} is no graphlog baseline; --write-baseline makes one")
    known = set()
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or "rule" not in entry:
            raise GraphlogError(f"entry {number} of the baseline {path} names no rule")
        rule, *rest = (" ".join(str(entry.get(field, "")).split()) for field in _FIELDS)
        known.add((rule.lower(), *rest))
    return known


def write(path: str, findings: Iterable[Finding]) -> int:
    keys = sorted({key_of(found) for found in findings if found["severity"] != "note"})
    known = [
        {field: value for field, value in zip(_FIELDS, key, strict=True) if value} for key in keys
    ]
    text = json.dumps({"graphlog_baseline": VERSION, "known": known}, indent=2)
    with replacing(path, BASELINE) as temporary:
        temporary.write_text(text + "\n")
    return len(keys)
