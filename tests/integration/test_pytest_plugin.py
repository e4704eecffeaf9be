from support import ROOT

TESTS = """
    import pytest, programs

    def test_right():
        programs.fan_out()

    def test_wrong():
        programs.slice_assignment()

    @pytest.mark.graphlog_ignore("orphan-backward")
    def test_known():
        programs.slice_assignment(2)

    def test_with_the_fixture(graphlog):
        programs.label_in_backward()
        assert [found["rule"] for found in graphlog.findings()] == ["label-overwritten"]
        assert "reduce_scatter" in graphlog.why("neg")
"""


def test_the_option_fails_tests_whose_compiles_have_errors(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_subprocess("--graphlog", "-p", "no:logging")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(
        ["*test_wrong*", "error?orphan-backward?*", "*| hidden?:1? = patch.tanh()"]
    )
    assert "AssertionError" not in result.stdout.str()
