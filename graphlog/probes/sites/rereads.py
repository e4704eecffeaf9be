"""The moments at which a traced graph is read again, so that the log has what the graph ends up
with.

None of them is on the path of a training step, apart from a graph's first call.
"""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from graphlog.probes import torch_api
from graphlog.probes.patching.guard import call_guarded, hide_from_dynamo
from graphlog.probes.patching.patch import Patch
from graphlog.probes.repair import corrections
from graphlog.probes.repair.followed_graphs import read, read_one
from graphlog.probes.tracing import followed
from graphlog.probes.tracing.followed import FollowedGraph, FollowedModule, Key
from graphlog.probes.tracing.frames import callers, calling_code
from graphlog.probes.tracing.state import state
from graphlog.recording import dispatcher

_WHERE = "reading a graph again"
# torchtitan's tracer calls this function of its own module on the graph that make_fx returns.
_TORCHTITAN_COPY_STEP = "_copy_fwd_metadata_to_bw_nodes"

# The graphs that were traced or recompiled since the last trace or compile began.
_recent: dict[Key, None] = {}
_undo_wrappers: list[Callable[[], None]] = []


def follow(graphs: list[tuple[str, Any]]) -> None:
    """`graphs` are a graph that has been logged up to now, and its subgraphs, each with
    its path.
    """
    key = weakref.ref(graphs[0][1])
    followed.modules[key] = FollowedModule([FollowedGraph(*each) for each in graphs])
    _recent[key] = None


def follow_trace(graphs: list[tuple[str, Any]], purpose: str) -> None:
    """For a graph whose trace has just ended, and on which PyTorch runs no copy step."""
    follow(graphs)
    if state.is_repairing and purpose == "make_fx":
        module = followed.modules[key := weakref.ref(graphs[0][1])]
        if caller := next(
            (frame for frame in callers() if _TORCHTITAN_COPY_STEP in frame.f_code.co_names), None
        ):
            module.root.has_own_copy_step = True
            _watch_torchtitans_copy_step(caller.f_globals, key)
        else:
            corrections.repair_followed(module)


def read_recent(reason: str) -> None:
    """Also takes our wrappers off, so that no tracer meets them."""
    while _undo_wrappers:
        _undo_wrappers.pop()()
    freed = [key for key in list(followed.modules) if key() is None]
    for key in (*freed, *_recent):
        _recent.pop(key, None)
        read_one(key, reason)


def read_all() -> None:
    """For the end of a recording or of repair, and for a question to a capture that is still
    recording.
    """
    _recent.update(dict.fromkeys(list(followed.modules)))
    call_guarded(_WHERE, read_recent, "final")


def forget_all() -> None:
    while _undo_wrappers:
        _undo_wrappers.pop()()
    followed.modules.clear()
    _recent.clear()


def backend_returned() -> None:
    """A compile's joint graph has been partitioned by now, so nothing that is done to it matters
    any more.
    """
    compile_id = dispatcher.with_compile_id({}).get("compile_id")
    for key, module in list(followed.modules.items()):
        if module.root.purpose == "joint" and module.root.fields.get("compile_id") == compile_id:
            _recent.pop(key, None)
            read_one(key, "compiled")
            followed.modules.pop(key, None)
    read_recent("compiled")


def _handed_to_inductor(*args: Any, **kwargs: Any) -> None:
    """What Inductor then does to the graph is for the `passes` artifact to say."""
    for value in (*args[:1], *kwargs.values()):
        if isinstance(value, torch.fx.GraphModule):
            read([value], "compiled")
            followed.modules.pop(weakref.ref(value.graph), None)


def _recompiled(call: tuple[Any, ...], result: object) -> None:
    graph_module = call[0]
    if (module := followed.modules.get(key := weakref.ref(graph_module.graph))) is None:
        return
    _recent[key] = None
    # PyTorch itself recompiles often, and in the middle of its work.
    if not calling_code().co_filename.startswith(torch_api.TORCH_DIR):
        read_one(key, "recompiled")
    if module.root.purpose == "make_fx" and "_wrapped_call" in vars(type(graph_module)):
        _watch_first_call(type(graph_module), key)


def _watch_first_call(own_class: type, key: Key) -> None:
    """Each GraphModule has a class of its own.

    The wrapper takes itself off, so later calls run none of our code.
    """
    original = vars(own_class)["_wrapped_call"]
    if isinstance(original, staticmethod):
        return  # it is watched already

    def first_call(*args: Any, **kwargs: Any) -> Any:
        undo()
        call_guarded(_WHERE, read_one, key, "called")
        return original(*args, **kwargs)

    hide_from_dynamo(first_call, callees_too=False)
    own_class._wrapped_call = staticmethod(first_call)  # type: ignore[attr-defined]
    _undo_wrappers.append(undo := functools.partial(setattr, own_class, "_wrapped_call", original))


def _watch_torchtitans_copy_step(names: dict[str, Any], key: Key) -> None:
    """Repair must come after that step, which writes over labels, and before the passes that follow
    it at once.
    """
    original = names.get(_TORCHTITAN_COPY_STEP)
    if original is None:
        return

    def copy_step(*args: Any, **kwargs: Any) -> Any:
        undo()
        result = original(*args, **kwargs)
        call_guarded(_WHERE, read_one, key, "copied")
        return result

    def undo() -> None:
        if names.get(_TORCHTITAN_COPY_STEP) is copy_step:
            names[_TORCHTITAN_COPY_STEP] = original

    names[_TORCHTITAN_COPY_STEP] = copy_step
    _undo_wrappers.append(undo)


def _compile_starts(*args: object, **kwargs: object) -> None:
    read_recent("next_trace")


if hasattr(os, "register_at_fork"):
    # The child's log has nothing about its parent's graphs.
    os.register_at_fork(after_in_child=forget_all)

_COMPILE_FX = "torch._inductor.compile_fx"
PATCHES = (
    Patch("torch.fx.graph_module", "GraphModule.recompile", after=_recompiled),
    Patch("torch._dynamo.convert_frame", "get_compile_id", _compile_starts),
    Patch(_COMPILE_FX, "_recursive_pre_grad_passes", _handed_to_inductor),
    Patch(_COMPILE_FX, "_recursive_joint_graph_passes", _handed_to_inductor),
    Patch(_COMPILE_FX, "fx_codegen_and_compile", _handed_to_inductor),
    Patch(
        "torch.fx.passes.regional_inductor", "_create_inductor_marked_regions", _handed_to_inductor
    ),
)
