"""Writes a profiler trace again, with the owner on every kernel and a track of nested module spans,
for Perfetto.
"""

from __future__ import annotations

import gzip
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, Any

import msgspec

from graphlog.analysis.breakdown import TOP_LEVEL
from graphlog.analysis.profile.join import Charge, Join
from graphlog.analysis.profile.shares import OUTSIDE, Call, Share
from graphlog.format.labels import users_labels
from graphlog.logs.profiler_trace import read_bytes
from graphlog.reporters.perfetto import memory_counters

_FIRST_TRACK = 2**30  # above any real thread or stream id
_CATEGORY = "graphlog_module"

_Track = tuple[int | str, int | str]  # a pid and a tid


def write(join: Join, path: Path, is_compressed: bool) -> None:
    text = read_bytes(join.trace.path).decode(errors="replace").encode()
    content = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    events = msgspec.json.decode(content.pop("traceEvents"), type=list[msgspec.Raw])
    with gzip.open(path, "wb", compresslevel=3) if is_compressed else open(path, "wb") as file:
        # The first key tells a later `profile -o` that it may replace this file.
        top_level = {"graphlog_annotated": True, **content, "traceEvents": []}
        file.write(msgspec.json.encode(top_level).removesuffix(b"]}"))
        allocations = join.trace.allocations
        counters = memory_counters(join, allocations[0].pid) if allocations else ()
        _write_events(file, chain(_annotated(events, join), _module_tracks(join), counters))
        file.write(b"\n]}\n")


def _write_events(file: IO[bytes] | gzip.GzipFile, events: Iterator[object]) -> None:
    for count, event in enumerate(events):
        file.write((b",\n" if count else b"\n") + msgspec.json.encode(event))


def _annotated(events: list[msgspec.Raw], join: Join) -> Iterator[object]:
    charges = {charge.range.index: charge for charge in join.charges}
    arguments = cache(_arguments)
    for index, raw in enumerate(events):
        if charge := charges.get(index):
            event = msgspec.json.decode(raw)
            yield event | {
                "args": event.get("args", {}) | arguments(charge.call, charge.execution.in_backward)
            }
        # The spans of an earlier annotation are replaced.
        elif _CATEGORY.encode() not in bytes(raw):
            yield raw


def _name(share: Share) -> str:
    return share.row or (share.owner or {}).get("module") or TOP_LEVEL


def _arguments(call: Call, in_backward: bool) -> dict[str, Any]:
    """A kernel with several owners is named after the one with the largest share, and lists them
    all.
    """
    counts = Counter(map(_name, call.shares))
    main = max(call.shares, key=lambda share: counts[_name(share)])
    owner = main.owner or {}
    arguments: dict[str, Any] = {"owner": _name(main), "phase": main.phase_if(in_backward)}
    arguments["labels"] = users_labels(owner.get("custom"))
    if len(counts) > 1:
        arguments["owners"] = {
            name: round(count / len(call.shares), 3) for name, count in counts.most_common()
        }
    if "line" in owner:
        arguments["source"] = f"{owner.get('file')}:{owner['line']}"
    if nodes := [share.node for share in call.shares if share.node]:
        arguments |= {"graph": main.graph, "nodes": nodes}
    return arguments


def _levels(call: Call, in_backward: bool) -> list[str]:
    """The spans around a kernel, outermost first: its phase, and the modules that hold all of its
    owners.
    """
    if call.shares[0].row == OUTSIDE:
        return []
    phase = Counter(share.phase_if(in_backward) for share in call.shares).most_common(1)[0][0]
    paths = [share.owner.get("module", "").split(".") for share in call.shares if share.owner]
    common = [
        parts[0]
        for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    ]
    return [phase, *(".".join(common[: count + 1]) for count, part in enumerate(common) if part)]


def _module_tracks(join: Join) -> Iterator[object]:
    tracks: dict[_Track, list[Charge]] = defaultdict(list)
    for charge in join.charges:
        tracks[charge.range.pid, charge.range.tid].append(charge)
    for number, ((pid, tid), charges) in enumerate(tracks.items(), _FIRST_TRACK):
        if spans := list(_spans(sorted(charges, key=lambda charge: charge.range.ts))):
            name = f"modules ({'stream' if join.trace.gpu_work else 'thread'} {tid})"
            track = {"cat": _CATEGORY, "pid": pid, "tid": number}
            yield track | {"ph": "M", "name": "thread_name", "args": {"name": name}}
            for start, _, end, name in sorted(spans):
                yield track | {"ph": "X", "name": name, "ts": start, "dur": round(end - start, 3)}


def _spans(charges: list[Charge]) -> Iterator[tuple[float, int, float, str]]:
    """The start, depth, end and name of each.

    A span lasts for as long as one kernel after another lies within it.
    """
    levels_of = cache(_levels)
    opened: list[tuple[str, float]] = []
    end = float("-inf")
    for charge in [*charges, None]:
        levels = levels_of(charge.call, charge.execution.in_backward) if charge else []
        while [name for name, _ in opened] != levels[: len(opened)]:
            name, start = opened.pop()
            yield start, len(opened), end, name
        if charge:
            opened += [(name, max(charge.range.ts, end)) for name in levels[len(opened) :]]
            end = max(end, charge.range.end)
