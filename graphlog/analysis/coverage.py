"""How much of a run `check` could see. Silence about a graph that it never saw must not read as a clean bill."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from graphlog.analysis import wording
from graphlog.analysis.model import Graph, Process, Unit

_CACHES = {"aot_autograd": "AOTAutograd", "fx_graph": "FX graph"}
_FRESH = "trace afresh with `graphlog run --fresh`, or TORCHINDUCTOR_AUTOGRAD_CACHE=0 TORCHINDUCTOR_FX_GRAPH_CACHE=0"


@dataclass
class Coverage:
    nodes: int = 0
    unknown_owners: int = 0
    partial_graphs: int = 0
    dynamo_graphs: int = 0
    ranks: set[int] = field(default_factory=set)
    cache_hits: dict[tuple[str, str], set[int]] = field(default_factory=dict)  # (compile id, cache): ranks
    _whole: Counter[tuple[Process, str | None]] = field(default_factory=Counter)  # graphs, by compile
    _hidden: set[tuple[Process, str | None]] = field(default_factory=set)
    _inducted: set[tuple[Process, str | None]] = field(default_factory=set)  # compiles with post-grad passes seen
    _follows_passes: set[Process] = field(default_factory=set)
    _caveats: dict[str, set[int]] = field(default_factory=dict)
    _unfinished: set[Process] = field(default_factory=set)
    _started: set[Process] = field(default_factory=set)
    _processes: set[Process] = field(default_factory=set)

    @property
    def graphs(self) -> int:
        """Graphs that were seen whole."""
        hidden = self._hidden - self._inducted
        return sum(count for key, count in self._whole.items() if key not in hidden)

    def count_whole(self, unit: Unit, compile_id: str | None) -> None:
        self._whole[unit.process, compile_id] += 1

    def add(self, unit: Unit) -> None:
        process = unit.process
        self.ranks.add(process.rank)
        self._processes.add(process)
        copy_sizes = {e["joint"]: e["node_count"] for e in unit.context if e["event"] == "copy.started"}
        members: dict[str, list[Graph]] = {}
        for graph in unit.graphs.values():
            self.dynamo_graphs += graph.purpose == "dynamo"
            traced_here = graph.started or any(node.made or node.verdict for node in graph.nodes.values())
            if graph.root or (graph.purpose in ("joint", "make_fx") and traced_here):
                members.setdefault(graph.root or graph.id, []).append(graph)
        for root, graphs in members.items():
            finished = (unit.graphs[root].finished if root in unit.graphs else None) or {}
            if "error" in finished or any(graph.purpose == "pattern" for graph in graphs):
                continue
            verdicts = sum(node.verdict is not None for graph in graphs for node in graph.nodes.values())
            if verdicts or root in copy_sizes or graphs[0].purpose == "joint":
                whole = verdicts == copy_sizes.get(root)
            else:
                made = sum(node.made is not None for node in unit.graphs[root].nodes.values())
                whole = made == finished.get("node_count")
            if whole:
                self.count_whole(unit, graphs[0].compile_id)
            else:
                self.partial_graphs += 1
        self._add_context(unit)

    def _add_context(self, unit: Unit) -> None:
        process = unit.process
        for event in unit.context:
            name, caveat = event["event"], None
            if name == "cache.hit":
                self.cache_hits.setdefault((event.get("compile_id", "?"), event["cache"]), set()).add(process.rank)
                if event["cache"] == "fx_graph" and process in self._follows_passes:
                    self._hidden.add((process, event.get("compile_id")))
            elif name == "stage.reached":
                if event["compile_stage"] == "post_grad":
                    self._inducted.add((process, event.get("compile_id")))
                elif event["compile_stage"] == "user" and not self._whole[process, event.get("compile_id")]:
                    self.count_whole(unit, event.get("compile_id"))
            elif name == "run.started":
                self._started.add(process)
                self._unfinished.add(process)
                settings = event["settings"]
                if isinstance(artifacts := settings.get("artifacts"), list) and "passes" in artifacts:
                    self._follows_passes.add(process)
                if settings.get("events") or settings.get("modules"):
                    caveat = "the log was filtered by the `events` or `modules` setting"
            elif name == "run.finished":
                self._unfinished.discard(process)
                if event["dropped"]:
                    caveat = f"{wording.plural(event['dropped'], 'event')} dropped while recording"
            elif name in ("probe.failed", "log.capped"):
                caveat = event["message"]
            elif name == "compile.finished" and "error" in event:
                caveat = f"compile {event.get('compile_id')} failed: {event['error']}"
            if caveat:
                self._caveats.setdefault(caveat, set()).add(process.rank)

    def caveats(self) -> list[str]:
        """What was not seen, a sentence each."""

        def on(ranks: set[int]) -> str:
            return f" ({wording.ranks(ranks)})" if len(self.ranks) > 1 else ""

        lines = [text + on(ranks) for text, ranks in self._caveats.items()]
        for cache, label in _CACHES.items():
            hits = {compile_id: ranks for (compile_id, which), ranks in self.cache_hits.items() if which == cache}
            if cache == "fx_graph":  # an AOTAutograd hit loads its graphs from there
                hits = {key: ranks for key, ranks in hits.items() if (key, "aot_autograd") not in self.cache_hits}
            if hits:
                names = wording.some([compile_id + on(ranks) for compile_id, ranks in hits.items()], 20)
                unseen = "nothing was traced" if cache == "aot_autograd" else "Inductor's passes did not run"
                lines.append(f"not seen: compile {names} had a cache hit ({label}), so {unseen}; {_FRESH}")
        if self._processes - self._started:
            lines.append("the log is an excerpt: it has no run.started line")
        if self._unfinished:
            ranks = {process.rank for process in self._unfinished}
            lines.append(f"the log has no run.finished line: the process was killed or is still running{on(ranks)}")
        if self.partial_graphs:
            graphs = wording.plural(self.partial_graphs, "graph")
            lines.append(f"only part of {graphs} is in the log, and only the lines present were checked")
        if self.unknown_owners:
            lines.append(f"the owner of {wording.plural(self.unknown_owners, 'backward node')} is unknown")
        return lines

    def why_nothing(self) -> str | None:
        """Why there was nothing to check; None if there was something."""
        if self.graphs:
            return None
        if self.cache_hits:
            return "every compile was served from a cache"
        if self.partial_graphs or self._processes - self._started:
            return "no graph is in the log whole"
        if self.dynamo_graphs:
            return "only Dynamo traced a graph; backward nodes come from a backend such as inductor or aot_eager"
        return "nothing was traced with the `annotation` artifact on"
