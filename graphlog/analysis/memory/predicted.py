"""The peak of a forward and backward, predicted from the compile alone."""

from __future__ import annotations

from graphlog.analysis.memory.peak import Allocation, Peak
from graphlog.format.events import Event, LiveTensor
from graphlog.logs.model import Compile, Graph

_LEFT_OUT = (
    "the prediction leaves out the optimizer's state, gradients that are kept from before, eager "
    "code, results that the program keeps, and the kernels' own workspaces"
)
_INPUTS = "(inputs)"


def predicted_peak(compile: Compile, joint: Graph | None) -> Peak | None:
    """None unless the compile has exactly one forward and backward."""
    events = compile.events("peak.predicted")
    by_graph = [event for event in events if event["generated_by"] == "fx"]
    if len(by_graph) != 2 or joint is None:
        return None
    # Inductor's own lists come later, and replace those of the graphs.
    latest = {event["phase"]: event for event in events}
    always = [t for t in by_graph[0]["live_tensors"] if t["kind"] in ("parameters", "inputs")]
    peaks = [_peak_of(event, always, joint) for event in latest.values()]
    peak = max(peaks, key=lambda each: each.bytes)
    peak.notes.append(_LEFT_OUT)
    if len({event["generated_by"] for event in latest.values()}) > 1:
        peak.notes.append("Inductor never compiled the backward, so its tensors count unfused")
    peak.why_too_low = "the peak is only a prediction, which knows no optimizer"
    return peak


def _peak_of(event: Event, always: list[LiveTensor], joint: Graph) -> Peak:
    own = [each for each in event["live_tensors"] if each["kind"] not in ("parameters", "inputs")]
    running = joint.node(event["peak_node"])
    live = [_allocation(each, joint) for each in (*always, *own)]
    return Peak(live, False, event["phase"], (running and running.owner) or {})


def _allocation(tensor: LiveTensor, joint: Graph) -> Allocation:
    if tensor["kind"] == "inputs":
        return Allocation(tensor["bytes"], row=_INPUTS)
    node = joint.node(tensor["node"])
    # A parameter, or the gradient of a result, belongs to the first node that reads it.
    if node and node.traced.get("op") == "placeholder":
        node = joint.first_readers.get(node)
    allocation = Allocation(tensor["bytes"], tensor["kind"], node.owner if node else None)
    if node:
        allocation.graph, allocation.node = joint.id, node.name
        allocation.op = node.traced.get("target", "") if tensor["kind"] != "parameters" else ""
    return allocation
