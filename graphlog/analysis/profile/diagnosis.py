"""Says why a trace and a log, or parts of them, cannot be joined, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.profile.join import Join, NotJoined
from graphlog.runtime.errors import ExitStatus, GraphlogError

CPP_KERNEL_SETTING = "TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE"
_RECORD = "Record with GRAPHLOG=annotation,passes, or use `graphlog run --profile`"
_CACHE = (
    "Record with GRAPHLOG=annotation,passes and GRAPHLOG_FRESH=1, or use `graphlog run --profile`"
)


def require_an_answer(join: Join) -> None:
    """If one graph differs in another process, the likeness of the others may be chance."""
    path, recorded = join.trace.path, join.recorded
    differing = [problem for problem in join.not_joined if problem.reason]
    generates_triton = any(
        call.is_generated and not call.is_cpp for each in recorded.schedules for call in each.calls
    )
    # A timeline, or the time of eager modules, is worth showing without the compiled code's owners.
    shows_more = join.trace.device != "cpu" or any(each.module for each in join.executions.all)
    if all(each.is_launch for ranges in join.trace.threads for each in ranges):
        message = (
            f"{path} has no operators. Profile with ProfilerActivity.CPU among the activities."
        )
    elif join.trace.device == "cpu" and generates_triton and (join.runs or join.not_joined):
        message = (
            f"{path} has no kernels, although the compiled code runs on a GPU. Profile with "
            "ProfilerActivity.CUDA among the activities."
        )
    elif differing and not (join.is_same_process and join.runs):
        message = f"{path} and the log do not belong together: {_describe(differing[0], join)}"
    elif join.runs and not recorded.has_annotation:
        message = f"the log does not have the owners of any node. {_RECORD}."
    elif join.not_joined and not (join.runs or join.has_ambiguous_graphs or shows_more):
        problem = next(iter(join.not_joined))
        message = f"{path} cannot be joined to the log: {_describe(problem, join)}"
    else:
        return
    raise GraphlogError(message, ExitStatus.NO_ANSWER)


def gaps(join: Join) -> Iterator[str]:
    for problem in join.not_joined:
        yield f"some time is unattributed because {_describe(problem, join)}"
    if join.has_ambiguous_graphs:
        yield (
            "some time is unattributed because several graphs in the log make the same calls for "
            "different owners; use `graphlog run --profile`"
        )
    if join.lost_kernels:
        yield (
            f"the trace lacks {wording.plural(join.lost_kernels, 'kernel')} that the program "
            "launched, since the profiler dropped records or stopped early; profile fewer steps"
        )


def notes(join: Join, rank: int) -> Iterator[str]:
    if join.steps.left_out:
        turns = wording.plural(join.steps.left_out, "turn")
        yield f"Left out: {turns} of the loop that held other work, such as an evaluation."
    has_owners = join.runs or join.not_joined or any(each.module for each in join.executions.all)
    if not has_owners and not join.has_ambiguous_graphs:
        yield (
            "The trace names no module and none of the log's graphs. Profile with with_stack=True "
            "or use `graphlog run --profile`, or see `--by op`."
        )
    if join.lacks_cpp_kernels:
        yield (
            "Inductor's C++ kernels are not in the trace, so their time is unattributed. "
            f"Run with {CPP_KERNEL_SETTING}=1, or use `graphlog run --profile`."
        )
    for traced_for, together in join.blocks_not_told_apart.items():
        yield (
            "One graph serves several blocks, and the trace does not say which of them ran it. "
            "They are shown "
            f"together as {together}, with the labels of {traced_for}. To tell them apart, use "
            "`graphlog run --profile` or call each block within record_function(ITS_PATH)."
        )
    if join.has_users_replays:
        yield (
            "The program replays a CUDA graph of its own. Only what runs between the first and "
            "the last Triton kernel "
            "of a compiled graph has an owner there, and the rest is unattributed."
        )
    if (count := len(join.trace.unlaunched)) and not join.trace.metadata:
        yield (
            f"{wording.plural(count, 'kernel')} had been launched before the trace began. They are "
            "in the timeline, and in no row."
        )
    if join.runs and rank != (recorded := join.recorded.process.rank):
        yield (
            "The log does not have every rank that was traced. Those that it lacks make the same "
            "calls as rank "
            f"{recorded}, and are shown with that rank's modules."
        )


def _describe(problem: NotJoined, join: Join) -> str:
    graph = f"compile {problem.compile_id}" if problem.compile_id else "a compiled graph"
    if problem.reason:
        return f"in {graph}, {problem.reason}."
    if problem.compile_id in join.recorded.cache_hits:
        return f"{graph} came from PyTorch's cache, and no earlier log has its calls. {_CACHE}."
    if not join.recorded.schedules:
        advice = f"{_RECORD}. The backend must not be `eager`"
        return f"{graph} runs in the trace, and no log has the calls of any graph. {advice}."
    return (
        f"{graph} runs in the trace, and the log does not have its calls. Record and profile the "
        "same program."
    )
