"""The exporter that sends a run while it is recorded."""

from __future__ import annotations

import atexit
import os
import shlex
import time
from collections.abc import Sequence

import graphlog
from graphlog.format.events import Event
from graphlog.runtime.deadlines import CLOSE_SECONDS
from graphlog.runtime.stderr import warn


class OtelExporter:
    """Encodes on the emitting thread, so that a burst cannot outrun it, and sends from threads of
    its own.
    """

    inline = True

    def __init__(self, info: graphlog.RunInfo) -> None:
        self.dropped = 0
        self.outcome = ""
        self._info = info
        self._trace_id = ""
        self._sending = False
        self._deadline: float | None = None
        self._default_destination = ""  # set if the user named no exporter

    def export(self, events: Sequence[Event]) -> None:
        if not self._trace_id:
            self._start(events[0])
        if self._sending:
            for event in events:
                self._builder.add(event)
            # The wait at exit counts from the last event, so that the waits of other exporters do
            # not add to it.
            if events[-1]["event"] == "run.finished":
                self._deadline = time.monotonic() + CLOSE_SECONDS

    def close(self) -> None:
        if not self._sending:
            return
        self._sending = False
        try:
            self._builder.finish()
        finally:
            reports = self._delivery.close(self._deadline or time.monotonic() + CLOSE_SECONDS)
        # again, since the application may have set one after our first event.
        self._warn_if_provider_is_bypassed()
        self.dropped = max(report.lost_events for report in reports)
        reached = " and ".join(report.destination for report in reports if report.is_complete)
        parts = [f"trace {self._trace_id} sent to {reached}"] if reached else []
        if incomplete := [report for report in reports if not report.is_complete]:
            for report in incomplete:
                self._warn_of_loss(report.destination, report.cause)
            parts += [*(report.describe_loss() for report in incomplete), self._how_to_send_later()]
        self.outcome = "; ".join(parts)

    def _start(self, run_started: Event) -> None:
        # Imported at the first event, because most processes that load the exporter never have one.
        from graphlog_exporters.otel import delivery, destinations, span_builder, variables

        self._trace_id = run_started["trace_id"]
        span_exporter = self._info.settings.span_exporter
        has_argument = span_exporter is not None
        if reason := variables.why_disabled(has_argument=has_argument) or variables.why_not_sampled(
            run_started
        ):
            self.outcome = f"no trace sent: {reason}"
            return
        transports, problems = destinations.choose(span_exporter)
        for problem in problems:
            effect = "one destination gets no trace" if transports else "no trace is sent"
            warn(f"{effect}: {problem}")
        if not transports:
            self.outcome = f"no trace sent; {self._how_to_send_later()}"
            return
        self._delivery = delivery.Delivery(transports, on_loss=self._warn_of_loss)
        summary = self._info.settings.otel_level == "summary"
        self._builder = span_builder.SpanBuilder(self._delivery.put, summary=summary)
        self._sending = True
        if has_argument:
            atexit.register(self._end_recording)
            _warn_if_it_draws_on_random(span_exporter)
        elif not variables.exporter_names():
            self._default_destination = transports[0].destination
            self._warn_if_provider_is_bypassed()

    def _end_recording(self) -> None:
        """Exit handlers run newest first, so this runs before the application's provider shuts the
        exporter down.
        """
        if self._sending:
            graphlog.disable()

    def _warn_if_provider_is_bypassed(self) -> None:
        """The provider is not used: its BatchSpanProcessor would drop the application's spans in a
        burst of ours.
        """
        if self._default_destination and _application_has_provider():
            warn(
                f"the trace goes to {self._default_destination}, and not through the "
                "application's TracerProvider. "
                "To send it to that provider's exporter, call graphlog.enable("
                "span_exporter=exporter). "
                "To keep this destination without the warning, set OTEL_TRACES_EXPORTER=otlp"
            )

    def _warn_of_loss(self, destination: str, cause: str) -> None:
        warn(
            f"the trace is incomplete: {destination}: {cause}",
            key=f"otel {self._trace_id} {destination}",
        )

    def _how_to_send_later(self) -> str:
        settings = self._info.settings
        if "json" not in settings.export:
            return "with GRAPHLOG_EXPORT=json,otel a run can be sent again later"
        level = " --level summary" if settings.otel_level == "summary" else ""
        return (
            f"to send it later: graphlog export --to otel{level} {shlex.quote(self._info.folder)}"
        )


def _warn_if_it_draws_on_random(exporter: object) -> None:
    """The draws cannot be undone, since the job runs meanwhile.

    A provider's span ids draw on `random` anyway.
    """
    is_otlp = any(
        base.__module__.startswith("opentelemetry.exporter.otlp.")
        for base in type(exporter).__mro__
    )
    if is_otlp and not _application_has_provider():
        warn(
            "the SDK's OTLP exporter can draw from Python's `random`, which changes what a seeded "
            "job draws next. "
            "Without span_exporter, graphlog sends OTLP itself and leaves `random` alone"
        )


def _application_has_provider() -> bool:
    from opentelemetry import trace

    # Then asking for the global provider would create it.
    if "OTEL_PYTHON_TRACER_PROVIDER" in os.environ:
        return True
    return not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )
