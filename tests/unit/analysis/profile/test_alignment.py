import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphlog.analysis.profile.alignment import Mismatch, align, occurrences
from graphlog.analysis.profile.gpu_alignment import align_kernels
from graphlog.analysis.profile.shares import FORWARD, Call, Share


def calls_of(*names):
    """Each call's node is its position."""
    return [
        Call(name, (name or "").startswith("triton_"), [Share(FORWARD, node=str(index))])
        for index, name in enumerate(names)
    ]


def positions(found):
    return [call and "+".join(share.node for share in call.shares) for call in found]


def test_calls_of_one_name_are_told_apart_by_position():
    calls = calls_of("aten::mm", "triton_0", "aten::mm", "triton_0")
    names = ["aten::empty", "aten::mm", "triton_0", "aten::mm", "triton_0"]
    assert positions(align(names, calls)) == [None, "0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["aten::mm"], "lacks aten::sin, which is call 2 of 2"),
        (["aten::mm", "aten::cos", "aten::sin"], "aten::cos that"),
    ],
)
def test_other_code_does_not_fit(names, message):
    with pytest.raises(Mismatch, match=message):
        align(names, calls_of("aten::mm", "aten::sin"))


def test_an_operator_that_could_be_either_of_two_has_no_owner():
    assert positions(
        align(["aten::clone", "aten::clone", "aten::mm"], calls_of("aten::clone", "aten::mm"))
    ) == [
        None,
        None,
        "1",
    ]


@given(st.lists(st.sampled_from("abc") | st.lists(st.sampled_from("abc"), max_size=3), max_size=8))
def test_no_operator_goes_to_a_call_that_did_not_run_it(program):
    """A list stands for a call, such as `cond`, that has no name and may run any operators."""
    calls = calls_of(*(step if isinstance(step, str) else None for step in program))
    truth = [(name, call) for step, call in zip(program, calls, strict=True) for name in step]
    found = align([name for name, _ in truth], calls)
    assert all(call in (None, true_call) for call, (_, true_call) in zip(found, truth, strict=True))


def test_a_graph_is_found_among_eager_operators():
    assert list(occurrences(list("xabcxaabc"), calls_of(*"abc"))) == [range(1, 4), range(6, 9)]


def test_a_replay_gives_each_matmul_its_own_kernels():
    calls = calls_of(
        "triton_0", "aten::mm", "aten::addmm", "aten::attention", "aten::mm", "triton_0"
    )
    kernels = [
        "triton_0",
        "nvjet_a",
        "splitKreduce",
        "Memset",
        "gemm_b",
        "flash",
        "flash_sum",
        "gemm_b",
        "triton_0",
    ]
    assert positions(align_kernels(kernels, calls).calls) == [
        "0",
        "1",
        "1",
        "2",
        "2",
        "3",
        "3",
        "4",
        "5",
    ]


def test_external_calls_that_a_replay_cannot_tell_apart_share_their_kernels():
    calls = calls_of("aten::convolution", "aten::convolution", "triton_0")
    assert positions(align_kernels(["a", "b", "c", "triton_0"], calls).calls) == [
        "0+1",
        "0+1",
        "0+1",
        "2",
    ]


def test_a_stranger_or_a_lost_kernel_costs_only_itself():
    first, second, stranger = (f"triton_poi_fused_{name}" for name in ("sin_0", "cos_1", "exp_9"))
    calls = [
        Call(name, True, each.shares)
        for name, each in zip((first, second), calls_of("a", "b"), strict=True)
    ]
    assert align_kernels([first, stranger, second], calls) == (
        [calls[0], None, calls[1]],
        [],
        [stranger],
    )
    assert align_kernels([second], calls) == ([calls[1]], [first], [])
