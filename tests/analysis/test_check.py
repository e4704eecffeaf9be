import json

import pytest
import torch
from torch import nn
from torch.fx.traceback import annotate

import programs
from programs import param, step
from support import cli, write_log


def findings(log, *options):
    return json.loads(cli("check", log, "--json", *options).stdout)["findings"]


def events_of(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


def view_used_in_another_module():
    class Cut(nn.Module):
        def forward(self, x):
            with annotate({"part": "cut"}):
                return x[:1]

    cut, activation = Cut(), nn.Tanh()

    def model(x):
        x = x * 2
        head = cut(x)
        x.add_(1)
        return activation(head)

    torch.compile(model, backend="aot_eager")(torch.ones(2))


def hooked():
    import regions

    step(regions.compose([regions.hook]), param(4, 4), param(4, 4))


def traced_function():
    import regions

    step(lambda x: regions.Halve.apply(x), param(2))


@pytest.mark.parametrize(
    ("program", "node", "rule", "severity", "says", "owner"),
    [
        (programs.fan_out, "add", "gradient-accumulation", "note", "real gradient accumulation", None),
        (programs.slice_assignment, "clone", "orphan-backward", "error", "no forward node", {"stage": 3}),
        (programs.output_donates, "sigmoid_backward", "wrong-donor", "error", "`output` node", {"part": "gate"}),
        (programs.label_in_backward, "neg", "label-overwritten", "error", '"all_gather"',
         {"collective": "reduce_scatter"}),
        (programs.whole_step, "sin", "no-copy-step", "error", "flat seq_nr", {"part": "body"}),
        (programs.parallel_loss, "div", "orphan-backward", "error", "no forward node", {"part": "loss"}),
        (programs.label_of_another_thread, "log", "leaked-state", "error", "'loader'", None),
        (programs.after_a_failed_backward, "", "leaked-state", "error", "the trace of make_fx-", None),
        (programs.after_a_failed_backward, "neg_1", "false-accumulation", "error", "outside any backward", None),
        (programs.branches, "tanh", "unlabelled-recompute", "error", "recomputed", {"side": "positive"}),
        (hooked, "clamp", "false-accumulation", "error", "tagged as gradient accumulation", {"region": 0}),
        (traced_function, "neg", "untagged-backward", "error", "not tagged as backward", {}),
        (view_used_in_another_module, "slice", "regenerated-view", "warning", "but the module activation", None),
    ],
)  # fmt: skip
def test_each_rule(recorded, program, node, rule, severity, says, owner):
    log = recorded(program)
    found = next(f for f in findings(log) if f["rule"] == rule and f["node"].startswith(node))
    assert found["severity"] == severity
    assert says in found["message"]
    assert (found["owner"] and found["owner"]["custom"]) == owner
    assert cli("check", log).returncode == (severity == "error")


def test_one_bug_in_many_layers_reads_as_one_finding(wrong):
    text = cli("check", wrong).stdout
    assert text.count("error[") == 1
    assert "| hidden[:1] = patch.tanh()" in text
    assert "model.layers.* (3 modules)" in text
    assert len({f["node"] for f in findings(wrong)}) == len(findings(wrong)) > 9


def test_rules_can_be_selected_and_ignored(wrong):
    assert cli("check", wrong, "--ignore", "Orphan-Backward").returncode == 0
    assert {f["rule"] for f in findings(wrong, "--select", "gradient-accumulation")} == {"gradient-accumulation"}
    done = cli("check", wrong, "--ignore", "orphan")
    assert (done.returncode, "Did you mean 'orphan-backward'?" in done.stderr) == (2, True)


def test_a_baseline_survives_edits_and_lets_new_findings_through(wrong, recorded, tmp_path):
    baseline = tmp_path / "known.json"
    assert cli("check", wrong, "--write-baseline", baseline).returncode == 0
    moved = tmp_path / "moved.jsonl"
    moved.write_text(wrong.read_text().replace('"line":', '"line":1').replace(programs.__file__, "/ci/programs.py"))
    baseline.write_bytes(baseline.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    done = cli("check", moved, "--baseline", baseline)
    assert (done.returncode, "known in the baseline" in done.stdout) == (0, True)
    assert cli("check", recorded(programs.whole_step), "--baseline", baseline).returncode == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [("[", "cannot read"), ("[]", "no graphlog baseline"), ('{"graphlog_baseline": 2}', "has version 2")],
)
def test_a_bad_baseline(wrong, tmp_path, text, says):
    (tmp_path / "known.json").write_text(text)
    done = cli("check", wrong, "--baseline", tmp_path / "known.json")
    assert (done.returncode, says in done.stderr) == (2, True)


def only_dynamo():
    torch.compile(lambda x: x.sin(), backend="eager")(param(1))


def test_nothing_to_check_says_why(recorded, right, tmp_path):
    done = cli("check", recorded(only_dynamo))
    assert (done.returncode, "only Dynamo" in done.stdout) == (3, True)
    empty = write_log(tmp_path / "empty.jsonl", [e for e in events_of(right) if e["artifact"] == "run"])
    assert cli("check", empty, "--json").returncode == 3


@pytest.mark.parametrize("word", ["is_backward", "meta.", "seq_nr.assigned", "mm_2", '"module":"key"'])
def test_an_excerpt_of_a_right_run_has_no_errors_and_is_called_partial(right, tmp_path, word):
    lines = [line for line in right.read_text().splitlines() if word in line]
    (excerpt := tmp_path / "excerpt.jsonl").write_text("\n".join(lines))
    done = cli("check", excerpt)
    assert (done.returncode, "excerpt" in done.stdout, "error[" in done.stdout) == (3, True, False)


def test_a_log_without_its_copies_is_not_taken_for_a_run_without_a_copy_step(right, tmp_path):
    filtered = write_log(tmp_path / "x.jsonl", [e for e in events_of(right) if e["event"] != "meta.copied"])
    assert {f["severity"] for f in findings(filtered)} == {"note"}
    assert cli("check", filtered).returncode == 3


def test_an_excerpt_of_a_wrong_run_shows_what_it_holds(wrong, tmp_path):
    excerpt = write_log(tmp_path / "x.jsonl", [e for e in events_of(wrong) if e.get("reason") == "no_forward_match"])
    expected = {f["node"]: f["owner"] for f in findings(wrong) if f["severity"] == "error"}
    assert {f["node"]: f["owner"] for f in findings(excerpt)} == expected


def test_the_odd_rank_is_shown(wrong, right, tmp_path):
    logs = [write_log(tmp_path / f"{rank}.jsonl", [e | {"rank": rank} for e in events_of(log)])
            for rank, log in enumerate([right, right, wrong, right])]  # fmt: skip
    assert "nodes on rank 2; none on ranks 0-1,3" in cli("check", *logs).stdout
    assert "rank 2, which differs from ranks 0-1,3" in cli("summary", *logs).stdout


def test_a_users_text_cannot_drive_the_terminal(wrong, tmp_path):
    hostile = tmp_path / "hostile.jsonl"
    hostile.write_text(wrong.read_text().replace("layers", "\\u001b[2J").replace("hidden", "\\u009b\\r"))
    for command in (["check"], ["why", "clone"], ["summary"]):
        assert not set(cli(*command, hostile).stdout) & set("\x1b\x9b\r")


def test_every_rule_has_a_page():
    rules = json.loads(cli("rules", "--json").stdout)["rules"]
    assert len(rules) > 9
    assert all("What you can do." in cli("rules", rule["id"]).stdout and rule["why"] for rule in rules)
