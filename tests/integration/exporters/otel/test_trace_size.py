"""No trace may pass the size at which Grafana Tempo drops spans."""

from collections import Counter

from support import cli, script, warnings_in
from training_scripts import LOGGER

SIX_MEGABYTES = LOGGER + "for i in range(5400): log.info('tick', pad=f'{i:1000}')"


def test_the_ranks_of_a_job_continue_in_linked_traces(tmp_path, collector):
    job = collector.env | {"GRAPHLOG": "mine", "GRAPHLOG_RUN": "job", "WORLD_SIZE": 3}
    for rank in range(3):
        assert not warnings_in(script(tmp_path, SIX_MEGABYTES, RANK=rank, **job).stderr)
    live = collector.take()
    sizes = Counter()
    for span in live:
        sizes[span.trace_id] += span.raw.ByteSize()
    assert max(sizes.values()) < 5_000_000 < sizes.total() / 3
    assert sum(event.name == "tick" for span in live for event in span.raw.events) == 3 * 5400

    runs = [span for span in live if "graphlog.continued_in" in span.attributes]
    (shared,) = {span.trace_id for span in runs}
    further = {trace for span in runs for trace in span.attributes["graphlog.continued_in"]}
    assert further == sizes.keys() - {shared}
    ids = {(span.trace_id, span.id) for span in live}
    for span in live:
        assert span.parent_id is None or (span.trace_id, span.parent_id) in ids
        links = {(link.trace_id.hex(), link.span_id.hex()) for link in span.raw.links}
        assert span.trace_id == shared or (links and links <= ids)

    assert cli("export", "--to", "otel", tmp_path / "graphlog-runs").returncode == 0
    assert {(span.trace_id, span.id) for span in collector.take()} == ids
