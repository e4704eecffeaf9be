"""Random programs of views and in-place ops, against the owners that an eager run shows.

That run asks every view for its `grad_fn` after each line, as graphlog must not, and so sees whose
node is rebuilt.
"""

from collections import Counter

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch.autograd import _force_original_view_tracking as replaying_views
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

import graphlog
from programs import param
from support import named

VIEWS = [
    "{0}.t()",
    "{0}[None][0]",
    "{0}.flatten().unflatten(0, (4, 4))",
    "{0}.as_strided((4, 4), (1, 4))",
]
CHANGES = [
    "{0}.add_(w)",
    "{0}.add_({1})",
    "({0}[1].mul_(2), {0})[1]",
    "({0}.detach()[1].mul_(2), {0})[1]",
]
OTHERS = [
    "{0}.float()",
    "{0}.contiguous()",
    "{0} + {1}",
    "torch.cat([{0}, {1}])[2:6]",
    "torch.zeros(4, 4)",
]
LAST = "({0} + {1} + x).sin()"


@st.composite
def programs(draw):
    """What v1, v2 and so on are, and last the result."""
    lines = []
    for form in [
        *draw(st.lists(st.sampled_from(VIEWS + CHANGES + OTHERS), min_size=2, max_size=7)),
        LAST,
    ]:
        lines.append(form.format(*(f"v{draw(st.integers(0, len(lines)))}" for _ in range(2))))
    return lines


def chain(view):
    nodes = [view.grad_fn]
    while nodes[-1] is not view._base.grad_fn:
        nodes.append(nodes[-1].next_functions[0][0])
    return [node._sequence_nr() for node in nodes[:-1]]


def true_owners(statements, replays):
    """The name and line of each autograd node that the result depends on."""
    names, line_of, makers = {"torch": torch, "x": param(4, 4), "w": param(4, 4)}, {}, {}
    for line, statement in enumerate(statements, 2):
        first = torch.autograd._get_sequence_nr()
        exec(statement, names)
        line_of |= dict.fromkeys(range(first, torch.autograd._get_sequence_nr()), line)
        for view in [
            each for each in names.values() if isinstance(each, torch.Tensor) and each._is_view()
        ]:
            numbers = chain(view)
            if id(view) not in makers:
                made = [line_of[number] for number in numbers] if replays else []
                makers[id(view)] = made or [line]
            elif numbers and numbers[0] >= first:
                # Not so for a chain that was made without a gradient.
                assume(len(numbers) == len(makers[id(view)]))
                line_of |= dict(zip(numbers, makers[id(view)], strict=True))
    nodes = [names[f"v{len(statements) - 1}"].grad_fn]
    for node in nodes:
        nodes += {fed for fed, _ in node.next_functions if fed and fed not in nodes}
    return Counter((node.name(), line_of.get(node._sequence_nr())) for node in nodes)


@pytest.mark.parametrize("way", ["plain", "pre_dispatch", "replaying"])
@settings(max_examples=120)
@given(programs())
@example(["v0.t()", "v0.add_(w)", "v1.t()", "v3 + x"])  # a view of a stale view
@example(["v0.t()", "v0.add_(w)", "v1.as_strided((4,), (1,))", "v3 + x"])
@example(["v0.t()", "v0.add_(w)", "v1.flatten()", "v3 * 2"])
@example(["v0.t()", "v1.float()", "v0.add_(w)", "v2 + x"])
# Only one of the two is stale.
@example(["v0.t()", "v0[None][0]", "v2.add_(w)", "torch.cat([v1, v2])"])
@example(["v0.t()", "v0.detach()[1].mul_(2)", "v1 + x"])  # a change that autograd makes no node for
@example(["v0[0]", "v0[1]", "v1.add_(v2)", "v1 + v2"])
@example(
    ["v0.t()", "torch.ops.aten.rrelu_with_noise(v1, torch.ones(4, 4))", "v0.add_(w)", "v1 + x"]
)
def test_each_node_belongs_to_the_line_that_made_its_op_or_view(way, lines):
    statements = [f"v{number} = {line}" for number, line in enumerate(["x * 1", *lines])]
    names = {"torch": torch}
    exec(
        compile(
            "\n ".join(["def f(x, w):", *statements, f"return v{len(lines)}"]), "program.py", "exec"
        ),
        names,
    )

    def whole_step(*inputs):
        result = names["f"](*inputs)
        return torch.autograd.grad(result, inputs, torch.ones_like(result), allow_unused=True)

    with replaying_views(way == "replaying"):
        try:
            right = true_owners(statements, way == "replaying")
        except RuntimeError:  # such as an in-place op whose operands overlap
            assume(False)
        with graphlog.capture() as run, preserve_node_meta():
            make_fx(whole_step, pre_dispatch=way == "pre_dispatch")(param(4, 4), param(4, 4))
    backward = named(run.events, "seq_nr.assigned", role="backward")
    found = {
        e["grad_fn_seq_nr"]: (e["grad_fn"], e["owner"]["line"]) for e in backward if "owner" in e
    }
    assert found
    assert Counter(found.values()) - right == {}
    assert way == "replaying" or all("owner" in e for e in backward)
