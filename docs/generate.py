"""Writes the parts of the docs that come from declarations in the code.

`make docs` runs it; a test checks them.
"""

from __future__ import annotations

import json
import re
from pathlib import Path

from graphlog import registry
from graphlog.analysis.check.rules import RULES
from graphlog.format.events import KINDS, NODE
from graphlog.format.schema import json_schema

DOCS = Path(__file__).resolve().parent


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def names(fields: tuple[str, ...]) -> str:
    own = [f"`{field}`" for field in fields if not (field in NODE and set(NODE) <= set(fields))]
    return ", ".join(["*a node*"] * (len(own) < len(fields)) + own)


def sections() -> dict[str, dict[str, str]]:
    events = [
        [f"`{k.name}`", k.artifact, k.when, names(k.required), names(k.optional)]
        for k in KINDS.values()
    ]
    artifacts = [
        [f"`{a.name}`", a.description, "no" if a.off_by_default else "yes"]
        for a in registry.BUILT_IN
    ]
    rules = [[f"`{rule.id}`", rule.severity, rule.title] for rule in RULES.values()]
    return {
        "events.md": {
            "events": table(["Event", "Artifact", "When", "Always has", "May have"], events),
        },
        "settings.md": {
            "artifacts": table(["Artifact", "What it records", "In the default set"], artifacts)
        },
        "check.md": {"rules": table(["Rule", "Highest severity", "What it finds"], rules)},
    }


def generated() -> dict[Path, str]:
    files = {DOCS / "schema.json": json.dumps(json_schema(), indent=2) + "\n"}
    for name, parts in sections().items():
        text = (DOCS / name).read_text()
        for part, content in parts.items():
            before, _, after = re.split(
                rf"(?s)(?<=<!-- generated: {part} -->\n)(.*?)(?=<!-- end -->)", text, maxsplit=1
            )
            text = f"{before}{content}\n{after}"
        files[DOCS / name] = text
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
