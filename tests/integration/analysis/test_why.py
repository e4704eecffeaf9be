import json

import programs
from support import cli


def story(*args):
    done = cli("why", *args, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["nodes"]


def told(node, topic):
    return [line["text"] for line in node["story"] if line["topic"] == topic]


def test_the_true_owner_the_donor_and_the_other_candidates(recorded):
    (node,) = story("sigmoid_backward", recorded(programs.output_donates))
    assert [line["topic"] for line in node["story"][:3]] == ["true owner", "error", "has"]
    assert "SigmoidBackward0" in told(node, "autograd")[0]
    assert told(node, "donor")[0].startswith("the `output` node")
    assert any(
        text.startswith("sigmoid (") and 'part="gate"' in text for text in told(node, "same seq_nr")
    )
    assert told(node, "true owner")[0].startswith('{part="gate"}')
    assert told(node, "code") == ["return x.cos().sigmoid()"]


def test_a_dead_candidate_is_shown(recorded):
    def with_dead_code():
        programs.step(lambda x: (x.sin(), x > 0)[0], programs.param(2))

    (node,) = story("cos", recorded(with_dead_code))
    assert [text.split()[0] for text in told(node, "same seq_nr") if text.endswith("dead)")] == [
        "gt"
    ]


def test_both_values_of_an_overwritten_label(recorded):
    (node,) = story("neg", recorded(programs.label_in_backward))
    assert told(node, "overwritten") == [
        '{collective="reduce_scatter"} became {collective="all_gather"}'
    ]


def test_a_regenerated_view_and_a_renamed_node(recorded):
    assert (
        "took seq_nr, custom, stack_trace from slice"
        in cli("why", "slice_2", recorded(programs.rebuilt_view)).stdout
    )
    log = recorded(programs.inlined_twice)
    renamed = [
        json.loads(line) for line in log.read_text().splitlines() if '"old_name":"div"' in line
    ]
    assert "(reuse 1)" in told(story(renamed[1]["node"], log)[0], "renamed")[0]


def test_by_number_module_and_line(right):
    (mm,) = story("mm_2", right)
    event = mm["events"][-1]
    assert {"addmm", "mm_2"} <= {node["node"] for node in story(event["seq_nr"], right)}
    assert {node["events"][-1]["module"] for node in story("query", right)} == {"query"}
    on_line = story(f"programs.py:{event['line']}", right, "--limit", 100)
    assert {"addmm", "addmm_1", "sub", "mm_2"} <= {node["node"] for node in on_line}


def two_compiles():
    for size in (2, 3):
        programs.step(lambda x: x.sin(), programs.param(size), dynamic=False)


def test_an_ambiguous_name_lists_its_graphs(recorded):
    done = cli("why", "cos", recorded(two_compiles))
    assert done.returncode == 2
    assert "(compile 0/0)" in done.stderr
    assert "(compile 0/1)" in done.stderr
    assert story("cos", recorded(two_compiles), "--graph", "0/1")[0]["compile_id"] == "0/1"
