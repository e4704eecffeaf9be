"""Gathers the events that list what one graph saves and recomputes, and applies Inductor's layouts
to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from graphlog.format.events import Event, GraphTensor, Storage
from graphlog.logs.model import Compile, Process

FREE = ("parameter", "input")  # the kinds of storage that exist whether or not they are saved
# Their kinds once Inductor has copied them.
_AS_COPY = {"parameter": "weight_copy", "input": "input_copy"}


@dataclass(eq=False)
class Listing:
    process: Process
    event: Event  # `tensors.listed`
    started: Event  # the `compile.started` of its compile; empty outside torch.compile
    symbols: dict[str, int]  # the dynamic sizes at which this run traced the function
    saved: list[GraphTensor] = field(default_factory=list)
    recomputed: list[GraphTensor] = field(default_factory=list)
    allocated: list[Storage | None] | None = None  # by Inductor, for each output
    went_to_inductor: bool = False
    was_cached: bool = False  # Inductor's cache served its forward
    changed_later: bool = False  # by a pass that was not seen
    # The dynamic sizes that differ in a cache's entry, with the values that they have there.
    other_symbols: dict[str, int] = field(default_factory=dict)

    @property
    def graph(self) -> str:
        return self.event["graph"]

    @property
    def compile_id(self) -> str | None:
        return self.event.get("compile_id")

    @property
    def name(self) -> str:
        return f"compile {self.compile_id}" if self.compile_id else f"graph {self.graph}"

    @property
    def is_whole_step(self) -> bool:
        return self.event["purpose"] in ("make_fx", "rebuilt") or "pass" in self.event

    @property
    def is_complete(self) -> bool:
        return len(self.saved) + len(self.recomputed) == self.event["tensor_list"]["length"]

    def note_symbols(self, event: Event) -> None:
        for name, value in event.get("symbol_values", {}).items():
            if self.symbols.setdefault(name, value) != value:
                self.other_symbols[name] = value

    def storage_of(self, tensor: GraphTensor) -> Storage:
        """The storage that the tensor has when the graph runs."""
        traced, position = tensor["storage"], tensor.get("output", -1)
        final = (
            self.allocated[position]
            if self.allocated and 0 <= position < len(self.allocated)
            else None
        )
        if final is None:
            return traced
        if final["kind"] == "input":
            return {
                **traced,
                "name": final["name"],
                "kind": traced["kind"] if traced["kind"] in FREE else "input",
            }
        return {**final, "kind": _AS_COPY.get(traced["kind"], traced["kind"])}


def listings_of(compile: Compile) -> list[Listing]:
    """In the order of the log.

    Inductor compiles a forward right after its partition, so its events follow.
    """
    listings: list[Listing] = []
    started: Event = {}
    symbols: dict[str, int] = {}
    latest = None
    for event in compile.context:
        name = event["event"]
        if name == "compile.started":
            started, symbols, latest = event, {}, None
        elif name == "symbols.traced":
            symbols = event["symbol_values"]
        # A restart abandons the earlier attempt.
        elif name == "phase.started" and event["phase"] == "dynamo":
            listings, latest = [each for each in listings if each.started is not started], None
        elif name == "tensors.listed":
            listings.append(latest := Listing(compile.process, event, started, dict(symbols)))
            latest.note_symbols(event)
        elif latest:
            _add(latest, event)
    return listings


def _add(listing: Listing, event: Event) -> None:
    name = event["event"]
    if name == "tensor.saved_for_backward" and event["graph"] == listing.graph:
        listing.saved.append(event["graph_tensor"])
    elif name == "tensor.recomputed_in_backward" and event["graph"] == listing.graph:
        listing.recomputed.append(event["graph_tensor"])
    elif listing.is_whole_step or listing.allocated is not None:
        return
    elif name == "outputs.allocated":
        listing.allocated = event["output_storages"]
        listing.note_symbols(event)
    elif name == "phase.started" and event["phase"] == "inductor":
        listing.went_to_inductor = True
    elif name == "cache.hit" and event["cache"] == "fx_graph":
        listing.was_cached = True
