"""Reads the Chrome trace that torch.profiler exports: each thread's tree of ranges, and the GPU
work they launch.
"""

from __future__ import annotations

import gzip
import os
import re
import tempfile
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from graphlog.format import trace_marks
from graphlog.format.events import Place
from graphlog.logs.opener import whole_text
from graphlog.runtime.errors import GraphlogError

MAX_TRACE_BYTES = 4 * 2**30
_SUFFIXES = (".json", ".json.gz", ".json.zst")
_GPU_WORK = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
_LAUNCHES = frozenset({"cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"})
_RANGES = frozenset({"cpu_op", "user_annotation"})
PYTHON_MODULE = "nn.Module: "  # with `with_stack=True`, the frame of a module's call
_FRAME = re.compile(r"(.+\.py)\((\d+)\): ")
_NOT_USERS_FRAME = re.compile(
    r"<|(.*[/\\])?(torch|graphlog|triton)[/\\]|(.*/)?(contextlib|runpy)\.py"
)
# A profiler exports its trace only once.
_exports: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class _Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: int | None = None
    external_id: int | None = msgspec.field(name="External id", default=None)
    sequence_nr: int | None = msgspec.field(name="Sequence number", default=None)
    forward_thread: int = msgspec.field(name="Fwd thread id", default=0)  # 0 in a forward
    # These two are decoded only for the few operators whose FLOPs are counted.
    shapes: msgspec.Raw = msgspec.field(name="Input Dims", default=msgspec.Raw())
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=msgspec.Raw())
    collective: str = msgspec.field(name="Collective name", default="")
    # Of an allocation, or with a negative size, of memory that is freed.
    size: int = msgspec.field(name="Bytes", default=0)
    address: int = msgspec.field(name="Addr", default=0)
    total_allocated: int = msgspec.field(name="Total Allocated", default=0)
    device_type: int = msgspec.field(name="Device Type", default=0)
    device_id: int = msgspec.field(name="Device Id", default=-1)


class Range(msgspec.Struct, gc=False, eq=False):
    """An operator, an annotation, a launch or a piece of GPU work. Times are in microseconds."""

    name: str = ""
    cat: str = ""
    ph: str = ""
    ts: float = 0.0
    dur: float = 0.0
    pid: int | str = 0
    tid: int | str = 0
    args: _Arguments = _Arguments()
    # The reader fills in the rest. Their names in JSON are ones that no trace uses.
    index: int = msgspec.field(name="graphlog.index", default=0)  # in `traceEvents`
    children: Sequence[Range] = msgspec.field(name="graphlog.children", default=())

    @property
    def end(self) -> float:
        return self.ts + self.dur

    @property
    def is_annotation(self) -> bool:
        return self.cat == "user_annotation"

    @property
    def is_launch(self) -> bool:
        """Whether it is a call of the CUDA or ROCm API. Its children are the GPU work that it
        started.
        """
        return self.cat in _LAUNCHES

    @property
    def is_gpu_work(self) -> bool:
        return self.cat in _GPU_WORK

    def with_descendants(self) -> Iterator[Range]:
        waiting = [self]
        while waiting:
            yield (each := waiting.pop())
            waiting += each.children[::-1]

    def gpu_work(self) -> Iterator[Range]:
        """The kernels, copies and fills that were launched within it, in order."""
        return (each for each in self.with_descendants() if each.cat in _GPU_WORK)


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _Device(msgspec.Struct):
    name: str = ""


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Range]
    distributed_info: _Distributed | None = None
    base_time_nanoseconds: int = 0
    device_properties: list[_Device] = []
    graphlog: trace_marks.Metadata | None = None


@dataclass
class Trace:
    path: Path
    rank: int | None  # None if the process had no process group
    epoch: float  # what to add to a range's time to get microseconds since the epoch
    # The outermost ranges of each, in order.
    threads: list[list[Range]] = field(default_factory=list)
    gpu_work: list[Range] = field(default_factory=list)
    # GPU work whose launch is not in the trace.
    unlaunched: list[Range] = field(default_factory=list)
    device: str = "cpu"  # or `cuda`, which includes ROCm, or `xpu`
    device_name: str = ""
    metadata: trace_marks.Metadata = field(default_factory=trace_marks.Metadata)
    allocations: list[Range] = field(default_factory=list)  # in order, with `profile_memory=True`
    tensor_marks: list[Range] = field(default_factory=list)  # in order
    # The lines that `run --profile` marked, or else the Python frames of the user's code.
    lines: dict[int | str, list[Range]] = field(default_factory=dict)  # by thread, nested

    def line_at(self, thread: int | str, time: float) -> Place:
        """The innermost line that was running. A Python frame gives its function's first line."""
        found: Place = {}
        ranges: Sequence[Range] = self.lines.get(thread, ())
        while (index := bisect_right(ranges, time, key=lambda each: each.ts)) > 0:
            if (each := ranges[index - 1]).end < time:
                break
            if match := _FRAME.match(each.name):
                found = {"file": match[1], "line": int(match[2])}
            elif (line := each.name.rpartition(":")[2]).isdecimal():
                file = each.name.removeprefix(trace_marks.LINE).rpartition(":")[0]
                found = {"file": file, "line": int(line)}
            ranges = each.children
        return found


def find_traces(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or the traces in a folder."""
    if not os.path.isdir(path):
        return [Path(path)]
    files = {
        file
        for file in Path(path).iterdir()
        if file.name.lower().endswith(_SUFFIXES) and file.name[0] != "."
    }
    # A trace may lie beside its own .gz.
    files -= {file.with_name(file.name + end) for file in files for end in (".gz", ".zst")}
    if not files:
        raise GraphlogError(
            f"no .json, .json.gz or .json.zst trace in {path}; write one with the profiler's "
            "export_chrome_trace"
        )
    return sorted(files)


@contextmanager
def exported(trace: Any) -> Iterator[Path]:
    """The path of a trace that is given as a path or as a profiler."""
    if isinstance(trace, str | os.PathLike):
        yield Path(trace).expanduser()
        return
    if not hasattr(trace, "export_chrome_trace"):
        raise GraphlogError(
            f"a trace must be a torch.profiler.profile or a path, not {type(trace).__name__}"
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profiler.json")
        if trace not in _exports:
            try:
                trace.export_chrome_trace(str(path))
                _exports[trace] = gzip.compress(path.read_bytes(), 1)
            except (AssertionError, AttributeError, OSError, RuntimeError) as error:
                advice = (
                    "It must have finished. If its trace has already been exported, pass that file"
                )
                raise GraphlogError(
                    f"cannot take the trace from the profiler: {error}. {advice}."
                ) from None
        path.write_bytes(_exports[trace])
        yield path


def read_bytes(path: Path) -> bytearray:
    """The trace's JSON, unpacked."""
    if (text := whole_text(path, MAX_TRACE_BYTES)) is None:
        limit = f"{MAX_TRACE_BYTES // 2**30} GiB"
        raise GraphlogError(f"{path} holds over {limit} of JSON; profile fewer steps")
    return text


def read_trace(path: Path) -> Trace:
    content = _decode(path)
    rank = content.distributed_info.rank if content.distributed_info else None
    trace = Trace(path, rank, content.base_time_nanoseconds / 1000)
    trace.metadata = content.graphlog or {}
    threads: dict[tuple[int | str, int | str], list[Range]] = defaultdict(list)
    lines: dict[int | str, list[Range]] = defaultdict(list)
    for index, event in enumerate(content.trace_events):
        event.index, event.children, name = index, (), event.name
        if name == "[memory]":
            trace.allocations.append(event)
        # A range that was still open at the end has a negative duration.
        elif event.ph != "X" or event.dur < 0:
            continue
        elif event.cat in _GPU_WORK:
            trace.gpu_work.append(event)
        elif event.cat == "python_function" and not name.startswith(PYTHON_MODULE):
            if not _NOT_USERS_FRAME.match(name):
                lines[event.tid].append(event)
        elif name.startswith(trace_marks.LINE):
            lines[event.tid].append(event)
        elif name.startswith(trace_marks.TENSORS):
            trace.tensor_marks.append(event)
        elif event.cat in _RANGES or event.cat in _LAUNCHES or event.cat == "python_function":
            threads[event.pid, event.tid].append(event)
    trace.threads = [_nest(ranges) for ranges in threads.values()]
    trace.lines = {thread: _nest(ranges) for thread, ranges in lines.items()}
    trace.allocations.sort(key=lambda each: each.ts)
    trace.tensor_marks.sort(key=lambda each: each.ts)
    if trace.gpu_work:
        everything = [each for ranges in threads.values() for each in ranges]
        trace.unlaunched = _attach(trace.gpu_work, everything)
        trace.device = "xpu" if any(each.cat == "xpu_runtime" for each in everything) else "cuda"
        trace.device_name = next((device.name for device in content.device_properties), "")
    return trace


def _decode(path: Path) -> _File:
    data = read_bytes(path)
    try:
        try:
            return msgspec.json.decode(data, type=_File, strict=False)
        except UnicodeDecodeError:  # the profiler writes the bytes of a name as they are
            return msgspec.json.decode(data.decode(errors="replace"), type=_File, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        if data.startswith(b'{"v":'):
            raise GraphlogError(
                f"{path} is a graphlog log; the profiler's trace comes first"
            ) from None
        if isinstance(error, msgspec.ValidationError):
            raise GraphlogError(f"{path} is not a trace from torch.profiler: {error}") from None
        raise GraphlogError(
            f"{path} is not whole JSON, so it is damaged or is not a trace: {error}"
        ) from None


def _nest(ranges: list[Range]) -> list[Range]:
    """A range belongs to the innermost one that holds its middle, which tolerates rounded times."""
    ranges.sort(key=lambda each: (each.ts, -each.dur))
    outermost: list[Range] = []
    stack: list[Range] = []
    for each in ranges:
        middle = each.ts + each.dur / 2
        while stack and (middle >= stack[-1].ts + stack[-1].dur or each.dur > stack[-1].dur):
            stack.pop()
        if stack:
            _add_child(stack[-1], each)
        else:
            outermost.append(each)
        if each.cat not in _LAUNCHES:
            stack.append(each)
    return outermost


def _attach(work: list[Range], ranges: Sequence[Range]) -> list[Range]:
    """Makes GPU work the child of its launch or, if that is missing, of its operator.

    Returns what has neither.
    """
    launches = {
        each.args.correlation: each for each in ranges if each.is_launch and each.args.correlation
    }
    operators = {
        each.args.external_id: each
        for each in ranges
        if each.cat == "cpu_op" and each.args.external_id
    }
    unlaunched = []
    work.sort(key=lambda each: each.ts)
    for each in work:
        if parent := launches.get(each.args.correlation or 0) or operators.get(
            each.args.external_id or 0
        ):
            _add_child(parent, each)
        else:
            unlaunched.append(each)
    return unlaunched


def _add_child(parent: Range, child: Range) -> None:
    if isinstance(parent.children, list):
        parent.children.append(child)
    else:
        parent.children = [child]
