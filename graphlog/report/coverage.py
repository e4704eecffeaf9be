"""Each label's coverage from stage to stage, for the compiles that were recorded with `passes` on."""

from __future__ import annotations

from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.model import Unit
from graphlog.analysis.stages import label_coverage

_Row = tuple[str, int, tuple[tuple[str, int], ...]]  # a stage, its nodes, and how many have each value


class Pictures:
    """One for each label of each compile. Ranks that agree share it."""

    def __init__(self) -> None:
        self._ranks: dict[tuple[str, str, tuple[_Row, ...]], set[int]] = {}

    def add(self, unit: Unit) -> None:
        if not any(event["event"] == "stage.reached" for event in unit.context):
            return
        stages = label_coverage(unit)
        for key in dict.fromkeys(key for stage in stages for key in stage.labelled):
            where = f"compile {unit.compile_id}" if unit.compile_id else stages[0].graph
            rows = tuple((s.name, s.total, tuple(sorted(s.labelled.get(key, {}).items()))) for s in stages)
            self._ranks.setdefault((key, where, rows), set()).add(unit.process.rank)

    def data(self, many_ranks: bool) -> list[dict[str, Any]]:
        return [
            {
                "key": key,
                "title": f"{where}, {wording.ranks(ranks)}" if many_ranks else where,
                "stages": [{"name": name, "total": total, "values": values} for name, total, values in rows],
            }
            for (key, where, rows), ranks in self._ranks.items()
        ]
