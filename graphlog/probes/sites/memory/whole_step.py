"""The saved tensors of a graph that holds a whole step: the forward values that its backward nodes
read.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphlog.probes import torch_api
from graphlog.probes.patching.patch import Patch
from graphlog.probes.sites.memory.listing import Listing
from graphlog.probes.tracing import graphs
from graphlog.probes.tracing.frames import calling_code
from graphlog.probes.tracing.places import input_names, target_name
from graphlog.probes.tracing.state import GraphState

# autograd makes the gradient of the loss just before its engine starts. It is not saved, and does
# not keep the loss.
_LOSS_GRADIENT = "loss_gradient"
_READERS = ("backward", "recompute")


@dataclass
class _Step:
    """What was known of a graph when it was last listed.

    A pass that copies the graph keeps the names of its nodes.
    """

    weights: set[str]
    roles: dict[str, str]  # by name: `forward`, one of `_READERS`, or `_LOSS_GRADIENT`
    structure: int = 0  # a hash of its nodes and their inputs


_steps: weakref.WeakKeyDictionary[Any, _Step] = weakref.WeakKeyDictionary()  # by FX graph


def _traced(call: tuple[Any, ...], module: Any) -> None:
    graph = graphs.known(module.graph)
    if graph is None or graph.purpose != "make_fx" or graph.parent or not graph.evidence:
        return
    arguments = zip(module.graph.find_nodes(op="placeholder"), tree_leaves(call[2:]), strict=False)
    weights = {
        node.name for node, argument in arguments if isinstance(argument, torch.nn.Parameter)
    }
    attributes = module.graph.find_nodes(op="get_attr", sort=False)
    weights |= {
        node.name for node in attributes if node.target.startswith(torch_api.PARAMETER_ATTRIBUTE)
    }
    roles = {node.name: _traced_role(node, graph) for node in module.graph.nodes}
    if listing := _listing(module.graph, _Step(weights, roles)):
        listing.emit()


def _traced_role(node: Any, graph: GraphState) -> str:
    if evidence := graph.evidence.get(node.name):
        return "recompute" if evidence.role == "recompute" else "backward"
    is_ones = (
        target_name(node.target) == "aten.ones_like.default"
        and getattr(node.meta.get("val"), "ndim", 1) == 0
    )
    return (
        _LOSS_GRADIENT
        if is_ones and all(user.name in graph.evidence for user in node.users)
        else "forward"
    )


def _recompiled(call: tuple[Any, ...], result: object) -> None:
    """A pass that is not watched shows only in this.

    PyTorch's own code also recompiles in the middle of its work.
    """
    fx_graph = call[0].graph
    if (known := _steps.get(fx_graph)) is None or known.structure == _structure(fx_graph):
        return
    if not calling_code().co_filename.startswith(torch_api.TORCH_DIR) and (
        listing := _listing(fx_graph, known)
    ):
        listing.emit()


def _structure(fx_graph: Any) -> int:
    return hash(tuple((node.name, *input_names(node)) for node in fx_graph.nodes))


def list_after_pass(
    name: str, given: Sequence[Any], traced: Sequence[Any], returned: Sequence[Any]
) -> None:
    """Lists the graphs that a watched pass ends up with.

    The arguments hold graphs or graph modules.
    """
    given, traced, returned = (
        [getattr(root, "graph", root) for root in roots] for roots in (given, traced, returned)
    )
    earlier = [fx_graph for fx_graph in (*given, *traced) if fx_graph in _steps]
    results = returned or traced or given
    replaces = {graphs.of_graph(fx_graph).id for fx_graph in earlier if fx_graph not in results}
    weights = {name for fx_graph in earlier for name in _steps[fx_graph].weights}
    for fx_graph in results if earlier else ():
        if listing := _listing(
            fx_graph, _Step(weights, _steps.get(fx_graph, _steps[earlier[-1]]).roles)
        ):
            listing.emit(name, replaces)


def _listing(fx_graph: Any, known: _Step) -> Listing | None:
    """None if the graph has no backward."""
    roles = _roles(fx_graph, known)
    if "backward" not in roles.values():
        return None
    _steps[fx_graph] = _Step(
        known.weights, {node.name: role for node, role in roles.items()}, _structure(fx_graph)
    )
    listing = Listing(graphs.of_graph(fx_graph), fx_graph, known.weights)
    for node, role in roles.items():
        if role == "forward" and (
            readers := [user for user in node.users if roles[user] in _READERS]
        ):
            listing.add_saved(node, readers)
    for node, role in roles.items():
        if role == "recompute":
            listing.add_recomputed(node, [user for user in node.users if roles[user] == "backward"])
    return listing


def _roles(fx_graph: Any, known: _Step) -> dict[Any, str]:
    """A node that a pass made is backward if it reads a gradient, and otherwise goes by where it
    stands.
    """
    roles: dict[Any, str] = {}
    has_backward_begun = False
    for node in fx_graph.nodes:
        if not node.op.startswith("call_"):
            roles[node] = "forward"
        elif node.name in known.roles:
            roles[node] = known.roles[node.name]
        elif any(roles[each] == "backward" for each in node._input_nodes):
            roles[node] = "backward"
        else:
            roles[node] = "recompute" if has_backward_begun else "forward"
        has_backward_begun |= roles[node] == "backward"
    return roles


PATCHES = (
    Patch("torch.fx.experimental.proxy_tensor", "_MakefxTracer.trace", after=_traced),
    Patch("torch.fx.graph_module", "GraphModule.recompile", after=_recompiled),
)
