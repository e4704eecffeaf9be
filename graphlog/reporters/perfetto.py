"""A log as a trace in the Trace Event JSON format, which Perfetto opens.

Each process is a process there. A pair of `X.started` and `X.finished` lines is a slice, and any
other line an instant.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from graphlog.analysis.memory.measured import MeasuredStep
from graphlog.analysis.memory.peak import kinds_over_time
from graphlog.analysis.profile.join import Join
from graphlog.analysis.profile.result import joins
from graphlog.format import trace_marks
from graphlog.format.command_line import shareable
from graphlog.format.events import KINDS
from graphlog.logs.run import Run
from graphlog.runtime.output import PERFETTO, replacing

Line = Mapping[str, Any]
Record = dict[str, Any]

_NOT_ARGUMENTS = frozenset({"v", "event", "run", "rank", "pid", "trace_id", "parent_span_id"})
_TRACKS = 1000  # thread ids for each process; the last holds the instants


def write(run: Run, output: str | os.PathLike[str]) -> int:
    """Returns the number of events written."""
    processes: dict[tuple[str, int, int], _Process] = {}
    count, separator = 0, b""
    with replacing(output, PERFETTO, run.files) as temporary, open(temporary, "wb") as file:

        def put(records: Iterator[Record]) -> None:
            nonlocal separator
            for record in records:
                file.write(separator + msgspec.json.encode(record))
                separator = b",\n"

        file.write(b'{"displayTimeUnit":"ms","traceEvents":[\n')
        for event in run.events():
            count += 1
            key = (event["run"], event["rank"], event["pid"])
            if key not in processes:
                processes[key] = _Process(len(processes) + 1)
                put(processes[key].name_tracks(event))
            put(processes[key].add(event))
        for process in processes.values():
            put(process.flush())
        traces = run.kept_traces(trace_marks.MEMORY_FOLDER)
        for _, join in joins(traces, run, run.chosen_rank) if traces else ():
            if known := processes.get(join.recorded.process):
                put(memory_counters(join, known.pid, join.trace.epoch))
        file.write(b"\n]}\n")
    return count


def memory_counters(join: Join, pid: int | str, shift: float = 0) -> Iterator[Record]:
    """A counter track of the memory in use, by kind."""
    for time, kinds in kinds_over_time(MeasuredStep(join, {}).allocations):
        yield {"ph": "C", "name": "memory", "pid": pid, "ts": time + shift, "args": kinds}


def _arguments(line: Line) -> Record:
    arguments = {key: value for key, value in line.items() if key not in _NOT_ARGUMENTS}
    if line.get("event") == "run.started":
        arguments["command"] = shareable(line["command"])
    return arguments


@dataclass
class _Slice:
    opener: Line
    closer: Line | None = None
    end: int = 0

    @property
    def name(self) -> str:
        line, kind = self.opener, self.opener["event"].removesuffix(".started")
        if kind == "compile":
            return f"compile {line.get('compile_id', '')} {line['function']}"
        if kind == "copy":
            return "copy step"
        return f"graph {line['graph']}" if kind == "graph" else str(line.get("phase", kind))


class _Process:
    def __init__(self, number: int) -> None:
        self.pid = number * _TRACKS  # real process ids repeat from host to host
        self._slices: list[_Slice] = []
        self._open: dict[tuple[str, str | None], _Slice] = {}
        self._last = 0
        self._instant = -1

    def _name(self, what: str, track: int, name: str) -> Record:
        return {
            "ph": "M",
            "name": f"{what}_name",
            "pid": self.pid,
            "tid": self.pid + track,
            "args": {"name": name},
        }

    def name_tracks(self, line: Line) -> Iterator[Record]:
        host = f"{line['host']}, " if "host" in line else ""
        yield self._name("process", 0, f"rank {line['rank']} ({host}pid {line['pid']})")
        yield self._name("thread", _TRACKS - 1, "decisions")

    def add(self, line: Line) -> Iterator[Record]:
        self._last = max(self._last, line["ts"])
        name = line["event"]
        kind, _, edge = name.rpartition(".")
        key = (kind, line.get("span_id"))
        if edge == "started" and name in KINDS:
            self._open[key] = _Slice(line)
            self._slices.append(self._open[key])
        elif edge == "finished" and (span := self._open.pop(key, None)):
            span.closer, span.end = line, max(line["ts"], span.opener["ts"])
            if kind == "run":
                yield from self.flush()
        else:
            # A copy step's verdicts share one time, and Perfetto would stack them thousands deep.
            self._instant = max(line["ts"], self._instant + 1)
            place = {"ts": self._instant, "pid": self.pid, "tid": self.pid + _TRACKS - 1}
            yield {
                "ph": "i",
                "s": "t",
                "name": name,
                "cat": line["artifact"],
                **place,
                "args": _arguments(line),
            }

    def flush(self) -> Iterator[Record]:
        """Perfetto wants the slices of a track to nest, so one that overlaps another goes to a
        further track.
        """
        ends: dict[str | None, int] = {}
        for span in self._slices:
            if span.closer is None:  # it was abandoned or killed, so it ends with its parent
                span.end = max(
                    ends.get(span.opener.get("parent_span_id", ""), self._last), span.opener["ts"]
                )
            ends[span.opener.get("span_id")] = span.end
        tracks: list[list[int]] = []  # the ends of the slices open on each
        for span in sorted(self._slices, key=lambda span: (span.opener["ts"], -span.end)):
            start = span.opener["ts"]
            for stack in tracks:
                while stack and stack[-1] <= start:
                    stack.pop()
            track = next(
                (n for n, stack in enumerate(tracks) if not stack or stack[-1] >= span.end),
                len(tracks),
            )
            if track == len(tracks):
                tracks.append([])
                yield self._name("thread", track, "compiles, overlapping" if track else "compiles")
            tracks[track].append(span.end)
            arguments = _arguments(span.closer or {"unfinished": True}) | _arguments(span.opener)
            place = {
                "ts": start,
                "dur": span.end - start,
                "pid": self.pid,
                "tid": self.pid + track,
            }
            yield {
                "ph": "X",
                "name": span.name,
                "cat": span.opener["artifact"],
                **place,
                "args": arguments,
            }
        self._slices, self._open = [], {}
