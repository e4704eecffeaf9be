"""The answer of `graphlog memory`: what one step saves for its backward, and why that figure may
not be exact.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from graphlog.analysis import wording
from graphlog.analysis.breakdown import Breakdown, Grouping, Measure
from graphlog.analysis.coverage import Coverage
from graphlog.analysis.memory.listings import Listing, listings_of
from graphlog.analysis.memory.peak import Allocation
from graphlog.analysis.memory.step import GraphMemory, largest_step, total_saved
from graphlog.analysis.memory.tensors import Tensor, tensors_of
from graphlog.format.events import Event
from graphlog.logs.model import Compile, Graph, Process
from graphlog.logs.run import Run
from graphlog.runtime.errors import ExitStatus, GraphlogError
from graphlog.runtime.sizes import size

BYTES = Measure(("saved", "recomputed"), added=("saved",))
_FRESH = "record again with GRAPHLOG_FRESH=1 or `graphlog run --fresh`"


@dataclass
class Saved:
    """One step of one rank, which is the rank that saves most unless another was asked for."""

    rank: int
    counted: list[GraphMemory]
    alternatives: list[GraphMemory]  # the rank's other graphs, which do not run in the same step
    by_rank: dict[int, int]  # the total of each rank
    gaps: list[str]  # why the total may be wrong, on any rank, each with its remedy
    not_compiled: list[str]
    # What a profiled step saved. It replaces the total of the graphs.
    measured: list[Allocation] | None = None

    @property
    def total(self) -> int:
        if self.measured is not None:
            return sum(each.bytes for each in self.measured)
        return total_saved(self.counted)

    @property
    def tensors(self) -> list[Tensor]:
        """Every saved and recomputed tensor, parameters and inputs included.

        The largest comes first.
        """
        return sorted(
            (t for graph in self.counted for t in graph.tensors),
            key=lambda tensor: -(tensor.bytes or 0),
        )

    def breakdown(self, grouping: Grouping) -> Breakdown:
        if grouping.by == "kernel":
            raise GraphlogError(
                "memory is not grouped by kernel; choose module, class, line, op or label:KEY"
            )
        tensors = (
            tensor for graph in self.counted for tensor in graph.tensors if not tensor.is_free
        )
        items = [each.item() for each in tensors if each.is_recomputed or self.measured is None]
        items += [each.item("saved") for each in self.measured or ()]
        return Breakdown.of(items, BYTES, grouping)

    def data(self, grouping: Grouping, against: Saved | None = None) -> dict[str, Any]:
        data = self.breakdown(grouping).data(against.breakdown(grouping) if against else None)
        tensors = self.tensors
        return data | {
            "recomputed": sum(tensor.bytes or 0 for tensor in tensors if tensor.is_recomputed),
            "parameters": sum(
                tensor.bytes or 0 for tensor in tensors if tensor.kind == "parameter"
            ),
            "inputs": sum(tensor.bytes or 0 for tensor in tensors if tensor.kind == "input"),
            "measured": self.measured is not None,
            "rank": self.rank,
            "ranks": [{"rank": rank, "total": total} for rank, total in self.by_rank.items()],
            "graphs": [
                _graph_data(graph, graph in self.counted)
                for graph in (*self.counted, *self.alternatives)
            ],
            "tensors": [tensor.data() for tensor in tensors],
            "notes": self.notes(),
            "caveats": self.gaps_with(against),
        }

    def gaps_with(self, against: Saved | None) -> list[str]:
        return self.gaps + [f"in the other run, {gap}" for gap in (against.gaps if against else ())]

    def notes(self) -> list[str]:
        """What the total means, where that is not obvious. None of these makes it inexact."""
        if self.measured is not None:
            return []
        notes = []
        if not self.counted and not self.gaps:
            notes.append("no graph in the log has a backward, so nothing is saved")
        if any(not graph.listing.is_whole_step for graph in self.counted):
            notes.append("sizes are per call, and the total has one call of each graph")
        notes += [note for graph in self.counted for note in self._notes_on(graph)]
        if hooked := [
            g.listing.name for g in self.counted if g.listing.event["tensor_list"].get("hooks")
        ]:
            hooks = "under saved-tensor hooks, such as those of a checkpoint around it"
            notes.append(
                f"{wording.some(hooked)} ran {hooks}, which may drop or move what it saves"
            )
        return notes + [
            f"{sentence}; what eager code saves is not counted" for sentence in self.not_compiled
        ]

    def why_a_step_may_save_more(self) -> list[str]:
        """The log has each graph once, and cannot show what a whole step saves in these cases."""
        if self.measured is not None:
            return []
        reasons = [note for graph in self.counted for note in self._notes_on(graph)]
        reasons += self.not_compiled
        if not self.counted:
            reasons.append("no graph in the log has a backward")
        reasons += [
            f"{graph.listing.name} saves an input, which may be the result of another graph"
            for graph in self.counted[1:]
            if any(each.kind == "input" and "float" in each.dtype for each in graph.tensors)
        ]
        return [f"{reason}; `graphlog run --profile` measures a whole step" for reason in reasons]

    def _notes_on(self, graph: GraphMemory) -> Iterator[str]:
        listing = graph.listing
        have_their_own = {each.listing.started.get("compiled_module") for each in self.counted}
        if others := [
            module
            for module in listing.started.get("reusable_by", ())
            if module not in have_their_own
        ]:
            calls = len(others) + 1
            modules = (
                f"was compiled for {listing.started.get('compiled_module')} and can serve "
                f"{wording.some(others, 3)}"
            )
            yield (
                f"{listing.name} {modules} too; {calls:,} calls of it save "
                f"{size(calls * graph.saved)}"
            )
        if symbols := listing.event.get("symbol_values"):
            yield (
                f"{listing.name} has dynamic sizes, and its bytes are for "
                f"{_values(symbols | listing.other_symbols)}"
            )


def _values(symbols: dict[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sorted(symbols.items()))


def _graph_data(graph: GraphMemory, is_counted: bool) -> dict[str, Any]:
    listing = graph.listing
    names = {
        "graph": listing.graph,
        "compile_id": listing.compile_id,
        "function": listing.started.get("function"),
    }
    names["module"] = listing.started.get("compiled_module")
    symbols = listing.event.get("symbol_values", {})
    return names | {
        "symbols": symbols,
        "pass": listing.event.get("pass"),
        "saved": graph.saved,
        "counted": is_counted,
    }


def saved_of(run: Run, graph: str | None = None) -> Saved:
    """`graph` is a graph's id or a compile id, and leaves the others out.

    Raises an error if there is no answer.
    """
    coverage = Coverage(run)
    processes: dict[Process, _ProcessMemory] = {}
    for compile in run.compiles():
        processes.setdefault(compile.process, _ProcessMemory()).add(compile)
    graphs = {process: each.graphs for process, each in processes.items()}
    gaps = [str(gap) for gap in coverage.gaps_or_no_graph()] + _unlisted(processes)
    if gaps and not any(graphs.values()):
        raise GraphlogError(f"no answer: {gaps[0]}", ExitStatus.NO_ANSWER)
    graphs = graphs if graph is None else _only(graph, graphs)
    gaps += dict.fromkeys(
        gap for found in graphs.values() for each in found for gap in _why_inexact(each)
    )
    steps = {
        process: largest_step(found, processes[process].compiles)
        for process, found in graphs.items()
    }
    ordered = sorted(
        steps, key=lambda process: (total_saved(steps[process]), len(steps[process]), -process.rank)
    )
    by_rank = {process.rank: total_saved(steps[process]) for process in ordered}
    chosen = ordered[-1]
    others = [
        each for process in ordered if process.rank == chosen.rank for each in graphs[process]
    ]
    others = [each for each in others if each not in steps[chosen]]
    return Saved(
        chosen.rank,
        steps[chosen],
        others,
        dict(sorted(by_rank.items())),
        gaps,
        coverage.not_compiled(),
    )


@dataclass
class _ProcessMemory:
    compiles: list[Event] = field(default_factory=list)
    graphs: list[GraphMemory] = field(default_factory=list)
    # The compiles and traces that have a backward and no sizes.
    unlisted: list[str] = field(default_factory=list)

    def add(self, compile: Compile) -> None:
        self.compiles += compile.events("compile.started")
        listings = listings_of(compile)
        whole_steps: dict[str, Listing] = {}  # by graph, as each was last listed
        for listing in listings:
            if listing.is_whole_step:
                for replaced in listing.event["tensor_list"].get("replaces", ()):
                    whole_steps.pop(replaced, None)
                whole_steps[listing.graph] = listing
            else:
                self.graphs.append(GraphMemory(listing, tensors_of(listing, compile)))
        for event in compile.events("graph.reread"):
            if (step := whole_steps.get(event["graph"])) and event["ts"] > step.event["ts"]:
                step.changed_later |= (
                    not event["counts"].keys().isdisjoint(("node.inserted", "node.removed"))
                )
        self.graphs += [
            GraphMemory(each, tensors_of(each, compile)) for each in whole_steps.values()
        ]
        # Dynamo abandons a joint graph when it restarts, so a compile need not list every one.
        if not listings and (graph := next(filter(_has_backward, compile.graphs.values()), None)):
            self.unlisted.append(
                f"compile {graph.compile_id}" if graph.compile_id else f"graph {graph.id}"
            )


def _has_backward(graph: Graph) -> bool:
    finished = graph.finished
    if not finished or "error" in finished or "parent_graph" in (graph.started or {}):
        return False
    if graph.purpose == "make_fx":
        return any(
            node.created and node.created.get("role") == "backward" for node in graph.nodes.values()
        )
    return graph.purpose == "joint"


def _unlisted(processes: dict[Process, _ProcessMemory]) -> list[str]:
    names = list(dict.fromkeys(name for each in processes.values() for name in each.unlisted))
    cause = "an older graphlog recorded it, a filter left them out, or it was never partitioned"
    return (
        [f"the log has no tensor sizes for {wording.some(names)}: {cause}; record again"]
        if names
        else []
    )


def _only(name: str, graphs: dict[Process, list[GraphMemory]]) -> dict[Process, list[GraphMemory]]:
    chosen = {
        p: [g for g in found if name in (g.listing.graph, g.listing.compile_id)]
        for p, found in graphs.items()
    }
    if not any(chosen.values()):
        names = dict.fromkeys(
            g.listing.compile_id or g.listing.graph for found in graphs.values() for g in found
        )
        raise GraphlogError(
            f"no graph {name!r} saves tensors. These do: {wording.some(list(names), 20) or 'none'}"
        )
    return chosen


def _why_inexact(graph: GraphMemory) -> Iterator[str]:
    listing = graph.listing
    if not listing.is_complete:
        yield (
            f"only some of the tensors of {listing.name} are in the log; give the whole log, "
            "recorded without filters"
        )
    if listing.allocated is None and (listing.was_cached or listing.went_to_inductor):
        cause = (
            "its cache served the code" if listing.was_cached else "its buffers are not in the log"
        )
        remedy = f"; {_FRESH}" if listing.was_cached else ""
        yield (
            f"the sizes of {listing.name} are from before Inductor chose their layouts, because "
            f"{cause}{remedy}"
        )
    if listing.changed_later:
        remedy = "put the pass under graphlog.watch_pass, and record with GRAPHLOG=passes"
        yield f"a pass changed {listing.name} after its tensors were listed; {remedy}"
    if others := listing.other_symbols:
        here = _values({name: listing.symbols[name] for name in others})
        yield (
            f"a cache served {listing.name} as it was traced for {_values(others)}, but this run "
            f"has {here}; {_FRESH}"
        )
    unknown = [
        t for t in graph.tensors if t.bytes is None and not t.is_free and not t.is_recomputed
    ]
    if by_data := [
        f"{tensor.node} ({tensor.expression} bytes)" for tensor in unknown if tensor.expression
    ]:
        yield (
            f"the total leaves out {wording.some(by_data, 3)} of {listing.name}, whose size "
            "depends on the data"
        )
    if unusual := [tensor.node for tensor in unknown if not tensor.expression]:
        yield (
            f"the total leaves out {wording.some(unusual, 3)} of {listing.name}, which is not a "
            "dense tensor"
        )
