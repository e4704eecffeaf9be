"""Builds compiles from events, one at a time, so that the memory needed depends on the largest and
not on the log.

A compile's events need not be together: its backward may be compiled lazily, and a make_fx graph
may be repaired long after it was traced. `whole_compiles` and `find_compile` include those events.
`stream_compiles` does not wait.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from graphlog.format.events import Event
from graphlog.logs.lineage import connected_graphs
from graphlog.logs.model import Compile, Process
from graphlog.logs.reader import Log

_SPAN_EDGES = {
    f"{kind}.{edge}": step
    for kind in ("compile", "phase", "graph", "copy")
    for edge, step in (("started", 1), ("finished", -1))
}
_MAY_NEVER_FINISH = ("dynamo", "compiled_autograd", "other")

_ProcessKey = tuple[str, int, int]  # equal to a Process, and quicker to make
_CompileKey = tuple[str, int, int, str]  # the same, and a compile id


def stream_compiles(events: Iterable[Event]) -> Iterator[Compile]:
    """Needs only one pass.

    A lazily compiled backward comes as a further Compile with the same compile id.
    """
    splitter = _Splitter()
    for event in events:
        if ended := splitter.add(event):
            yield from ended
    yield from splitter.current.values()


def whole_compiles(log: Log) -> Iterator[Compile]:
    """Every compile with its lazily compiled backward, and every trace outside torch.compile with
    its repairs.

    Compiles of one process that share an id, as they can after torch.compiler.reset(), come as one.
    """
    sizes: Counter[_CompileKey] = Counter()
    for rows in log.rows("compile_id"):
        sizes.update([(row.run, row.rank, row.pid, row.compile_id) for row in rows])
    return _assemble(log.events(), sizes, log.events(containing='"meta.repaired"'))


def find_compile(log: Log, process: Process, compile_id: str | None, graph: str) -> Compile:
    """The whole compile that holds `graph`, without building the others.

    Outside torch.compile, it also holds the graphs that passes moved its nodes from or to.
    """

    def own_events(containing: str | None) -> Iterator[Event]:
        return (
            e
            for e in log.events(containing)
            if e.get("compile_id") == compile_id and Process.of(e) == process
        )

    if compile_id:
        compiles = _assemble(own_events(f'"{compile_id}"'), Counter(), ())
    elif connected := connected_graphs(log, process, graph):
        compile = Compile(process)
        for event in log.events():
            if event.get("graph", event.get("joint")) in connected and Process.of(event) == process:
                compile.add(event)
        return compile
    else:
        compiles = _assemble(own_events(None), Counter(), own_events('"meta.repaired"'))
    return next(
        (compile for compile in compiles if graph in compile.graphs), Compile(process, compile_id)
    )


def _assemble(
    events: Iterable[Event], sizes: Counter[_CompileKey], repairs: Iterable[Event]
) -> Iterator[Compile]:
    """Yields a compile once it has as many events as `sizes` gives, or else at the end."""
    by_graph: dict[tuple[Process, str], list[Event]] = {}
    for event in repairs:
        if event["event"] == "meta.repaired" and "compile_id" not in event:
            by_graph.setdefault((Process.of(event), event["graph"]), []).append(event)

    def repaired(trace: Compile) -> Compile:
        for graph in list(trace.graphs):
            for repair in by_graph.pop((trace.process, graph), ()):
                trace.add(repair)
        return trace

    compiles: dict[_CompileKey, Compile] = {}
    traces = _Splitter()
    for event in events:
        if "compile_id" in event:
            key = (event["run"], event["rank"], event["pid"], event["compile_id"])
            (compiles.get(key) or compiles.setdefault(key, Compile(Process.of(event), key[3]))).add(
                event
            )
            sizes[key] -= 1
            if not sizes[key]:
                yield compiles.pop(key)
        elif event["event"] != "meta.repaired":
            yield from map(repaired, traces.add(event))
    yield from compiles.values()
    yield from map(repaired, traces.current.values())
    # An excerpt may lack the trace.
    yield from stream_compiles(event for rest in by_graph.values() for event in rest)


class _Splitter:
    """Finds where one compile ends and the next begins.

    Processes may be interleaved, if each is in order.
    """

    def __init__(self) -> None:
        self.current: dict[_ProcessKey, Compile] = {}
        self._open_spans: dict[_ProcessKey, int] = {}

    def add(self, event: Event) -> list[Compile]:
        """Returns the compiles that have ended."""
        name = event["event"]
        key = (event["run"], event["rank"], event["pid"])
        compile, ended = self.current.get(key), []
        if compile and (
            name == "run.started" or (not self._open_spans[key] and _begins_another(compile, event))
        ):
            ended.append(compile)
            compile = None
        if compile is None:
            # A killed process never logs run.finished, so its last compile would stay.
            if name == "run.started":
                idle = [
                    k
                    for k, other in self.current.items()
                    if other.compile_id and not self._open_spans[k]
                ]
                ended += [self.current.pop(k) for k in idle if k != key]
            compile = self.current[key] = Compile(Process(*key), event.get("compile_id"))
            self._open_spans[key] = 0
        compile.add(event)
        if name in _SPAN_EDGES and not event.get("purpose", "").startswith(_MAY_NEVER_FINISH):
            self._open_spans[key] = max(0, self._open_spans[key] + _SPAN_EDGES[name])
        elif name == "run.finished":
            ended.append(self.current.pop(key))
        return ended


def _begins_another(compile: Compile, event: Event) -> bool:
    name = event["event"]
    if name == "copy.started":
        return bool(compile.graphs) and event["joint"] not in compile.graphs
    has_other_id = event.get("compile_id") != compile.compile_id
    if _SPAN_EDGES.get(name) == 1:
        is_compiled_autograd = (compile.compile_id or "").startswith("!")
        return has_other_id or not (
            is_compiled_autograd or event.get("parent_graph") in compile.graphs
        )
    return "node" in event and has_other_id
