"""JSON Lines: one file per process, and one unbuffered write per call, so that a kill loses nothing."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Sequence

import msgspec

from graphlog import signals
from graphlog.encoding import events_in
from graphlog.events import ENVELOPE, Event
from graphlog.exporting import LineExporter, RunInfo
from graphlog.notices import warn


class JsonLinesExporter(LineExporter):
    inline = True

    def __init__(self, info: RunInfo) -> None:
        self.dropped = 0
        self._cap = info.settings.max_size or sys.maxsize
        self.size = 0
        self.safe_size = 0  # up to which lines need no second look: the cap, from the first line to a stop
        self._stopped = False
        self._root: Event = {}
        os.makedirs(info.folder, exist_ok=True)
        self.file, self._path = _create(info)
        self._identity = os.fstat(self.file)
        _link_latest(info.folder)
        self.destination = self._path
        with signals.suppress(OSError):
            self.destination = self._path.removeprefix(os.getcwd() + os.sep)

    def export(self, events: Sequence[Event]) -> None:
        self.export_lines(msgspec.json.Encoder().encode_lines(events), len(events))

    def export_lines(self, data: bytes, count: int) -> None:
        if self.file >= 0 and not self._is_the_log(self.file):
            self._reopen()
        self.append(data, count)

    def _is_the_log(self, file: int | str) -> bool:
        """A job may close all its descriptors, as a daemon does. Our number then goes to a file of its own."""
        try:
            return os.path.samestat(os.stat(file), self._identity)
        except OSError as error:
            signals.pass_on(error)
            return False

    def _reopen(self) -> None:
        self.file = -1
        with signals.suppress(OSError):
            if self._is_the_log(self._path):
                self.file = _open(self._path)
        if self.file < 0:
            self._stop("the job closed it, and it cannot be opened again")

    def _stop(self, cause: str | None) -> None:
        self._stopped, self.safe_size = True, 0
        warn(f"cannot write {self.destination}: {cause}; later events are dropped", key=self.destination)

    def append(self, data: bytes, count: int, done: int = 0, *, checked: bool = False) -> None:
        length = len(data)
        if self.size + length > self.safe_size and not (checked or done):
            return self._export_near_a_limit(data)
        try:
            while done < length:
                done += os.write(self.file, data[done:])
            self.size += length
        except OSError as error:
            signals.pass_on(error)
            self.dropped += count
            with signals.suppress(OSError):
                if done:  # leave no torn line behind
                    os.ftruncate(self.file, os.fstat(self.file).st_size - done)
            self._stop(error.strerror)

    def _export_near_a_limit(self, data: bytes) -> None:
        for line, event in zip(data.splitlines(keepends=True), events_in(data), strict=True):
            if not self._root:
                self._root, self.safe_size = event, self._cap
            is_edge = event["event"] in ("run.started", "run.finished")  # these say what is missing, so they pass
            if is_edge or (not self._stopped and self.size + len(line) <= self._cap):
                self.append(line, 1, checked=True)
                continue
            self.dropped += 1
            if not self._stopped:
                self._stop_at_the_cap(event["ts"])

    def _stop_at_the_cap(self, when: int) -> None:
        self._stopped, self.safe_size = True, 0
        message = f"the log reached GRAPHLOG_MAX_SIZE ({self._cap:,} bytes); later events are dropped and counted"
        warn(f"{self.destination}: {message}")
        shared = {k: v for k, v in self._root.items() if k in (*ENVELOPE, "trace_id", "span_id")}
        note = shared | {"ts": when, "event": "log.capped", "message": message}
        self.append(msgspec.json.encode(note) + b"\n", 0, checked=True)

    def close(self) -> None:
        """A signal handler may call this in the middle of a write, and then open a file that gets the same number."""
        file, self.file, self._stopped, self.safe_size = self.file, -1, True, 0
        if file >= 0 and self._is_the_log(file):
            os.close(file)


def _open(path: str, flags: int = 0) -> int:
    """Never under the number of a standard stream that is closed, since C code would print into the log."""
    with contextlib.ExitStack() as too_low:
        file = os.open(path, flags | os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o666)
        while file <= 2:
            too_low.callback(os.close, file)
            file = os.dup(file)
    return file


def _create(info: RunInfo) -> tuple[int, str]:
    """A file that no other process has: process ids repeat across hosts, containers and restarts."""
    stem = os.path.join(info.folder, f"rank{info.rank}-{re.sub(r'[^A-Za-z0-9.-]', '_', info.host)[:64]}-{info.pid}")
    for attempt in itertools.count():
        path = f"{stem}-{attempt}.jsonl" if attempt else f"{stem}.jsonl"
        with contextlib.suppress(FileExistsError):
            return _open(path, os.O_CREAT | os.O_EXCL), path
    raise AssertionError("unreachable")


def _link_latest(folder: str) -> None:
    """Where links are not to be had, the commands still find the newest run by its files' times."""
    runs, name = os.path.split(folder)
    scratch = os.path.join(runs, f".latest-{os.urandom(6).hex()}")
    try:
        os.symlink(name, scratch)
        os.replace(scratch, os.path.join(runs, "latest"))
    except OSError as error:
        with signals.suppress(OSError):
            os.unlink(scratch)
        signals.pass_on(error)
