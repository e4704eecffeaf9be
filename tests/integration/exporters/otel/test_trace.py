"""The trace of a real compile."""

import platform
from collections import Counter

import pytest

from collector import assert_is_a_sound_trace, of_lines, of_spans
from graphlog.format.events import verdict_of
from support import named, read_log, script, warnings_in
from training_scripts import LOGGER, TRAINING


def one(spans, prefix):
    return next(span for span in spans if span.name.startswith(prefix))


def ancestors(spans, span):
    by_id = {other.id: other for other in spans}
    return (
        []
        if span.parent_id is None
        else [by_id[span.parent_id].name, *ancestors(spans, by_id[span.parent_id])]
    )


def verdicts(span):
    prefix = "graphlog.verdict."
    return {
        key.removeprefix(prefix): value
        for key, value in span.attributes.items()
        if key.startswith(prefix)
    }


def test_every_line_arrives_once_with_its_ids_time_and_fields(training):
    assert_is_a_sound_trace(training.spans)
    assert of_spans(training.spans) == of_lines(training.lines)
    assert not warnings_in(training.stderr)
    assert f"trace {training.lines[0]['trace_id']} sent to" in training.stderr


def test_spans_nest_from_the_run_down_to_modules(training):
    joint = one(training.spans, "graph joint")
    group = next(
        s for s in training.spans if s.parent_id == joint.id and s.name.startswith("module")
    )
    path = ancestors(training.spans, group)
    assert path[:2] == [joint.name, "aot_autograd"]
    assert path[-2].startswith("compile 0/0")
    assert path[-1] == "run"
    assert {"dynamo", "partition"} <= {span.name for span in training.spans}


def test_a_span_has_the_times_of_its_lines(training):
    span = one(training.spans, "compile 0/0")
    (started,), (finished,) = (
        named(training.lines, f"compile.{e}", compile_id="0/0") for e in ("started", "finished")
    )
    assert (span.raw.start_time_unix_nano, span.raw.end_time_unix_nano) == (
        started["ts"] * 1000,
        finished["ts"] * 1000,
    )


def test_counts_by_verdict_are_on_the_graph_and_above_it(training):
    expected = Counter(filter(None, map(verdict_of, training.lines)))
    assert expected["no_forward_match"]
    for name in ("graph joint", "copy joint", "compile 0/0", "run"):
        assert verdicts(one(training.spans, name)) == expected, name


def test_a_failed_compile_has_its_reason_and_its_frame(training):
    span = one(training.spans, "compile 1/0")
    assert "no kernel for this" in span.error
    assert span.attributes["error.type"] == "BackendCompilerFailed"
    assert span.attributes["code.function.name"] == "__main__.<lambda>"
    source = (training.folder / "train.py").read_text().splitlines()
    assert "broken_backend" in source[span.attributes["code.line.number"] - 1]
    assert span.attributes["code.file.path"].endswith("train.py")
    assert one(training.spans, "compile 0/0").error is None


def test_the_resource_names_the_process_and_host(training):
    resource = training.spans[0].resource
    assert resource["service.name"] == "graphlog"
    assert resource["process.pid"] == training.lines[0]["pid"]
    assert resource["host.name"] == platform.node()
    assert resource["process.command_args"][-1] == "train.py"


@pytest.mark.slow
def test_inductor_its_lazy_backward_and_a_cache_hit_show(tmp_path, collector):
    steps = """
for _ in range(2):
    torch.compile(torch.nn.Linear(2, 2, bias=False))(torch.ones(2, 2)).backward(torch.ones(2, 2))
    torch._dynamo.reset()
"""
    caches = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache", "TORCHINDUCTOR_COMPILE_THREADS": 1}
    result = script(tmp_path, TRAINING + steps, GRAPHLOG="annotation", **caches, **collector.env)
    assert result.returncode == 0, result.stderr
    spans = collector.take()
    assert_is_a_sound_trace(spans)
    assert of_spans(spans) == of_lines(read_log(tmp_path))
    first, second = (span for span in spans if span.name.startswith("compile"))
    assert (first.attributes["graphlog.cache_hit"], second.attributes["graphlog.cache_hit"]) == (
        False,
        True,
    )
    assert second.attributes["graphlog.cache.aot_autograd"] == "hit"
    backward = one(spans, "backward")
    assert backward.parent_id == first.id
    assert backward.raw.start_time_unix_nano > first.raw.end_time_unix_nano
    assert sum(span.name == "inductor" for span in spans) >= 2


@pytest.mark.slow
@pytest.mark.release
def test_a_burst_of_200000_events_arrives_whole(tmp_path, collector):
    burst = "for i in range(200_000): log.info('tick', i=i, pad='x' * 200)"
    result = script(tmp_path, LOGGER + burst, GRAPHLOG="mine", **collector.env)
    assert not warnings_in(result.stderr)
    assert max(map(len, collector.bodies)) < 4 * 2**20
    spans = collector.take()
    for trace_id in {span.trace_id for span in spans}:
        assert_is_a_sound_trace([span for span in spans if span.trace_id == trace_id])
    ticks = (event for span in spans for event in span.raw.events if event.name == "tick")
    numbers = [a.value.int_value for event in ticks for a in event.attributes if a.key == "i"]
    assert sorted(numbers) == list(range(200_000))


def test_huge_events_are_split_or_cut_to_fit_a_request(tmp_path, collector):
    huge = """
for i in range(40):
    log.info("large", i=i, text=["x" * 1000] * 100, more=["y" * 1000] * 100)
log.info("huge", small=1, **{f"field{i}": ["z" * 1000] * 100 for i in range(60)})
"""
    script(tmp_path, LOGGER + huge, GRAPHLOG="mine", **collector.env)
    assert max(map(len, collector.bodies)) < 4 * 2**20
    spans = collector.take()
    for trace_id in {span.trace_id for span in spans}:
        assert_is_a_sound_trace([span for span in spans if span.trace_id == trace_id])
    events = [event for span in spans for event in span.events]
    assert sorted(fields["i"] for name, _, fields in events if name == "large") == list(range(40))
    (fields,) = (fields for name, _, fields in events if name == "huge")
    missing = 60 - sum(key.startswith("field") for key in fields)
    assert fields["small"] == 1
    assert fields["[cut]"] == f"the {missing} largest fields are only in the JSON log"
