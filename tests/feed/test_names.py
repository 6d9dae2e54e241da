import pytest

from outsize.errors import ArgumentError, DataError
from outsize.feed.names import find_columns, parse_names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("user, item id", ("user", "item id")),
        ("y,I1..I3", ("y", "I1", "I2", "I3")),
        ("c_09..c_11", ("c_09", "c_10", "c_11")),
        ("f9..f10", ("f9", "f10")),
        ("a..b", ("a..b",)),
        ("", ()),
    ],
)
def test_lists_and_ranges(text, names):
    assert parse_names(text) == names


@pytest.mark.parametrize("text", ["a,,b", "C3..C1", "C1..C999999999"])
def test_a_senseless_list_is_echoed(text):
    with pytest.raises(ArgumentError, match=text):
        parse_names(text)


def test_exact_spelling_settles_names_that_differ_in_case():
    assert find_columns(["id"], ["ID", "id"]) == {"id": 1}
    with pytest.raises(DataError, match='2 columns are called "Id"'):
        find_columns(["Id"], ["ID", "id"])
