"""Checks a whole log.

Of several ranks that logged the same, it judges the first and repeats its findings.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from graphlog.analysis.check.checker import Check
from graphlog.analysis.check.findings import Finding
from graphlog.logs.model import Process
from graphlog.logs.reader import Log
from graphlog.logs.twins import Fingerprint, fingerprints


class _Judged(NamedTuple):
    file: Path
    process: Process
    nodes: int
    unknown_owners: int
    start: int  # of its findings in the temporary file
    findings: int


def check_log(check: Check, log: Log) -> Iterator[Finding]:
    """`check.coverage` is complete once this has been read to its end."""
    by_file = fingerprints(log)
    if len({each.digest for each in by_file.values()}) == len(by_file):
        yield from check.findings(log.events())
    else:
        with tempfile.TemporaryFile() as kept:  # there can be more findings than fit in memory
            yield from _with_twins(check, log, by_file, kept)
    check.coverage.add_files(log)


def _with_twins(
    check: Check, log: Log, by_file: dict[Path, Fingerprint], kept: IO[bytes]
) -> Iterator[Finding]:
    coverage = check.coverage
    judged: dict[bytes, _Judged] = {}
    log.require_events(len(by_file))
    for file, (digest, process, first_time) in by_file.items():
        if (twin := judged.get(digest)) and not log.is_damaged(twin.file):
            coverage.add_twin(process, twin.process, first_time)
            coverage.nodes += twin.nodes
            coverage.unknown_owners += twin.unknown_owners
            kept.seek(twin.start)
            for line in islice(kept, twin.findings):
                yield msgspec.json.decode(line) | {"rank": process.rank, "pid": process.pid}
            continue
        nodes, unknown_owners, start, count = (
            coverage.nodes,
            coverage.unknown_owners,
            kept.seek(0, os.SEEK_END),
            0,
        )
        for found in check.findings(log.events_of(file)):
            kept.write(msgspec.json.encode(found) + b"\n")
            count += 1
            yield found
        counted = coverage.nodes - nodes, coverage.unknown_owners - unknown_owners
        judged[digest] = _Judged(file, process, *counted, start, count)
