import collections
import dataclasses
import enum
import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphlog.format import sanitize as limits
from graphlog.format.sanitize import sanitize, sanitize_labels


class Stage(enum.IntEnum):
    FIRST = 1


@dataclasses.dataclass
class Config:
    layers: int
    mask: object


@dataclasses.dataclass(slots=True)
class Slotted:
    size: int


class Trap(dict):
    def items(self):
        raise AssertionError

    __iter__ = __len__ = __repr__ = items


@pytest.mark.parametrize(
    ("value", "cleaned"),
    [
        (float("nan"), "nan"),
        (2**70, str(2**70)),
        pytest.param(10**5000, "[cut] an integer of 16610 bits", id="huge"),
        ("a\udc80", "a\\udc80"),
        (b"\x00a", "b'\\x00a'"),
        (Stage.FIRST, "Stage.FIRST"),
        ({2, 1}, [1, 2]),
        ({1: "a", "1": "b"}, {"1": "a", "1'": "b"}),
        (Trap(a=1), {"a": 1}),
        (collections.OrderedDict(a=(1,)), {"a": [1]}),
        (Config(2, None), {"": "<Config>", "layers": 2, "mask": None}),
        (Slotted(4), {"": "<Slotted>", "size": 4}),
        (len, "<len>"),
        (iter([1]), "<list_iterator>"),
    ],
)
def test_a_value_is_described(value, cleaned):
    assert sanitize(value) == cleaned


def test_each_limit_cuts_and_says_so():
    assert sanitize(list(range(10**6)))[limits.MAX_ITEMS :] == ["[cut] 999900 more items"]
    deep = []
    for _ in range(10**5):
        deep = [deep]
    assert (
        json.dumps(sanitize(deep))
        == "[" * limits.MAX_DEPTH + '"[cut] deeper than 6 levels"' + "]" * limits.MAX_DEPTH
    )


def test_a_label_that_would_explode_leaves_room_for_its_neighbours():
    wide = ["x" * 5000] * 1000
    for _ in range(4):
        wide = [wide] * 1000
    labels = sanitize_labels({"wide": wide, "stage": 1})
    assert labels["stage"] == 1
    assert len(json.dumps(labels)) < 2 * limits.MAX_VALUES * limits.MAX_TEXT


_text = st.text(st.characters(exclude_categories=[]))
_leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | _text
    | st.binary()
    | st.complex_numbers()
)
_anything = st.recursive(
    _leaves | st.builds(object) | st.decimals(allow_nan=False) | st.dates(),
    lambda inner: (
        st.lists(inner) | st.dictionaries(_leaves, inner) | st.builds(Config, inner, inner)
    ),
    max_leaves=12,
)


@given(_anything)
def test_anything_becomes_json_that_reads_back_the_same(value):
    for cleaned in (sanitize(value), sanitize_labels(value)):
        assert json.loads(msgspec.json.encode(cleaned)) == cleaned
