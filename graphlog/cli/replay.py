"""`graphlog export --to otel`: sends a stored run, with the ids and times of its lines and with
`check`'s findings.
"""

from __future__ import annotations

import math
import os
import time

from graphlog import settings
from graphlog.analysis.check.checker import Check
from graphlog.analysis.wording import plural
from graphlog.logs.run import Run
from graphlog.reporters.step_spans import step_spans
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.stderr import say, warn
from graphlog_exporters.otel import destinations, variables
from graphlog_exporters.otel.delivery import Delivery
from graphlog_exporters.otel.encoding import EncodedSpan
from graphlog_exporters.otel.replay import Replay
from graphlog_exporters.otel.sender import DeliveryReport


def replay(run: Run, level: str | None, only_steps: bool = False) -> None:
    """`only_steps` is for a run whose own process has sent the rest."""
    if reason := variables.why_disabled():
        raise GraphlogError(f"nothing was sent: {reason}")
    loaded, problems = settings.load({"otel_level": level}, os.environ)
    for problem in problems:
        warn(problem)
    transports, problems = destinations.choose()
    if problems:
        raise GraphlogError("; ".join(problems))
    delivery = Delivery(transports, blocking=True)
    is_muted = only_steps

    def put(span: EncodedSpan) -> None:
        if not is_muted:
            delivery.put(span)

    trace = Replay(put, summary=loaded.otel_level == "summary")
    try:
        trace.add_events(run.events())
        is_muted = False
        for process, add_spans in step_spans(run):
            if builder := trace.builder_of(*process):
                add_spans(builder.add_span)
        if not only_steps:
            trace.add_findings(Check().findings(run))
        trace.finish()
    except BaseException:
        # Time for the batch under way, and for no other.
        delivery.close(deadline=time.monotonic() + 0.5)
        raise
    _report(trace, delivery.close(deadline=math.inf))


def _report(trace: Replay, reports: list[DeliveryReport]) -> None:
    if not trace.trace_ids:
        raise GraphlogError("nothing was sent: the log has no events")
    for report in [report for report in reports if report.is_complete]:
        events, findings = (
            plural(report.events - trace.finding_count, "event"),
            plural(trace.finding_count, "finding"),
        )
        contents = f"{events} and {findings}" if report.events else "counts only"
        say(f"sent {plural(report.spans, 'span')} with {contents} to {report.destination}")
    if losses := [
        f"{report.describe_loss()}: {report.cause}" for report in reports if not report.is_complete
    ]:
        raise GraphlogError("; ".join(losses))
    if trace.unfinished_count:
        say(f"closed {plural(trace.unfinished_count, 'span')} that the log leaves open")
    for trace_id in trace.trace_ids:
        say(f"trace {trace_id}")
