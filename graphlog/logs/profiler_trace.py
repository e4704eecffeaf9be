"""Reads the Chrome trace that torch.profiler exports: each thread's tree of ranges, and the GPU
work they launch.
"""

from __future__ import annotations

import codecs
import gzip
import os
import tempfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from graphlog.runtime.errors import GraphlogError

MAX_TRACE_BYTES = 4 * 2**30
_SUFFIXES = (".json", ".json.gz")
_GPU_WORK = frozenset({"kernel", "gpu_memcpy", "gpu_memset"})
_LAUNCHES = frozenset({"cuda_runtime", "cuda_driver"})
_RANGES = frozenset({"cpu_op", "user_annotation"})
# A profiler exports its trace only once.
_exports: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()


class _Arguments(msgspec.Struct, gc=False, frozen=True):
    correlation: int | None = None
    external_id: int | None = msgspec.field(name="External id", default=None)
    sequence_nr: int | None = msgspec.field(name="Sequence number", default=None)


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

    def gpu_work(self) -> Iterator[Range]:
        """The kernels, copies and fills that were launched within it, in order."""
        waiting = [self]
        while waiting:
            if (each := waiting.pop()).cat in _GPU_WORK:
                yield each
            waiting += each.children[::-1]


class _Distributed(msgspec.Struct):
    rank: int | None = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Range]
    distributed_info: _Distributed | None = None
    base_time_nanoseconds: int = 0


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

    @property
    def device(self) -> str:
        return "cuda" if self.gpu_work else "cpu"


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
    files -= {file.with_name(file.name + ".gz") for file in files}
    if not files:
        raise GraphlogError(
            f"no .json or .json.gz trace in {path}; write one with the profiler's "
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


def read_bytes(path: Path) -> bytes:
    """The trace's JSON, unpacked."""
    try:
        with open(path, "rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = bytearray()
            while len(data) <= MAX_TRACE_BYTES and (block := stream.read(2**24)):
                data += block
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise GraphlogError(
            f"cannot read {path}: the compressed data is damaged ({error})"
        ) from None
    except OSError as error:
        raise GraphlogError(f"cannot read {path}: {error.strerror or error}") from None
    if len(data) > MAX_TRACE_BYTES:
        raise GraphlogError(
            f"{path} holds over {MAX_TRACE_BYTES // 2**30} GiB of JSON; profile fewer steps"
        )
    return bytes(data).removeprefix(codecs.BOM_UTF8)


def read_trace(path: Path) -> Trace:
    content = _decode(path)
    rank = content.distributed_info.rank if content.distributed_info else None
    trace = Trace(path, rank, content.base_time_nanoseconds / 1000)
    threads: dict[tuple[int | str, int | str], list[Range]] = defaultdict(list)
    for index, event in enumerate(content.trace_events):
        event.index, event.children = index, ()
        # A range that was still open at the end has a negative duration.
        if event.ph != "X" or event.dur < 0:
            continue
        if event.cat in _GPU_WORK:
            trace.gpu_work.append(event)
        elif event.cat in _RANGES or event.cat in _LAUNCHES:
            threads[event.pid, event.tid].append(event)
    trace.threads = [_nest(ranges) for ranges in threads.values()]
    if trace.gpu_work:
        trace.unlaunched = _attach(
            trace.gpu_work, [each for ranges in threads.values() for each in ranges]
        )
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
