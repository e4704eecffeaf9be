import json

from support import cli, named, write_log


def test_traces_that_dynamo_abandoned_are_not_listed(events, tmp_path):
    started, finished = (named(events, f"compile.{edge}")[0] for edge in ("started", "finished"))
    trace = [
        named(events, f"graph.{edge}", purpose="dynamo")[0] | {"graph": "dynamo-9"}
        for edge in ("started", "finished")
    ]
    phase = named(events, "phase.started", phase="dynamo")[0]
    empty = [
        event | {"compile_id": "1/0", "function": "helper"}
        for event in (started, phase, *trace, finished)
    ]
    restarted = events.copy()
    restarted.insert(restarted.index(finished), trace[1])
    restarted.insert(restarted.index(started) + 1, trace[0])
    log = write_log(tmp_path / "log.jsonl", [*restarted[:-1], *empty, restarted[-1]])

    compiled, nothing = json.loads(cli("summary", log, "--json").stdout)["groups"][0]["compiles"]
    assert (compiled["graphs"]["dynamo"], nothing["graphs"]) == (1, {})
    text = cli("summary", log).stdout
    assert ("1/0" in text, "Dynamo found nothing to compile in helper" in text) == (False, True)
