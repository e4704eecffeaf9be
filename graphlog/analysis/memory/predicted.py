"""The peak of a forward and backward, predicted from the compile alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from graphlog.analysis.memory.peak import INPUTS, Allocation, Peak
from graphlog.analysis.memory.step import GraphMemory
from graphlog.format.events import Event, LiveTensor, Owner
from graphlog.logs.model import Compile, Graph

_LEFT_OUT = (
    "the prediction leaves out the optimizer's state, gradients that are kept from before, eager "
    "code, results that the program keeps, and the kernels' own workspaces"
)


class _Graphs(NamedTuple):
    """The forward and backward of one compile."""

    joint: Graph
    latest: dict[str, Event]  # by phase; Inductor's lists replace those of the graphs
    parameters: list[Allocation]
    inputs: list[Allocation]
    saved: list[Allocation]


def predicted_peak(graphs: Sequence[tuple[Compile, GraphMemory]]) -> Peak | None:
    """The forwards are taken to run once each in the order given, and the backwards in reverse."""
    found = [_graphs_of(*each) for each in graphs]
    chain = [each for each in found if each]
    if not chain or len(chain) < len(found):
        return None
    always = [*chain[0].inputs, *(tensor for each in chain for tensor in each.parameters)]
    peaks = []
    for place, each in enumerate(chain):
        held = [*always, *(tensor for before in chain[:place] for tensor in before.saved)]
        later = (tensor for after in chain[place + 1 :] for tensor in after.parameters)
        gradients = [replace(tensor, kind="gradients") for tensor in later]
        for phase, event in each.latest.items():
            own = [t for t in event["live_tensors"] if t["kind"] not in ("parameters", "inputs")]
            live = [*held, *(_allocation(tensor, each.joint) for tensor in own)]
            live += gradients if phase == "backward" else each.inputs if place else []
            running = each.joint.node(event["peak_node"])
            peaks.append(Peak(live, False, phase, (running and running.owner) or {}))
    peak = max(peaks, key=lambda each: each.bytes)
    peak.notes.append(_LEFT_OUT)
    if any(len({event["generated_by"] for event in each.latest.values()}) > 1 for each in chain):
        peak.notes.append("Inductor never compiled the backward, so its tensors count unfused")
    peak.why_too_low = "the peak is only a prediction, which knows no optimizer"
    return peak


def _graphs_of(compile: Compile, memory: GraphMemory) -> _Graphs | None:
    """None unless the compile has exactly one forward and backward, which one module runs."""
    events, joint = compile.events("peak.predicted"), compile.graphs.get(memory.listing.graph)
    by_graph = [event for event in events if event["generated_by"] == "fx"]
    if len(by_graph) != 2 or joint is None or memory.listing.started.get("reusable_by"):
        return None
    parameters, inputs = (
        [_allocation(each, joint) for each in by_graph[0]["live_tensors"] if each["kind"] == kind]
        for kind in ("parameters", "inputs")
    )
    saved = [
        Allocation(each.bytes or 0, "activations", cast(Owner | None, each.owner), op=each.op)
        for each in memory.tensors
        if not each.is_free and not each.is_recomputed
    ]
    return _Graphs(joint, {event["phase"]: event for event in events}, parameters, inputs, saved)


def _allocation(tensor: LiveTensor, joint: Graph) -> Allocation:
    if tensor["kind"] == "inputs":
        return Allocation(tensor["bytes"], row=INPUTS)
    node = joint.node(tensor["node"])
    # A parameter, or the gradient of a result, belongs to the first node that reads it.
    if node and node.traced.get("op") == "placeholder":
        node = next(iter(joint.readers.get(node, ())), None)
    allocation = Allocation(tensor["bytes"], tensor["kind"], node.owner if node else None)
    if node:
        allocation.graph, allocation.node = joint.id, node.name
        allocation.op = node.traced.get("target", "") if tensor["kind"] != "parameters" else ""
    return allocation
