"""Finds the files of a run that say the same, as those of data-parallel ranks do.

Only one of them needs checking.
"""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from graphlog.format.events import Event
from graphlog.logs.model import Process
from graphlog.logs.read_event import AboutCacheHits
from graphlog.logs.reader import Log

# These differ between ranks that compile the same code, and no finding depends on them. The last
# three name a device.
_LEFT_OUT = {
    "trace_id",
    "span_id",
    "parent_span_id",
    "link",
    "host",
    "command",
    "cache_key",
    "graph_tensor",
    "output_storages",
}
_DECODED = {"event": str, "run": str, "ts": int, "rank": int, "pid": int}


class Fingerprint(NamedTuple):
    digest: bytes  # of everything but the times, the rank, the process id and `_LEFT_OUT`
    process: Process
    first_time: int


@cache
def _line_decoder() -> Any:
    """Most fields are kept as raw text, which is much quicker than building their values."""
    names = [*Event.__annotations__, *AboutCacheHits.__annotations__]
    raw = [
        (name, msgspec.Raw, msgspec.Raw()) for name in names if name not in {*_DECODED, *_LEFT_OUT}
    ]
    return msgspec.json.Decoder(
        msgspec.defstruct("Line", [*_DECODED.items(), *raw], omit_defaults=True, gc=False)
    )


def fingerprints(log: Log) -> dict[Path, Fingerprint]:
    """Empty unless each file is the undamaged log of one process of its own, from its first line
    on.
    """
    found = {}
    for file in log.files if len(log.files) > 1 else ():
        if not (fingerprint := _fingerprint(log, file)) or log.is_damaged(file):
            return {}
        found[file] = fingerprint
    return found if len({each.process for each in found.values()}) == len(found) else {}


def _fingerprint(log: Log, file: Path) -> Fingerprint | None:
    digest, encode = hashlib.sha256(), msgspec.json.Encoder().encode_lines
    process, first_time = None, 0
    for lines in filter(None, log.scan(file, _line_decoder().decode_lines, borrow=True)):
        if process is None:
            if (first := lines[0]).event != "run.started":
                return None
            process, first_time = Process(first.run, first.rank, first.pid), first.ts
        run, rank, pid = process
        for line in lines:
            if line.pid != pid or line.rank != rank or line.run != run:
                return None
            line.ts = line.rank = line.pid = 0
        digest.update(encode(lines))
    return Fingerprint(digest.digest(), process, first_time) if process else None
