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
        (
            programs.fan_out,
            "add",
            "gradient-accumulation",
            "note",
            "real gradient accumulation",
            None,
        ),
        (
            programs.slice_assignment,
            "clone",
            "orphan-backward",
            "error",
            "no forward node",
            {"stage": 3},
        ),
        (
            programs.output_donates,
            "sigmoid_backward",
            "wrong-donor",
            "error",
            "`output` node",
            {"part": "gate"},
        ),
        (
            programs.label_in_backward,
            "neg",
            "label-overwritten",
            "error",
            '"all_gather"',
            {"collective": "reduce_scatter"},
        ),
        (programs.whole_step, "sin", "no-copy-step", "error", "flat seq_nr", {"part": "body"}),
        (
            programs.parallel_loss,
            "div",
            "orphan-backward",
            "error",
            "no forward node",
            {"part": "loss"},
        ),
        (programs.label_of_another_thread, "log", "leaked-state", "error", "'loader'", None),
        (
            programs.after_a_failed_backward,
            "",
            "leaked-state",
            "error",
            "the trace of make_fx-",
            None,
        ),
        (
            programs.after_a_failed_backward,
            "neg_1",
            "false-accumulation",
            "error",
            "outside any backward",
            None,
        ),
        (
            programs.branches,
            "tanh",
            "unlabelled-recompute",
            "error",
            "recomputed",
            {"side": "positive"},
        ),
        (
            hooked,
            "clamp",
            "false-accumulation",
            "error",
            "tagged as gradient accumulation",
            {"region": 0},
        ),
        (traced_function, "neg", "untagged-backward", "error", "not tagged as backward", {}),
        (
            view_used_in_another_module,
            "slice",
            "regenerated-view",
            "warning",
            "but the module activation",
            None,
        ),
    ],
)
def test_each_rule(recorded, program, node, rule, severity, says, owner):
    log = recorded(program)
    found = next(f for f in findings(log) if f["rule"] == rule and f["node"].startswith(node))
    assert found["severity"] == severity
    assert says in found["message"]
    assert (found["owner"] and found["owner"]["custom"]) == owner
    assert cli("check", log).returncode == (severity == "error")


def only_dynamo():
    torch.compile(lambda x: x.sin(), backend="eager")(param(1))


def test_nothing_to_check_says_why(recorded, right, tmp_path):
    done = cli("check", recorded(only_dynamo))
    assert (done.returncode, "only Dynamo" in done.stdout) == (3, True)
    empty = write_log(
        tmp_path / "empty.jsonl", [e for e in events_of(right) if e["artifact"] == "run"]
    )
    assert cli("check", empty, "--json").returncode == 3


@pytest.mark.parametrize(
    "word", ["is_backward", "meta.", "seq_nr.assigned", "mm_2", '"module":"key"']
)
def test_an_excerpt_of_a_right_run_has_no_errors_and_is_called_partial(right, tmp_path, word):
    lines = [line for line in right.read_text().splitlines() if word in line]
    (excerpt := tmp_path / "excerpt.jsonl").write_text("\n".join(lines))
    done = cli("check", excerpt)
    assert (done.returncode, "excerpt" in done.stdout, "error[" in done.stdout) == (3, True, False)


def test_a_log_without_its_copies_is_not_taken_for_a_run_without_a_copy_step(right, tmp_path):
    filtered = write_log(
        tmp_path / "x.jsonl", [e for e in events_of(right) if e["event"] != "meta.copied"]
    )
    assert {f["severity"] for f in findings(filtered)} == {"note"}
    assert cli("check", filtered).returncode == 3


def test_the_odd_rank_is_shown(wrong, right, tmp_path):
    logs = [write_log(tmp_path / f"{rank}.jsonl", [e | {"rank": rank} for e in events_of(log)])
            for rank, log in enumerate([right, right, wrong, right])]  # fmt: skip
    assert "nodes on rank 2; none on ranks 0-1,3" in cli("check", *logs).stdout
    assert "rank 2, which differs from ranks 0-1,3" in cli("summary", *logs).stdout


@pytest.mark.parametrize("program", [programs.output_donates, programs.label_in_backward])
def test_a_wrong_copy_is_marked_in_the_log(recorded, program):
    log = recorded(program)
    copies = [json.loads(line) for line in log.read_text().splitlines() if "forward_node" in line]
    judged = {found["node"] for found in findings(log) if found["severity"] != "note"}
    marked = {copy["node"] for copy in copies if "wrong" in copy}
    assert marked
    assert marked == judged & {copy["node"] for copy in copies}
