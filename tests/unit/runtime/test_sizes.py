import pytest

from graphlog.runtime.errors import GraphlogError
from graphlog.runtime.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", 0),
        ("786,432", 786432),
        ("1_000 b", 1000),
        ("2e9", 2 * 10**9),
        (" 500MB", 5 * 10**8),
        ("1.5GiB", 3 * 2**29),
    ],
)
def test_a_size_is_read_as_people_write_it(text, expected):
    assert parse_size(text) == expected


@pytest.mark.parametrize("text", ["", "-1", "GiB", "1,5GB", "nan", "1e999", "3 blocks"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(GraphlogError, match="is not a size"):
        parse_size(text)
