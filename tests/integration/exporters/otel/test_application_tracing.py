"""graphlog in an application that has tracing of its own."""

from collector import assert_is_a_sound_trace
from support import cli, read_log, script
from training_scripts import HELLO

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def test_json_alone_imports_nothing_of_opentelemetry_yet_a_replay_nests_under_traceparent(
    tmp_path, collector
):
    source = (
        HELLO
        + "print([name for name in sys.modules if name.startswith(('opentelemetry', 'requests'))])"
    )
    result = script(
        tmp_path,
        source,
        GRAPHLOG="mine",
        TRACEPARENT=f"00-{TRACE}-{PARENT}-01",
        TRACESTATE="team=ml",
    )
    assert result.stdout == "[]\n"
    cli("export", "--to", "otel", tmp_path / "graphlog-runs")
    (run,) = collector.take()
    assert (run.trace_id, run.parent_id, run.raw.trace_state) == (TRACE, PARENT, "team=ml")


def test_it_sets_no_provider_and_leaves_random_alone(tmp_path, collector):
    source = f"""
import random
random.seed(0)
before = random.getstate()
{HELLO}
graphlog.disable()
from opentelemetry import trace
print(type(trace.get_tracer_provider()).__name__, random.getstate() == before)
"""
    assert (
        script(tmp_path, source, GRAPHLOG="mine", **collector.env).stdout
        == "ProxyTracerProvider True\n"
    )
    assert collector.take()


def test_it_nests_under_the_current_span_and_links_later_ones(tmp_path, collector):
    source = """
    import torch
    from opentelemetry.sdk.trace import TracerProvider
    tracer = TracerProvider().get_tracer("app")
    for function in (lambda x: x.sin(), lambda x: x.cos()):
        with tracer.start_as_current_span("step") as span:
            torch.compile(function, backend="eager")(torch.ones(2))
            print(f"{span.context.trace_id:032x}-{span.context.span_id:016x}")
    """
    result = script(
        tmp_path,
        source,
        GRAPHLOG="annotation",
        TRACEPARENT=f"00-{TRACE}-{PARENT}-01",
        **collector.env,
    )
    steps, spans = result.stdout.split(), collector.take()
    trace_id, parent_id = steps[0].split("-")
    assert_is_a_sound_trace(spans, outside=parent_id)
    assert {spans[0].trace_id} == {line["trace_id"] for line in read_log(tmp_path)} == {trace_id}
    assert [
        f"{link.trace_id.hex()}-{link.span_id.hex()}" for span in spans for link in span.raw.links
    ] == steps
