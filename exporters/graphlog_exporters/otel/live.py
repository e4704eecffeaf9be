"""The exporter that sends a run while it is recorded."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence

from graphlog.events import Event
from graphlog.exporting import CLOSE_SECONDS, RunInfo
from graphlog.notices import warn


class OtelExporter:
    """Encodes on the emitting thread, so that a burst cannot outrun it, and sends from a thread of its own."""

    inline = True

    def __init__(self, info: RunInfo) -> None:
        self.dropped = 0
        self.outcome = ""
        self._info = info
        self._trace_id = ""
        self._sending = False
        self._deadline: float | None = None

    def _begin(self, started: Event) -> None:
        # Imported at the first event: most processes that load the exporter never have one.
        from graphlog_exporters.otel import sender, transport, tree, variables

        self._trace_id = started["trace_id"]
        try:
            if why := variables.switched_off() or variables.sampled_out(started):
                self.outcome = f"no trace sent: {why}"
                return
            self._sender = sender.Sender(transport.connect(variables.target()), on_loss=self._warn)
        except variables.SettingError as error:
            warn(f"no trace is sent: {error}")
            self.outcome = f"no trace sent; {self._remedy()}"
            return
        self._tree = tree.Tree(self._sender.put, summary=self._info.settings.otel_level == "summary")
        self._sending = True

    def export(self, events: Sequence[Event]) -> None:
        if not self._trace_id:
            self._begin(events[0])
        if self._sending:
            for event in events:
                self._tree.add(event)
            if events[-1]["event"] == "run.finished":  # from here, so that other exporters' waits do not add to ours
                self._deadline = time.monotonic() + CLOSE_SECONDS

    def close(self) -> None:
        if not self._sending:
            return
        try:
            self._tree.finish()
        finally:
            tally = self._sender.close(self._deadline or time.monotonic() + CLOSE_SECONDS)
        where = self._sender.destination
        if tally.is_whole:
            self.outcome = f"trace {self._trace_id} sent to {where}"
        else:
            self._warn(tally.cause)
            self.dropped = tally.lost_events
            self.outcome = f"{tally.describe_loss()} to {where}; {self._remedy()}"

    def _warn(self, cause: str) -> None:
        warn(f"the trace is incomplete: {self._sender.destination}: {cause}", key=f"otel {self._trace_id}")

    def _remedy(self) -> str:
        if "json" not in self._info.settings.export:
            return "with GRAPHLOG_EXPORT=json,otel a run can be sent again later"
        level = " --level summary" * (self._info.settings.otel_level == "summary")
        return f"to send it later: graphlog export --to otel{level} {shlex.quote(self._info.folder)}"
