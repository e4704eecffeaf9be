import json

from support import cli, write_log


def findings(log, *options):
    return json.loads(cli("check", log, "--json", *options).stdout)["findings"]


def test_rules_can_be_selected_and_ignored(demo_log):
    assert cli("check", demo_log, "--ignore", "Orphan-Backward").returncode == 0
    assert {f["rule"] for f in findings(demo_log, "--select", "gradient-accumulation")} == {
        "gradient-accumulation"
    }
    done = cli("check", demo_log, "--ignore", "orphan")
    assert (done.returncode, "Did you mean 'orphan-backward'?" in done.stderr) == (2, True)


def test_an_excerpt_of_a_wrong_run_shows_what_it_holds(demo_log, events, tmp_path):
    excerpt = write_log(
        tmp_path / "x.jsonl", [e for e in events if e.get("reason") == "no_forward_match"]
    )
    expected = {f["node"]: f["owner"] for f in findings(demo_log) if f["severity"] == "error"}
    assert {f["node"]: f["owner"] for f in findings(excerpt)} == expected


def test_every_rule_has_a_page():
    rules = json.loads(cli("rules", "--json").stdout)["rules"]
    assert len(rules) > 9
    assert all(
        "What you can do." in cli("rules", rule["id"]).stdout and rule["why"] for rule in rules
    )
