"""JSON Lines, in one file for each process.

Writes are not buffered, so a process that is killed loses nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from collections.abc import Sequence

import msgspec

from graphlog import RunInfo
from graphlog.format.events import ENVELOPE, Event
from graphlog.format.sanitize import sanitize
from graphlog.runtime import run_folder, signals
from graphlog.runtime.stderr import warn

_encoder = msgspec.json.Encoder()


def _encode(events: Sequence[Event]) -> bytes:
    try:
        return _encoder.encode_lines(events)
    # A node's name is not sanitized, and a program can put a lone surrogate there.
    except UnicodeEncodeError:
        return _encoder.encode_lines(
            [{name: sanitize(value) for name, value in event.items()} for event in events]
        )


class JsonLinesExporter:
    inline = True

    def __init__(self, info: RunInfo) -> None:
        self.dropped = 0
        self.outcome = ""
        self._max_size = info.settings.max_size or sys.maxsize
        self._size = 0
        self._stopped = False
        self._first_event: Event = {}
        run_folder.create(info.folder)
        self._file, self._path = _create(info)
        self._identity = os.fstat(self._file)
        run_folder.point_latest_at_new_run(info.folder)
        self.destination = self._path
        with signals.suppress(OSError):
            self.destination = self._path.removeprefix(os.getcwd() + os.sep)

    def export(self, events: Sequence[Event]) -> None:
        self._first_event = self._first_event or events[0]
        # Checking before every node would take a tenth of our time, and jobs do not close
        # descriptors during a trace.
        if "node" not in events[0] and self._file >= 0 and not self._is_the_log(self._file):
            self._reopen()
        data = _encode(events)
        if not self._stopped and self._size + len(data) <= self._max_size:
            self._write(data, len(events))
        else:
            for event in events:
                self._export_near_the_limit(event)

    def _export_near_the_limit(self, event: Event) -> None:
        """The first and the last line are always written, because they say what is missing."""
        line = _encode([event])
        fits = not self._stopped and self._size + len(line) <= self._max_size
        if fits or event["event"] in ("run.started", "run.finished"):
            return self._write(line, 1)
        self.dropped += 1
        if not self._stopped:
            self._stopped = True
            limit = f"GRAPHLOG_MAX_SIZE ({self._max_size:,} bytes)"
            message = f"the log reached {limit}; later events are dropped and counted"
            warn(f"{self.destination}: {message}")
            shared = {
                k: v
                for k, v in self._first_event.items()
                if k in (*ENVELOPE, "trace_id", "span_id")
            }
            capped = shared | {"ts": event["ts"], "event": "log.capped", "message": message}
            self._write(_encoder.encode_lines([capped]), 0)

    def _write(self, data: bytes, event_count: int) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.write(self._file, data[written:])
            self._size += written
        except OSError as error:
            signals.reraise_if_interrupt(error)
            self.dropped += event_count
            with signals.suppress(OSError):
                if written:  # take back the part of a line that did fit
                    os.ftruncate(self._file, os.fstat(self._file).st_size - written)
            self._stop(error.strerror)

    def _is_the_log(self, file: int | str) -> bool:
        """A job may close all its descriptors, as a daemon does.

        One of its own files then gets our number.
        """
        try:
            return os.path.samestat(os.stat(file), self._identity)
        except OSError as error:
            signals.reraise_if_interrupt(error)
            return False

    def _reopen(self) -> None:
        self._file = -1
        with signals.suppress(OSError):
            if self._is_the_log(self._path):
                self._file = _open(self._path)
        if self._file < 0:
            self._stop("the job closed it, and it cannot be opened again")

    def _stop(self, cause: str | None) -> None:
        self._stopped = True
        warn(
            f"cannot write {self.destination}: {cause}; later events are dropped",
            key=self.destination,
        )

    def close(self) -> None:
        # Forget the descriptor first. A signal handler may call this in the middle of a write, and
        # then reuse it.
        file, self._file, self._stopped = self._file, -1, True
        if file >= 0 and self._is_the_log(file):
            os.close(file)
            if not self._is_the_log(self._path) or os.path.getsize(self._path) < self._size:
                warn(f"{self.destination} was deleted, moved or replaced during the job")
                self.outcome = f"the events of this process are not all in {self.destination}"


def _open(path: str, flags: int = 0) -> int:
    """Avoids the number of a standard stream that the job has closed, since C code would print into
    the log.
    """
    with contextlib.ExitStack() as too_low:
        file = os.open(path, flags | os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0), 0o666)
        while file <= 2:
            too_low.callback(os.close, file)
            file = os.dup(file)
    return file


def _create(info: RunInfo) -> tuple[int, str]:
    """Creates a file that no other process has.

    Process ids repeat across hosts, containers and restarts.
    """
    stem = os.path.join(
        info.folder, f"rank{info.rank}-{re.sub(r'[^A-Za-z0-9.-]', '_', info.host)[:64]}-{info.pid}"
    )
    for attempt in itertools.count():
        path = f"{stem}-{attempt}.jsonl" if attempt else f"{stem}.jsonl"
        with contextlib.suppress(FileExistsError):
            return _open(path, os.O_CREAT | os.O_EXCL), path
    raise AssertionError("unreachable")
