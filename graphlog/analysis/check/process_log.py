"""What the log of one process shows about how much of that process was seen."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from graphlog.analysis import wording
from graphlog.analysis.check.whole_graphs import traced_graphs
from graphlog.format.events import Event
from graphlog.logs.model import Compile
from graphlog.logs.read_event import ReadEvent

DOCTOR = "`graphlog doctor` shows which probes work on this torch"
WHOLE_LOG = "give the whole log"


class Gap(NamedTuple):
    """A part of the run that was not seen."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


@dataclass
class ProcessLog:
    started: Event | None = None
    first_time: int | None = None
    is_running: bool = False  # it has a run.started line, and no run.finished after that
    has_traced: bool = False
    faults: list[Gap] = field(default_factory=list)
    dynamo_graphs: int = 0
    partial_graphs: int = 0
    whole_graphs: set[str] = field(default_factory=set)
    graphs_without_owners: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    # Dynamo's reason, and the function.
    fallbacks: list[tuple[str, str]] = field(default_factory=list)
    # A compile id and a cache, as in `unseen_hits`.
    hits: list[tuple[str, str]] = field(default_factory=list)
    unseen_hits: list[tuple[str, str]] = field(default_factory=list)
    # A compile id, and the run that supplied its graphs.
    borrowed: list[tuple[str, str]] = field(default_factory=list)

    def add(self, compile: Compile) -> None:
        for event in compile.context:
            self._add_event(cast(ReadEvent, event))
        if self.first_time is None:
            first = next(iter(compile.context), None) or next(
                (node.traced for node in compile.nodes()), None
            )
            self.first_time = first["ts"] if first else None
        self._add_graphs(compile, has_failed=self._add_outcome(compile))

    def _add_event(self, event: ReadEvent) -> None:
        name = event["event"]
        self.has_traced |= event["artifact"] != "run"
        if name == "run.started":
            self.started, self.is_running = event, True
        elif name == "run.finished":
            self.is_running = False
            if not self.faults:  # a fault that is known already explains the loss
                self.faults += self._losses(event)
        elif name == "probe.failed":
            self.faults.append(Gap(event["message"], DOCTOR))
        elif name == "log.capped":
            self.faults.append(
                Gap(event["message"], "record again with a larger GRAPHLOG_MAX_SIZE")
            )
        elif name == "cache.hit":
            self._add_hit(event)

    def _losses(self, finished: ReadEvent) -> Iterator[Gap]:
        """What an exporter dropped matters only if it is missing from this log."""
        dropped_by = finished.get("dropped_by", {})
        by_exporters = sum(
            count for name, count in dropped_by.items() if name in self.setting("export")
        )
        if missing := finished.get("missing_lines", 0):
            remedy = (
                "free some disk space and record again" if dropped_by.get("json") else WHOLE_LOG
            )
            yield Gap(
                f"the log lacks {wording.plural(missing, 'line')} that the process wrote", remedy
            )
        elif (dropped := finished["dropped"] - by_exporters) > 0:
            yield Gap(f"{wording.plural(dropped, 'event')} dropped while recording", "record again")

    def _add_hit(self, hit: ReadEvent) -> None:
        compile_id = hit.get("compile_id", "?")
        if "borrowed_from_run" not in hit:
            self.hits.append((compile_id, hit["cache"]))
        if run := hit.get("hit_served_from_run"):
            self.borrowed.append((compile_id, run))
        if cache := hidden_by(hit, "passes" in self.setting("artifacts")):
            self.unseen_hits.append((compile_id, cache))

    def _add_outcome(self, compile: Compile) -> bool:
        """Returns whether the compile failed."""
        started, finished = (
            (compile.events(name) or [{}])[-1] for name in ("compile.started", "compile.finished")
        )
        if "fallback_reason" in finished:
            function = (
                f"{started['function']} ({wording.line_of(started)})" if started else "a function"
            )
            self.fallbacks.append((finished["fallback_reason"].rstrip("."), function))
        elif "error" in finished:
            self.failures.append(
                f"compile {finished.get('compile_id')} failed: {finished['error']}"
            )
        return "error" in finished

    def _add_graphs(self, compile: Compile, has_failed: bool) -> None:
        self.dynamo_graphs += sum(graph.purpose == "dynamo" for graph in compile.graphs.values())
        graphs = list(traced_graphs(compile))
        for graph in graphs:
            if graph.is_whole or self.is_filtered:
                self.whole_graphs.add(graph.id)
            elif not has_failed:
                self.partial_graphs += 1
            if graph.lacks_owners:
                self.graphs_without_owners.append(graph.id)
        # watch_pass can be given a graph whose trace is not in the log.
        watched = [
            event["graph"]
            for event in compile.events("stage.reached")
            if event["compile_stage"] == "user"
        ]
        if watched and not graphs and not self.whole_graphs:
            self.whole_graphs.add(watched[0])

    def setting(self, name: str) -> list[object]:
        """A setting that is a list. It is empty if the log does not say."""
        value = self.started["settings"].get(name) if self.started else None
        return list(value) if isinstance(value, list | tuple) else []

    @property
    def is_filtered(self) -> bool:
        return bool(self.setting("events") or self.setting("modules"))

    @property
    def restart(self) -> int:
        return self.started.get("restart", 0) if self.started else 0


def hidden_by(hit: ReadEvent, wants_passes: bool) -> str | None:
    """The cache whose work is not in the log because of this hit; None if the events of another
    compile show it.
    """
    if "hit_served_from_run" in hit:
        return "fx_graph" if wants_passes and not hit.get("hit_has_passes") else None
    if hit["cache"] == "fx_graph" and not wants_passes:
        return None  # it skips only Inductor's passes
    return None if hit.get("hit_within_lookup") else hit["cache"]
