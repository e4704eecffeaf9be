import json

import pytest


def test_unused_it_imports_nothing(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_modules():
            loaded = {name for name in sys.modules if name.split(".")[0] in ("graphlog", "torch", "msgspec")}
            assert loaded == {"graphlog", "graphlog.version", "graphlog.pytest_plugin"}
        """
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_bad_baseline_is_a_usage_error(pytester):
    result = pytester.runpytest_subprocess("--graphlog", "--graphlog-baseline", "absent.json")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*cannot read the baseline absent.json*"])


@pytest.fixture
def replaying(pytester, demo_log):
    """`replay()` makes a test log what the demo logged, which needs no torch."""
    pytester.makepyfile(
        replaying=f"""
        import json
        from graphlog.recording import dispatcher

        def replay(*more):
            events = [json.loads(line) for line in open({str(demo_log)!r})][1:-1]
            own = ("v", "ts", "run", "rank", "pid", "artifact")
            dispatcher.emit([{{k: v for k, v in event.items() if k not in own}} for event in [*events, *more]], None)
        """
    )
    return pytester


def test_a_baseline_alone_turns_the_check_on(replaying):
    replaying.makepyfile(
        "from replaying import replay\ndef test_wrong(): replay()\ndef test_other(): pass"
    )
    baseline = replaying.makefile(".json", '{"graphlog_baseline": 1, "known": []}')
    result = replaying.runpytest_subprocess("--graphlog-baseline", baseline)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["error?orphan-backward?*", "graphlog: checked 1 graph in 1 of 2 tests*reset()"]
    )


def test_a_baseline_with_a_pass_under_its_earlier_name_still_holds(pytester):
    pytester.makepyfile(
        """
        from graphlog.recording import dispatcher

        def test_wrong_copy():
            node = {"graph": "make_fx-0", "purpose": "make_fx", "node": "cos", "op": "call_function", "target": "cos"}
            change = {"event": "meta.changed", "pass": "bucket", "compile_stage": "user", "fields": ["custom"]}
            labels = {"before": {}, "custom": {"stage": 1}, "role": "backward", "owner": {"custom": {"stage": 0}}}
            dispatcher.emit([node | change | labels], None, "passes")
        """
    )
    options = ["-o", "graphlog_artifacts=passes", "--graphlog-baseline", "known.json"]
    for name, outcome in (("partial", "passed"), ("another_pass", "failed")):
        known = {
            "graphlog_baseline": 1,
            "known": [{"rule": "wrong-copy", "code": "cos", "pass": name}],
        }
        pytester.makefile(".json", known=json.dumps(known))
        pytester.runpytest_subprocess(*options).assert_outcomes(**{outcome: 1})


def test_it_says_what_it_did_not_see_or_compile(replaying):
    replaying.makepyfile(
        """
        import pytest
        from replaying import replay

        @pytest.mark.graphlog_ignore("orphan-backward")
        def test_known():
            hit = {"event": "cache.hit", "cache": "aot_autograd", "compile_id": "1/0"}
            started = {"event": "compile.started", "compile_id": "1/0", "function": "f", "file": "m.py", "line": 3}
            replay(started, hit, {"event": "compile.finished", "compile_id": "1/0", "fallback_reason": "a side effect"})
        """
    )
    result = replaying.runpytest_subprocess("--graphlog")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*incomplete: compile 1/0 had a cache hit*GRAPHLOG_FRESH=1*"])
    result.stdout.fnmatch_lines(
        ["graphlog: f (m.py:3) ran eagerly: a side effect", "*checked 1 graph in 1 of 1 test"]
    )


def test_it_warns_when_code_was_compiled_before_the_tests(replaying):
    replaying.makepyfile(
        "from replaying import replay\nreplay()\ndef test_served_from_memory(): pass"
    )
    result = replaying.runpytest_subprocess("--graphlog")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(
        ["*1 graph traced while the tests were imported*", "*no graph was checked*"]
    )
    result.stdout.fnmatch_lines(["graphlog: checked 0 graphs in 0 of 1 test"])


def test_a_wrong_artifact_is_a_usage_error_and_a_test_module_may_register_one(pytester):
    pytester.makepyfile(
        "import graphlog\ngraphlog.register_artifact('mine', '')\ndef test_nothing(): pass"
    )
    result = pytester.runpytest_subprocess("--graphlog", "-o", "graphlog_artifacts=mine,anotation")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*unknown artifact 'anotation'. Did you mean 'annotation'?"])
