"""`graphlog label` and `graphlog diff`, on logs of real compiles."""

import json

import pytest
import torch
from torch import nn
from torch.fx.traceback import annotate

import graphlog
from support import cli, write_log


class Net(nn.Module):
    def __init__(self, last_stage, patch):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.last_stage, self.patch = last_stage, patch

    def forward(self, x):
        with annotate({"stage": 0}):
            hidden = x.sinh() + 1
            if self.patch:
                hidden[1:2] = x[:1]
        with annotate({"stage": self.last_stage}):
            hidden = hidden * x.cosh()
            for layer in self.layers:
                hidden = layer(hidden)
            return hidden


def record(artifact="passes", last_stage=1, patch=False):
    torch._dynamo.reset()
    with graphlog.capture(artifact) as run:
        step = torch.compile(Net(last_stage, patch), backend="aot_eager_decomp_partition")
        step(torch.ones(4, 4, requires_grad=True)).sum().backward()
    return run.events


def on_rank(events, rank):
    return [event | {"rank": rank, "pid": rank + 1, "run": "job"} for event in events]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    runs = {"first": record(), "again": record(), "relabelled": record(last_stage="two")}
    runs |= {"plain": record("annotation"), "patched": record("annotation", patch=True)}
    runs["job"] = [
        *on_rank(runs["first"], 0),
        *on_rank(runs["again"], 1),
        *on_rank(runs["relabelled"], 2),
    ]
    runs["empty"] = runs["first"][:1]
    return {name: write_log(folder / f"{name}.jsonl", events) for name, events in runs.items()}


def data(*args):
    return json.loads(cli(*args, "--json").stdout)


def test_label_counts_by_stage_and_tells_each_fate(logs):
    answer = data("label", "stage", logs["first"])
    stages = {stage["stage"]: stage for stage in answer["stages"]}
    assert list(stages) == ["dynamo", "joint", "partition (forward)", "partition (backward)"]
    assert stages["dynamo"]["values"] == {"0": 2, "1": 5}
    # The sum of x's two gradients.
    assert stages["joint"]["nodes"] - stages["joint"]["labelled"] == 1
    assert sum(step["count"] for step in answer["set"]) == 7
    assert {"the copy step", "partitioner"} < {step["by"] for step in answer["inherited"]}
    assert {(step["old_value"], step["value"]) for step in answer["overwritten"]} == {
        ("0", "1"),
        ("1", "0"),
    }
    assert answer["dropped"] == []


def test_label_is_useful_without_passes(logs):
    done = cli("label", "stage=0", logs["patched"])
    assert done.returncode == 0
    dropped = done.stdout.partition("dropped:")[2]
    assert "stage=0 by the copy step (no_forward_match)" in dropped
    assert "hidden[1:2] = x[:1]" in dropped
    assert "GRAPHLOG=passes" in dropped
    assert "stage=1" not in done.stdout


def test_both_artifacts_agree_on_the_stages_they_share(logs):
    assert (
        data("label", "stage", logs["plain"])["stages"]
        == data("label", "stage", logs["first"])["stages"][:2]
    )


def test_label_takes_a_text_value_bare_or_quoted_and_a_rank(logs):
    bare, quoted = (
        data("label", query, logs["relabelled"])["stages"] for query in ("stage=two", 'stage="two"')
    )
    assert bare == quoted == data("label", "stage=two", logs["job"], "--rank", 2)["stages"]
    assert bare[0]["labelled"] == 5


@pytest.mark.parametrize(
    ("log", "args", "status", "message"),
    [
        ("first", ["stge"], 2, "Did you mean 'stage'?"),
        ("first", ["stage=7"], 2, "Its values: 0, 1"),
        ("first", ["stage", "--rank", 5], 2, "rank 5 is not in the log"),
        ("empty", ["stage"], 3, "nothing was traced"),
    ],
)
def test_label_says_why_it_has_no_answer(logs, log, args, status, message):
    done = cli("label", *args, logs[log])
    assert done.returncode == status
    assert message in done.stderr


def test_two_runs_of_one_program_do_not_differ(logs):
    assert (
        logs["first"].read_text().count('"seq_nr":')
        and logs["first"].read_text() != logs["again"].read_text()
    )
    done = cli("diff", logs["first"], logs["again"])
    assert (done.returncode, done.stdout[:14]) == (0, "no differences")


def test_another_checkout_does_not_differ(logs, tmp_path):
    moved = tmp_path / "moved.jsonl"
    moved.write_text(
        logs["again"].read_text().replace(__file__, "/elsewhere/test_label_and_diff.py")
    )
    assert "/elsewhere/" in moved.read_text()
    assert cli("diff", logs["first"], moved).returncode == 0


def test_a_changed_label_is_shown_at_its_line_with_layers_folded(logs):
    done = cli("diff", logs["first"], logs["relabelled"])
    assert done.returncode == 1
    block = done.stdout.partition("hidden = layer(hidden)")[2]
    assert "- dynamo, in layers.* (3 modules): 3 torch._C._nn.linear: {stage=1}" in block
    assert '+ dynamo, in layers.* (3 modules): 3 torch._C._nn.linear: {stage="two"}' in block


def test_new_ops_do_not_make_renumbered_nodes_differ(logs):
    differences = data("diff", logs["plain"], logs["patched"])["differences"]
    assert len({each["line"] for each in differences if each["line"]}) == 1
    assert not any(each["left"] for each in differences)
    assert any("no donor" in state for each in differences for state in each["right"])


def test_passes_on_one_side_only_are_left_out_and_said_so(logs):
    done = cli("diff", logs["plain"], logs["first"])
    assert done.returncode == 0
    assert "not compared: passes" in done.stdout


def test_the_ranks_of_one_run(logs):
    assert {
        (*each["left_ranks"], *each["right_ranks"])
        for each in data("diff", logs["job"])["differences"]
    } == {(0, 2)}
    assert "no difference on rank 1" in cli("diff", logs["job"]).stdout
    assert cli("diff", logs["job"], "--ranks", "0,1").returncode == 0
    assert cli("diff", logs["job"], "--ranks", "1,2").returncode == 1
    assert cli("diff", logs["job"], logs["job"]).returncode == 0
    assert cli("diff", logs["relabelled"], logs["job"], "--ranks", "0,2").returncode == 0
    assert data("diff", logs["first"], logs["job"])["unmatched_ranks"] == [1, 2]


@pytest.mark.parametrize(
    ("names", "args", "status", "message"),
    [
        (["first"], [], 2, "only one rank"),
        (["job"], ["--ranks", "0,9"], 2, "rank 9 is not in"),
        (["job"], ["--ranks", "all"], 2, "not a rank or two"),
        (["first"] * 3, [], 2, "one or two runs"),
        (["empty", "empty"], [], 3, "nothing was traced"),
    ],
)
def test_diff_says_why_it_has_no_answer(logs, names, args, status, message):
    done = cli("diff", *(logs[name] for name in names), *args)
    assert done.returncode == status
    assert message in done.stderr
