"""Says why a trace and a log, or parts of them, cannot be joined, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator

from graphlog.analysis import wording
from graphlog.analysis.profile.join import Join, NotJoined
from graphlog.analysis.profile.schedules import RecordedProcess
from graphlog.runtime.errors import ExitStatus, GraphlogError

CPP_KERNEL_SETTING = "TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE"
_RECORD = "Record with GRAPHLOG=annotation,passes, or use `graphlog run --profile`"
_CACHE = (
    "Record with GRAPHLOG=annotation,passes and GRAPHLOG_FRESH=1, or use `graphlog run --profile`"
)


def require_calls(processes: list[RecordedProcess]) -> None:
    if not any(process.schedules for process in processes):
        advice = _CACHE if any(process.cache_hits for process in processes) else _RECORD
        message = (
            f"the log does not have the calls of any graph. {advice}. The backend must "
            "not be `eager`."
        )
        raise GraphlogError(message, ExitStatus.NO_ANSWER)
    if not any(process.has_annotation for process in processes):
        raise GraphlogError(
            f"the log does not have the owners of any node. {_RECORD}.", ExitStatus.NO_ANSWER
        )


def require_an_answer(join: Join) -> None:
    """If one graph differs in another process, the likeness of the others may be chance."""
    path = join.trace.path
    differing = [problem for problem in join.not_joined if problem.reason]
    if differing and not (join.is_same_process and join.runs):
        message = f"{path} and the log do not belong together: {_describe(differing[0], join)}"
    elif join.runs or join.has_ambiguous_graphs:
        return
    elif join.not_joined:
        message = (
            f"{path} cannot be joined to the log: {_describe(next(iter(join.not_joined)), join)}"
        )
    elif all(each.is_launch for ranges in join.trace.threads for each in ranges):
        message = (
            f"{path} has no operators. Profile with ProfilerActivity.CPU among the activities."
        )
    else:
        message = (
            f"{path} and the log do not belong together: none of the log's graphs runs "
            "in the trace."
        )
    raise GraphlogError(message, ExitStatus.NO_ANSWER)


def notes(join: Join, rank: int) -> Iterator[str]:
    for problem in join.not_joined:
        yield f"Some time is unattributed because {_describe(problem, join)}"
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
    if join.has_ambiguous_graphs:
        yield (
            "Some time is unattributed because several graphs in the log make the same calls for "
            "different owners."
        )
    if count := len(join.trace.unlaunched):
        yield (
            f"The trace lacks the launch of {wording.plural(count, 'GPU kernel')}, whose time is "
            "unattributed."
        )
    if rank != (recorded := join.recorded.process.rank):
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
    return (
        f"{graph} runs in the trace, and the log does not have its calls. Record and profile the "
        "same program."
    )
