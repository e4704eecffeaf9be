import pytest

from graphlog.analysis.check.baseline import NewFindings
from support import cli


def test_a_baseline_survives_edits_and_lets_new_findings_through(demo_log, tmp_path):
    baseline = tmp_path / "known.json"
    assert cli("check", demo_log, "--write-baseline", baseline).returncode == 0
    moved = tmp_path / "moved.jsonl"
    moved.write_text(
        demo_log.read_text().replace('"line":', '"line":1').replace("/project/", "/ci/")
    )
    baseline.write_bytes(baseline.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    done = cli("check", moved, "--baseline", baseline)
    assert (done.returncode, "known in the baseline" in done.stdout) == (0, True)
    moved.write_text(moved.read_text().replace("angle.cos()", "angle.sin()"))
    assert cli("check", moved, "--baseline", baseline).returncode == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[", "cannot read"),
        ("[]", "no graphlog baseline"),
        ('{"graphlog_baseline": 2}', "has version 2"),
    ],
)
def test_a_bad_baseline(demo_log, tmp_path, text, says):
    (tmp_path / "known.json").write_text(text)
    done = cli("check", demo_log, "--baseline", tmp_path / "known.json")
    assert (done.returncode, says in done.stderr) == (2, True)


def test_a_baseline_with_a_pass_under_its_earlier_name_still_holds():
    known = {("lost-in-pass", "a.py", "x", name) for name in ("pass_pattern_1", "partial")}
    found = {"rule": "lost-in-pass", "severity": "warning", "file": "a.py", "text": "x"}
    findings = [found | {"pass": "post_grad_patterns"}, found | {"pass": "bucket"}, found]
    assert list(NewFindings(known).filter(findings)) == [found]
