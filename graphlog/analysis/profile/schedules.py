"""The calls of each graph in a log, with the owners of their nodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from graphlog.analysis.compiled_modules import CompiledModules
from graphlog.analysis.profile.blocks import Blocks
from graphlog.analysis.profile.shares import (
    BACKWARD,
    FORWARD,
    UNATTRIBUTED,
    Call,
    Share,
    as_called_by,
    share_of,
)
from graphlog.format import events
from graphlog.format.events import Event
from graphlog.logs.model import Compile, Process
from graphlog.logs.run import Run

_MAX_SUBGRAPH_DEPTH = 8


@dataclass(eq=False)
class Schedule:
    """The code that runs one graph."""

    compile_id: str | None
    graph: str
    purpose: str
    is_inductor: bool
    ts: int
    calls: list[Call]
    # Those under which its compile looked for graphs in Inductor's cache.
    cache_keys: frozenset[str]

    def has_owners_of(self, other: Schedule) -> bool:
        """Whether it makes no difference which of the two ran."""
        return self._owners == other._owners

    @cached_property
    def _owners(self) -> list[list[object]]:
        return [
            [(share.owner, share.row, share.phase) for share in call.shares] for call in self.calls
        ]


@dataclass
class RecordedProcess:
    process: Process
    started: float = math.inf
    finished: float = math.inf
    has_annotation: bool = False
    schedules: list[Schedule] = field(default_factory=list)
    compiles: set[str] = field(default_factory=set)  # their ids
    optimizers: dict[str, str] = field(default_factory=dict)  # compiled ones, by compile id
    cache_hits: set[str] = field(default_factory=set)  # the ids of the compiles that a cache served
    # By compile id.
    blocks: dict[str | None, Blocks] = field(default_factory=dict)


def read_schedules(run: Run) -> list[RecordedProcess]:
    processes: dict[Process, RecordedProcess] = {}
    modules = CompiledModules.of(run)
    for compile in run.compiles():
        recorded = processes.setdefault(compile.process, RecordedProcess(compile.process))
        for event in compile.events("run.started"):
            recorded.started = event["ts"]
        for event in compile.events("run.finished"):
            recorded.finished = event["ts"]
        recorded.has_annotation |= any(
            event["artifact"] == "annotation" for event in compile.context
        )
        if compile.compile_id:
            recorded.compiles.add(compile.compile_id)
            for event in compile.events("compile.started"):
                if event.get("function_module", "").startswith("torch.optim."):
                    recorded.optimizers[compile.compile_id] = event["function"].partition(".")[0]
            if compile.events("cache.hit"):
                recorded.cache_hits.add(compile.compile_id)
            block = compile.module or ""
            others = modules.other_paths(compile.process, compile.compile_id, block)
            recorded.blocks[compile.compile_id] = Blocks(block, others)
        recorded.schedules += schedules_of(compile)
    for recorded in processes.values():
        # The first frame of a compiled update is a wrapper in the base class.
        classes = set(recorded.optimizers.values()) - {"Optimizer", "_use_grad_for_differentiable"}
        if len(classes) == 1:
            recorded.optimizers = dict.fromkeys(recorded.optimizers, classes.pop())
    return list(processes.values())


def schedules_of(compile: Compile) -> Iterator[Schedule]:
    generated = compile.events("code.generated")
    by_inductor = {event["graph"] for event in generated if event["generated_by"] == "inductor"}
    lookups = (*compile.events("cache.hit"), *compile.events("cache.missed"))
    keys = frozenset(
        event["cache_key"]
        for event in lookups
        if event["cache"] == "fx_graph" and "cache_key" in event
    )
    for event in generated:
        is_inductor = event["generated_by"] == "inductor"
        if "subgraph" not in event and (is_inductor or event["graph"] not in by_inductor):
            calls = list(_calls(compile, event, 0))
            yield Schedule(
                compile.compile_id,
                event["graph"],
                event["purpose"],
                is_inductor,
                event["ts"],
                calls,
                keys,
            )


def _calls(compile: Compile, event: Event, depth: int) -> Iterator[Call]:
    graph = event["graph"]
    unknown = Share(
        BACKWARD if event["purpose"] == "backward" else FORWARD, None, UNATTRIBUTED, graph=graph
    )

    def shares_of(call: events.Call) -> list[Share]:
        nodes = [compile.node(graph, name) for name in call.get("nodes", ())]
        return [share_of(node) if node else unknown for node in nodes] or [unknown]

    callers = [
        call for call in event["graph_calls"] if "subgraph" in call and depth < _MAX_SUBGRAPH_DEPTH
    ]
    blocks, code = [shares_of(call)[0].owner or {} for call in callers], _code(compile, event)
    called = {call["subgraph"] for call in callers}
    bodies = {
        subgraph: list(_calls(compile, code[subgraph], depth + 1))
        for subgraph in called & code.keys()
    }
    for call in event["graph_calls"]:
        if (subgraph := call.get("subgraph")) and subgraph in bodies:
            caller = shares_of(call)[0]
            for inner in bodies[subgraph]:
                yield replace(
                    inner, shares=[as_called_by(caller, each, blocks) for each in inner.shares]
                )
        else:
            yield Call(
                call.get("kernel") or call.get("operator"),
                "kernel" in call,
                shares_of(call),
                call.get("flops", 0),
            )


def _code(compile: Compile, parent: Event) -> dict[str, Event]:
    """By graph, the last code that was generated in the same way as `parent`."""
    return {
        e["graph"]: e
        for e in compile.events("code.generated")
        if e["generated_by"] == parent["generated_by"]
    }
