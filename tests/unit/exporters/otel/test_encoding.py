"""What a user's own events become."""

from collector import assert_is_a_sound_trace, of_lines, of_spans
from support import named, read_log, script, warnings_in
from training_scripts import LOGGER


def test_odd_values_and_names_arrive(tmp_path, collector):
    odd = r"""
log.info("caf\xe9 \ud800", none=None, flag=True, one=1, real=1.0, mixed=[1, "a"], empty=[], big=2**70, low=-2**62)
log.info("same keys, other types", flag=1, one=True, real=1, nested={"a": [{"b": None}]})
log.info("compile.finished")
log.info("job.started", node="mine", graph="g", joint="j", error="none")
log.info("job.finished")
"""
    result = script(tmp_path, LOGGER + odd, GRAPHLOG="mine", **collector.env)
    assert not warnings_in(result.stderr)
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(read_log(tmp_path))
    assert not any(span.error for span in spans)


def test_the_summary_level_sends_counts_without_events(tmp_path, collector):
    burst = "for i in range(1000): log.info('tick')"
    script(
        tmp_path, LOGGER + burst, GRAPHLOG="mine", GRAPHLOG_OTEL_LEVEL="summary", **collector.env
    )
    (run,) = collector.take()
    assert (run.events, run.attributes["graphlog.count.other"]) == ([], 1000)
    assert len(named(read_log(tmp_path), "tick")) == 1000
