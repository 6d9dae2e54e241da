import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outsize.errors import DataError
from outsize.feed.cells import read_keys
from outsize.feed.lists import SEPARATORS, read_lists


def read(column, separators=SEPARATORS):
    ids, offsets = read_lists("x", column, separators, zeros=False)
    return [part.tolist() for part in np.split(ids, offsets[1:])]


def keys(*items):
    return read_keys("x", items).tolist()


@pytest.mark.parametrize(
    "cell",
    [
        *("a b|7", "a b, 7", "a b;7;", " a b | 07 ", "['a b', '7']", '["a b",7,null]', "[a b, 7]"),
        *("['a b' '7']", '{"a b",7}', "('a b', 7)", "[np.str_('a b'), np.int64(7)]", b"a b|7"),
        ["a b", None, "7"],
    ],
)
def test_spellings_of_a_list(cell):
    assert read([None, cell]) == read(pa.array([None, cell])) == [[], keys("a b", 7)]


def test_empty_lists_single_values_and_arrays():
    cells = ["", "[]", [], float("nan"), 7, "(none given)", "[1 2]", np.array([1, 2])]
    assert read(cells) == [[]] * 4 + [keys(7), keys("(none given)"), keys(1, 2), keys(1, 2)]
    assert read(pa.array([[9], [1], None, [2, 3]]).slice(1)) == [keys(1), [], keys(2, 3)]
    assert read(["a, b|c"], "|") == [keys("a, b", "c")]


@given(
    st.lists(st.text("ab,|'\" é\\[]1", max_size=5), max_size=4), st.sampled_from([repr, json.dumps])
)
def test_a_printed_list_is_that_list(items, printed):
    assert read([printed(items)]) == read([items])


@pytest.mark.parametrize(
    ("cell", "cause"), [([1, [2]], "is not a category"), ("[1 2 ... 8 9]", "was cut short")]
)
def test_a_bad_list_is_named_by_its_row(cell, cause):
    with pytest.raises(DataError, match=f"position 1: .*{cause}"):
        read([[1, 2, 3], cell])
