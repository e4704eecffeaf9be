import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphlog.analysis.breakdown import Breakdown, Grouping, Item, Measure
from graphlog.analysis.breakdown_tree import tree
from graphlog.reporters.text.breakdown import duration, render
from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.sizes import size

BYTES = Measure(("saved", "recomputed"), ("saved",))
TIME = Measure(("forward", "backward", "shared"), ("forward", "backward"), noise=0.2)


def by_module(amounts, measure=BYTES, depth=None, extras=None):
    items = [
        Item({"module": module}, {measure.added[0]: amount}) for module, amount in amounts.items()
    ]
    return Breakdown.of(items, measure, Grouping(depth=depth), extras)


def names(branches):
    return [name for branch in branches for name in (branch.name, *names(branch.children))]


def layers(*mlps):
    return {
        f"layers.{n}.{part}": v
        for n, mlp in enumerate(mlps)
        for part, v in (("mlp", mlp), ("attn", 50))
    }


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("module", {"a.b": 1, "(top level)": 2, "(unknown owner)": 4}),
        ("class", {"Linear": 1, "(top level)": 2, "(unknown owner)": 4}),
        ("line", {"m.py:3": 3, "(unknown owner)": 4}),
        ("op", {"aten.mm": 5, "(no op)": 2}),
        ("kernel", {"k": 1, "(no kernel)": 6}),
        ("label:stage", {"stage=0": 1, "(no label stage)": 2, "(unknown owner)": 4}),
    ],
)
def test_each_item_is_in_one_row(by, expected):
    line = {"file": "m.py", "line": 3}
    items = [
        Item(
            {"module": "a.b", "module_class": "Linear", "custom": {"stage": 0}} | line,
            {"saved": 1},
            "aten.mm",
            "k",
        ),
        Item(line, {"saved": 2, "recomputed": 100}),
        Item(None, {"saved": 4}, "aten.mm"),
    ]
    data = Breakdown.of(items, BYTES, Grouping(by)).data()
    assert {row["name"]: row["saved"] for row in data["rows"]} == expected
    assert data["total"] == 7


@pytest.mark.parametrize("arguments", [("modul",), ("label:",), ("class", 2), ("module", 0)])
def test_a_wrong_grouping_is_refused(arguments):
    with pytest.raises(GraphlogError):
        Grouping(*arguments)


def test_depth_adds_up_what_then_has_one_name():
    rows = by_module(layers(1, 2) | {"head": 7}, depth=2).data()["rows"]
    assert [(row["name"], row["saved"]) for row in rows] == [
        ("layers.1", 52),
        ("layers.0", 51),
        ("head", 7),
    ]


def test_bytes_fold_only_when_they_are_equal():
    assert names(tree(by_module(layers(100, 100, 100)))) == [
        "layers.*",
        "layers.*.mlp",
        "layers.*.attn",
    ]
    (whole,) = tree(by_module(layers(100, 101, 100)))
    assert [(branch.name, branch.layers) for branch in whole.children] == [
        ("layers.*", [0, 2]),
        ("layers.1", []),
    ]


def test_times_fold_unless_one_stands_out():
    (whole,) = tree(by_module(layers(100, 108, 300, 95), TIME))
    assert [(branch.name, branch.layers) for branch in whole.children] == [
        ("layers.*", [0, 1, 3]),
        ("layers.2", []),
    ]


def test_a_layer_that_changed_stands_out_against_another_run():
    now, before = by_module(layers(100, 100, 100)), by_module(layers(100, 40, 100) | {"gone": 5})
    assert names(tree(now, before))[:3] == ["layers", "layers.1", "layers.1.mlp"]
    data = now.data(before)
    assert {row["name"]: row["change"] for row in data["rows"] if row["change"]} == {
        "layers.1.mlp": 60,
        "gone": -5,
    }
    assert (data["change"], data["against"]) == (55, {"total": 395})


@given(
    st.dictionaries(
        st.lists(st.sampled_from("ab012"), min_size=1, max_size=4).map(".".join), st.integers(1, 3)
    )
)
def test_children_add_up_to_their_parent(amounts):
    def check(branches, total):
        assert sum(branch.values["saved"] for branch in branches) == total
        for branch in branches:
            if branch.children:
                check(branch.children, branch.values["saved"])

    check(tree(by_module(amounts)), sum(amounts.values()))


def test_the_text():
    breakdown = by_module(
        layers(100, 100) | {"layers.0": 25, "layers.1": 25}, TIME, extras={"outside": 50, "none": 0}
    )
    assert render(breakdown.divided_by(0.1), duration) == [
        "module                     total  forward   share",
        "layers.* (2 alike: 0-1)  3.50 ms  3.50 ms   87.5%  ██████████████",
        "  layers.*.mlp           2.00 ms  2.00 ms   50.0%  ████████",
        "  layers.*.attn          1.00 ms  1.00 ms   25.0%  ████",
        "  layers.* itself         500 µs   500 µs   12.5%  ██",
        "outside                   500 µs        -   12.5%  ██",
        "total                    4.00 ms  3.50 ms  100.0%",
    ]


def test_the_limit_keeps_the_rest_in_one_line():
    lines = render(
        by_module({"a": 3072, "b": 512, "c": 512}),
        size,
        by_module({"a": 4096, "b": 512, "c": 512}),
        1,
    )
    assert lines[1].split()[:7] == ["a", "3.00", "KiB", "4.00", "KiB", "-1.00", "KiB"]
    assert lines[2].startswith("(2 more; see --limit)  1.00 KiB")
