"""The warning about a trace that a backend may cut short."""

from support import cli, read_log, script, warnings_in, write_log
from training_scripts import LOGGER

THREE_MEGABYTES = LOGGER + "for i in range(2700): log.info('tick', pad=f'{i:1000}')"


def test_the_ranks_of_a_job_count_together(tmp_path, collector):
    job = collector.env | {"GRAPHLOG": "mine", "GRAPHLOG_RUN": "job", "WORLD_SIZE": 2}
    (warning,) = warnings_in(script(tmp_path, THREE_MEGABYTES, RANK=0, **job).stderr)
    assert "will be larger than 5 MB if all 2 ranks send as much as this one" in warning
    assert not warnings_in(script(tmp_path, THREE_MEGABYTES, RANK=1, **job).stderr)

    logs = tmp_path / "graphlog-runs"
    one_rank = write_log(
        tmp_path / "one.jsonl", [line for line in read_log(tmp_path) if line["rank"] == 0]
    )
    assert not warnings_in(cli("export", "--to", "otel", one_rank).stderr)
    assert not warnings_in(cli("export", "--to", "otel", "--level", "summary", logs).stderr)
    result = cli("export", "--to", "otel", logs)
    (warning,) = warnings_in(result.stderr)
    assert result.returncode == 0
    assert "the trace is larger than 5 MB" in warning
    assert "GRAPHLOG_OTEL_LEVEL=summary" in warning


def test_ranks_that_do_not_record_do_not_count(tmp_path, collector):
    job = collector.env | {
        "GRAPHLOG": "mine",
        "GRAPHLOG_RUN": "job",
        "WORLD_SIZE": 8,
        "GRAPHLOG_RANKS": 0,
    }
    assert not warnings_in(script(tmp_path, THREE_MEGABYTES, RANK=0, **job).stderr)
    assert collector.take()
