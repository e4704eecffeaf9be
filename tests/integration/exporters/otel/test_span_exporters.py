"""Sending through the SDK's SpanExporter interface, in real processes."""

import json
import os
import subprocess
import sys
import textwrap

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from collector import of_lines, of_sdk_spans, of_spans
from support import cli, named, read_log, script, warnings_in
from training_scripts import HELLO, LOGGER

TICKS = LOGGER + "for i in range(1000): log.info('tick', i=i)\n"
PROVIDER = """
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(BatchSpanProcessor(exporter))
trace.set_tracer_provider(provider)
"""


def install(folder, **modules):
    """Makes `folder` hold a package that registers each module's `Exporter` under the module's
    name.
    """
    metadata = folder / "vendor-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    entries = "".join(f"{name} = {name}:Exporter\n" for name in modules)
    (metadata / "entry_points.txt").write_text(f"[opentelemetry_traces_exporter]\n{entries}")
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def printed_spans(text):
    return json.loads("[" + text.replace("}\n{", "},{") + "]")


def test_a_replay_gives_a_vendors_exporter_the_spans_that_otlp_gets(
    training, collector, tmp_path, monkeypatch
):
    source = f"""
    from {InMemorySpanExporter.__module__} import InMemorySpanExporter
    instance = InMemorySpanExporter()
    Exporter = lambda: instance
    """
    install(tmp_path, vendor=source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", " Vendor , otlp_proto_http,vendor")
    result = cli("export", "--to", "otel", training.folder / "graphlog-runs")
    assert result.returncode == 0, result.stderr
    assert "to the span exporter 'vendor'" in result.stderr
    exporter = sys.modules.pop("vendor").instance
    spans, sent = exporter.get_finished_spans(), collector.take()
    assert of_sdk_spans(spans) == of_lines(training.lines)
    assert [
        (
            s.name,
            s.parent and f"{s.parent.span_id:016x}",
            s.start_time,
            s.end_time,
            s.attributes,
            s.status.description,
        )
        for s in spans
    ] == [
        (
            s.name,
            s.parent_id,
            s.raw.start_time_unix_nano,
            s.raw.end_time_unix_nano,
            s.attributes,
            s.error,
        )
        for s in sent
    ]
    assert json.loads(spans[0].resource.to_json())["attributes"] == sent[0].resource
    assert exporter.export([]).name == "FAILURE"  # graphlog created it, and so has shut it down


def test_console_prints_the_trace_and_nothing_goes_over_otlp(tmp_path, collector):
    result = script(
        tmp_path, TICKS, GRAPHLOG="mine", OTEL_TRACES_EXPORTER="console", **collector.env
    )
    assert not warnings_in(result.stderr)
    assert "sent to the span exporter 'console'" in result.stderr
    events = [
        (s["context"]["span_id"], e["name"])
        for s in printed_spans(result.stdout)
        for e in s["events"]
    ]
    assert sorted(events) == sorted(
        (f"0x{line['span_id']}", line["event"]) for line in read_log(tmp_path)
    )
    assert not collector.requests


@pytest.mark.slow
@pytest.mark.parametrize("pipe", ["closed", "full"])
def test_console_on_a_bad_pipe_neither_hangs_the_job_nor_changes_its_status(
    tmp_path, collector, pipe
):
    env = (
        os.environ
        | collector.env
        | {"GRAPHLOG": "mine", "OTEL_TRACES_EXPORTER": "console", "PYTHONUNBUFFERED": ""}
    )
    command = [sys.executable, "-c", HELLO if pipe == "closed" else TICKS]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as job:
        if pipe == "closed":
            job.stdout.close()
        assert job.wait(timeout=30) == 0
        assert b"were not delivered to the span exporter 'console'" in job.stderr.read()


@pytest.mark.slow
def test_broken_exporters_are_named_and_harm_neither_the_job_nor_the_other_destinations(
    tmp_path, collector
):
    install(
        tmp_path,
        exits="import random, sys; random.random(); sys.exit(3)",
        unconfigured="def Exporter(): raise ValueError('no API key')",
        slow_to_create="import time\ndef Exporter(): time.sleep(600)",
        stuck="import time\nclass Exporter:\n    def export(self, spans): time.sleep(600)",
    )
    source = f"""
import random, time
random.seed(1)
state, began = random.getstate(), time.monotonic()
{TICKS}
graphlog.disable()
print(time.monotonic() - began < 30, random.getstate() == state)
"""
    names = "exits,unconfigured,slow_to_create,stuck,consloe,otlp"
    result = script(tmp_path, source, GRAPHLOG="mine", OTEL_TRACES_EXPORTER=names, **collector.env)
    assert (result.returncode, result.stdout) == (0, "True True\n")
    assert of_spans(collector.take()) == of_lines(read_log(tmp_path))
    assert len(warnings_in(result.stderr)) == 5
    assert "'exits' could not be loaded: SystemExit: 3" in result.stderr
    assert "'unconfigured': creating it raised ValueError: no API key" in result.stderr
    assert (
        "'consloe', which is not installed, so it is ignored. Did you mean 'console'?"
        in result.stderr
    )
    for name in ("unconfigured", "slow_to_create", "stuck"):
        assert (
            f"with 1,002 of 1,002 events, were not delivered to the span exporter '{name}'"
            in result.stderr
        )
    assert f"sent to {collector.url}" in result.stderr


@pytest.mark.parametrize(
    "source", [PROVIDER + HELLO, HELLO + PROVIDER], ids=["set first", "set later"]
)
def test_a_global_provider_that_gets_no_spans_is_pointed_out(tmp_path, collector, source):
    (warning,) = warnings_in(script(tmp_path, source, GRAPHLOG="mine", **collector.env).stderr)
    assert (
        f"goes to {collector.url}/v1/traces, and not through the application's TracerProvider"
        in warning
    )
    assert "span_exporter=" in warning
    assert of_spans(collector.take()) == of_lines(read_log(tmp_path))


def test_naming_otlp_silences_that_warning(tmp_path, collector):
    result = script(
        tmp_path, PROVIDER + HELLO, GRAPHLOG="mine", OTEL_TRACES_EXPORTER="otlp", **collector.env
    )
    assert not warnings_in(result.stderr)
    assert collector.take()


def test_the_providers_own_exporter_gets_the_whole_trace_before_the_provider_shuts_it_down(
    tmp_path, collector
):
    source = f"""
import atexit
atexit.register(lambda: print(*(span.to_json() for span in exporter.get_finished_spans()), sep="\\n"))
{LOGGER}{PROVIDER}
graphlog.enable("mine", span_exporter=exporter)
with trace.get_tracer("app").start_as_current_span("step"):
    log.info("hello")
"""
    result = script(tmp_path, source)
    assert not warnings_in(result.stderr)
    spans = {span["name"]: span for span in printed_spans(result.stdout)}
    assert spans["run"]["parent_id"] == spans["step"]["context"]["span_id"]
    assert [event["name"] for event in spans["run"]["events"]] == [
        "run.started",
        "hello",
        "run.finished",
    ]
    assert named(read_log(tmp_path), "hello")
    assert not collector.requests
